"""Records the command, software and settings with which the workflow was started."""

import os
import re
import sys
import time
from contextlib import suppress
from pathlib import Path
from platform import python_version

from ranktide.orchestrator.platforms.base import Platform

from . import timeline as r

# Named one by one, since the rest of the environment may hold secrets.
SETTINGS = (
    "LOADEDMODULES",
    "MPI4PY_LIBMPI",
    "RANKTIDE_INTERFACE",
    "RANKTIDE_LAUNCHER",
    "SLURM_CLUSTER_NAME",
    "SLURM_JOB_PARTITION",
)
_METADATA_FOLDER = re.compile(r"([^-]+)-([^-]+?)(-py.*)?\.(dist|egg)-info")


def describe_start(platform: Platform) -> r.Start:
    job, system = platform.group.job, os.uname()
    script = job.script if job else None
    return r.Start(
        version=r.FORMAT_VERSION,
        began=round(time.time(), 3),
        nodes=[r.NodeSize(node.name, node.cpus, node.gpus) for node in platform.group.nodes],
        command=_command(script),
        cwd=os.getcwd(),
        software={
            "Python": python_version(),
            system.sysname: f"{system.release} {system.machine}",
        },
        packages=_packages(),
        settings={name: os.environ[name] for name in SETTINGS if os.environ.get(name)},
        job_id=job.id if job else None,
        batch_script=str(script) if script else None,
    )


def _command(batch_script: Path | None) -> list[str]:
    main = getattr(sys.modules.get("__main__"), "__file__", None)
    words = sys.orig_argv[1:]
    if ("-c" not in words and (not main or main == "<stdin>")) or "ipykernel" in sys.modules:
        return []
    if main and sys.argv[:1] and sys.argv[0] in words:
        # The script may have changed folder since, and Slurm's copy of it goes with the job.
        spooled = batch_script and os.path.basename(main) == "slurm_script"
        words[words.index(sys.argv[0])] = str(batch_script) if spooled else main
    return [sys.executable, *words]


def _packages() -> dict[str, str]:
    """Read versions off folders' names, since opening hundreds of files would delay the run."""
    found: dict[str, str] = {}
    for folder in sys.path:
        with suppress(OSError):
            for match in filter(None, map(_METADATA_FOLDER.fullmatch, os.listdir(folder or "."))):
                found.setdefault(match[1].lower().replace("_", "-"), match[2])
    return dict(sorted(found.items()))
