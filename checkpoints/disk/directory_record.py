"""The file that marks a folder as a checkpoint directory, and names its folder in memory."""

import os
from pathlib import Path

from msgspec import Struct

from ranktide.common.files import write_file

from ..errors import CheckpointLost, OtherFormat, Unreadable
from ..state.description import digest, seal, unseal

FILE = "checkpoints.json"


class DirectoryRecord(Struct, frozen=True):
    run: str
    """Random, so that a directory that is made anew matches no old memory."""
    attempt: int
    """How many Checkpointers have saved here."""
    saved: bool
    """Whether a save was committed, so that finding none is a loss and not a fresh start."""

    def memory_name(self, directory: str) -> str:
        """The name hashes the directory's path, so that a copy does not share its memory."""
        return f"{self.run}-{digest(os.fsencode(directory)):016x}"


def read_record(directory: Path) -> DirectoryRecord | None:
    try:
        return unseal((directory / FILE).read_bytes(), DirectoryRecord)
    except FileNotFoundError:
        return None
    except OtherFormat as error:
        raise CheckpointLost(f"{directory / FILE} cannot be read: {error}.") from error
    except Unreadable as error:
        raise CheckpointLost(
            f"{directory / FILE} cannot be read: {error}. Delete that one file to go on from the "
            "newest checkpoint on disk, or to start again if there is none."
        ) from error


def write_record(directory: Path, record: DirectoryRecord) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    write_file(directory / FILE, seal(record), durable=True, draft=directory / f"{FILE}.partial")
