"""Reads `--pool NAME:key=value,...`."""

import re
from typing import Any

from ranktide.common.text import suggestion
from ranktide.slurm.batch.script import Pool

from ..terminal import CommandError

_COUNTS = {"nodes": "nodes", "cpus-per-node": "cpus_per_node", "gpus-per-node": "gpus_per_node"}
_TEXTS = {
    "mem": "memory",
    "mem-per-cpu": "memory_per_cpu",
    "mem-per-gpu": "memory_per_gpu",
    "partition": "partition",
}


def parse_pool(text: str) -> Pool:
    name, _, settings = text.partition(":")
    if not name.strip() or "=" in name:
        raise CommandError(f"--pool {text!r} has no name. Write it as gpu:nodes=2,gpus-per-node=4.")
    fields: dict[str, Any] = {}
    keys = _COUNTS | _TEXTS
    # A comma with no key after it belongs to a list of partitions.
    for setting in filter(None, re.split(r",(?=[^,]*=)", settings.strip(", "))):
        key, _, value = (part.strip() for part in setting.partition("="))
        key = key.replace("_", "-")
        if key not in keys:
            hint = suggestion(key, keys, "Choose from", cutoff=0.4)
            raise CommandError(f"--pool {name} has no setting {key!r}. {hint}")
        if keys[key] in fields:
            raise CommandError(f"--pool {name} states {key} twice. Give it once.")
        if not value or (key in _COUNTS and not re.fullmatch("[0-9]{1,9}", value)):
            wanted = "a whole number" if key in _COUNTS else "a value"
            raise CommandError(f"--pool {name} needs {wanted} after {key}=, not {value!r}.")
        fields[keys[key]] = int(value) if key in _COUNTS else value
    return Pool(name=name.strip(), **fields)
