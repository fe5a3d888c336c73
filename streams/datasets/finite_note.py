"""The note, in a dataset's folder, that its stream let some fields be other than finite."""

import json
from pathlib import Path

from ranktide.common.files import write_file

from ..checks.finite_option import Finite, parse_finite
from ..errors import StreamError
from .files import writing_to

NAME = "finite.json"
VERSION = 1


def read_finite(folder: Path) -> Finite:
    try:
        note = json.loads((folder / NAME).read_bytes())
        if note["version"] == VERSION:
            return parse_finite(note["finite"])
    except FileNotFoundError:
        return True
    except (ValueError, KeyError, TypeError):
        pass
    raise StreamError(
        f"{folder / NAME} is damaged, or comes from a later Ranktide. Give run.replay the `finite` "
        "that the stream had."
    )


def write_finite(folder: Path, finite: Finite) -> None:
    path, text = folder / NAME, json.dumps({"version": VERSION, "finite": finite}).encode()
    with writing_to(folder):
        found = path.read_bytes() if path.exists() else None
        if finite is True and found is not None:
            path.unlink()
        elif finite is not True and found != text:
            folder.mkdir(parents=True, exist_ok=True)
            write_file(path, text, durable=True)
