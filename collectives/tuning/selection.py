"""What `ranktide bench` learned: the chunk size, and where the MPI library is faster.

The choice is never timed during a run, which would change the order of sums between runs.
"""

import os
import platform
import re
import warnings
from collections import Counter
from functools import cache
from pathlib import Path

import msgspec

from ranktide.common.files import write_file

from ..transport.topology import Topology

# In the order of `enum collective` in native/board.h.
COLLECTIVES = ("allreduce", "broadcast", "allgather", "reduce_scatter", "alltoall")
CHUNK_CHOICES = tuple(2**power for power in range(17, 24))


class Tuning(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    chunk_bytes: int
    library: dict[str, list[tuple[int, int]]] = {}
    """For each collective, the ranges of input bytes, from and below, that go to the library."""

    def __post_init__(self) -> None:
        if self.chunk_bytes not in CHUNK_CHOICES:
            raise ValueError(f"chunk_bytes must be one of {CHUNK_CHOICES}")
        if unknown := set(self.library).difference(COLLECTIVES):
            raise ValueError(f"there is no collective {unknown.pop()!r}")

    def prefers_library(self, collective: str, nbytes: int) -> bool:
        return any(low <= nbytes < high for low, high in self.library.get(collective, ()))


def built_in(topology: Topology) -> Tuning:
    """The default tuning. A chunk is cut once for each rank, so it grows with their number.

    Messages of 32 KiB go at once. Larger ones wait for the receiver's consent, which queues behind
    other data.
    """
    widest = max(map(len, topology.nodes))
    wanted = min(topology.size * 2**15, 2**26 // widest)
    chunk_bytes = max(size for size in CHUNK_CHOICES if size <= max(wanted, 2**18))
    # The input bytes from which the library moves data faster. None of these calls adds.
    starts = {}
    if len(topology.nodes) == 1:
        # Below these, comparing calls and polling in Python cost more than the library saves.
        starts = {"allgather": 2**24 // topology.size, "alltoall": 2**24}
    elif widest == 1:
        starts = {"broadcast": 2**16, "alltoall": 2**20}
    return Tuning(chunk_bytes, {name: [(start, 2**62)] for name, start in starts.items()})


def table_path() -> Path:
    if chosen := os.environ.get("RANKTIDE_SELECTION"):
        return Path(chosen).expanduser()
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(folder, "ranktide", "selection.json")


def key_for(topology: Topology, native: bool) -> str:
    """The table's key, since an entry holds only for one library, processor and layout."""
    from mpi4py import MPI

    vendor, version = MPI.get_vendor()
    shapes = sorted(Counter(map(len, topology.nodes)).items())
    layout = " + ".join(f"{count} x {ranks}" for ranks, count in shapes)
    code = "native" if native else "numpy"
    return f"{vendor} {'.'.join(map(str, version))}; {_processor()}; {code}; {layout} ranks"


def saved(key: str) -> Tuning | None:
    try:
        return _read().get(key)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        warnings.warn(
            f"Ignoring {table_path()} ({error}). Delete it, and run `ranktide bench` again.",
            RuntimeWarning,
            stacklevel=4,
        )
        return None


def save(key: str, selection: Tuning) -> Path:
    path = table_path()
    text = msgspec.json.format(msgspec.json.encode(_read() | {key: selection}))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_file(path, text + b"\n", durable=False)
    return path


def _read() -> dict[str, Tuning]:
    try:
        text = table_path().read_text("utf-8-sig")
    except FileNotFoundError:
        return {}
    return msgspec.json.decode(text, type=dict[str, Tuning])


@cache
def _processor() -> str:
    with open("/proc/cpuinfo") as file:
        found = re.search(r"^(?:model name|CPU part)\s*: (.*)", file.read(4096), re.MULTILINE)
    return found[1] if found else platform.machine()
