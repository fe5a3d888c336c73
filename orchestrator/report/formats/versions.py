"""Tells a line in another release's format from a damaged one."""

import json
from pathlib import Path

from ranktide.orchestrator.errors import RunError


def refuse_other_version(path: Path, line: bytes, known: int) -> None:
    try:
        version = json.loads(line)["version"]
    except (ValueError, LookupError, TypeError):
        return
    if version != known:
        raise RunError(
            f"{path} has format {version}, and this Ranktide reads format {known}. "
            "Use the Ranktide that wrote it."
        )
