"""Reads a run's timeline, and lays its starts end to end."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from ranktide.common.run_folder import RunFolder

from .formats import timeline as r
from .formats.versions import refuse_other_version


@dataclass
class StartHistory:
    """The records of one start: one controller's use of the run folder."""

    number: int
    opening: r.Start
    offset_s: float  # how long the earlier starts ran
    samples: list[r.UsageSample] = field(default_factory=list)
    faults: list[r.Fault] = field(default_factory=list)
    recoveries: dict[int, r.Recovery] = field(default_factory=dict)  # the first, by fault
    end: r.End | None = None
    live: bool = False
    seconds: float = 0.0  # as far as samples reach

    @property
    def state(self) -> str:
        return self.end.state if self.end else "running" if self.live else "killed"

    @property
    def abandoned(self) -> float:
        """The node-seconds of the work that was under way when it ended."""
        cut_off = self.samples and self.state not in ("finished", "running")
        return self.samples[-1].unsaved if cut_off else 0.0

    def add(self, record: r.Record) -> None:
        match record:
            case r.UsageSample():
                self.samples.append(record)
                self.seconds = record.at
            case r.Fault():
                self.faults.append(record)
            case r.Recovery():
                self.recoveries.setdefault(record.fault, record)
            case r.Software(name, version):
                self.opening.software[name] = version
            case r.End():
                self.end = record


def read_starts(root: Path, count: int, live: bool) -> list[StartHistory]:
    """Read those of the `count` starts that have a timeline. `live` says that the last goes on."""
    starts: list[StartHistory] = []
    for number in range(1, count + 1):
        path = RunFolder(root, number).timeline
        first, *rest = path.read_bytes().split(b"\n") if path.exists() else [b""]
        refuse_other_version(path, first, r.FORMAT_VERSION)
        if isinstance(opening := _decode(first), r.Start):
            offset_s = starts[-1].offset_s + starts[-1].seconds if starts else 0.0
            start = StartHistory(number, opening, offset_s, live=live and number == count)
            starts.append(start)
            for record in filter(None, map(_decode, rest)):
                start.add(record)
    return starts


def _decode(line: bytes) -> r.Record | None:
    """None for a line that a crash has torn, or that is being written."""
    try:
        record: r.Record = msgspec.convert(json.loads(line), r.Record)
    except (ValueError, msgspec.DecodeError):
        return None
    return record
