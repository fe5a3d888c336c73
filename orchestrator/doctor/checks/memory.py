"""The shared memory of collectives and of checkpoints. No file that is made here has a name."""

import mmap
import os
import shutil
import tempfile
from collections.abc import Iterator

from ranktide.checkpoints.memory.housekeeping import ROOT_VARIABLE, is_private, memory_root

from ..findings import Check, Finding, failed, passed, size_text, warning
from ..probe_messages import ProbeRequest

MAKE_ROOM = (
    "Delete your old files in /dev/shm, or ask the site for a larger one. In a container, bind the "
    "host's, or give Docker --shm-size=8g."
)
CHOOSE_FOLDER = f"Set {ROOT_VARIABLE} to a folder of yours in a large tmpfs, on each node."
TRIAL_BYTES = 64 * 2**20
LITTLE_BYTES = 2**30


def probe_collectives(_: ProbeRequest) -> Iterator[Finding]:
    from ranktide.collectives.transport import segment

    usage = shutil.disk_usage("/dev/shm")
    trial, total = size_text(TRIAL_BYTES), size_text(usage.total)
    room = f"/dev/shm has {size_text(usage.free)} free of {total}"
    try:
        with segment.offer(TRIAL_BYTES) as handle:
            _fill(segment.attach(handle, slice(0, TRIAL_BYTES)))
    except OSError as error:
        text = f"{room}, and {trial} cannot be mapped: {error.strerror}"
        yield failed(Check.SHARED_MEMORY, text, MAKE_ROOM)
        return
    if usage.free < LITTLE_BYTES:
        text = f"{room}, and must hold two copies of each rank's checkpoint"
        yield warning(Check.SHARED_MEMORY, text, MAKE_ROOM)
    else:
        text = f"reserved and mapped {trial} of /dev/shm's {total}"
        yield passed(Check.SHARED_MEMORY, text)


def probe_checkpoints(_: ProbeRequest) -> Iterator[Finding]:
    root = memory_root()
    if os.path.lexists(root) and not is_private(root):
        remedy = f"Remove it, or run `chmod 700` on it if it is yours. {CHOOSE_FOLDER}"
        yield failed(Check.SHARED_MEMORY, f"{root} is not private to you", remedy)
    elif os.environ.get(ROOT_VARIABLE):
        # A run makes the folders that are missing.
        nearest = next(filter(os.path.exists, root.absolute().parents))
        try:
            with tempfile.TemporaryFile(dir=nearest) as file:
                os.posix_fallocate(file.fileno(), 0, TRIAL_BYTES)
                _fill(mmap.mmap(file.fileno(), TRIAL_BYTES))
        except OSError as error:
            text = f"{size_text(TRIAL_BYTES)} cannot be mapped in {root.parent}: {error.strerror}"
            yield failed(Check.SHARED_MEMORY, text, CHOOSE_FOLDER)
        else:
            yield passed(Check.SHARED_MEMORY, f"checkpoints can be mapped in {root.parent}")


def _fill(memory: mmap.mmap) -> None:
    """A page that was promised and is not there shows only now, as SIGBUS."""
    with memory:
        memory[:: mmap.PAGESIZE] = b"\1" * (len(memory) // mmap.PAGESIZE)
