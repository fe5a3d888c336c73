"""What `Run.status()` gives, and `status.json` holds."""

import msgspec
from msgspec.structs import replace

from ranktide.common.files import write_file
from ranktide.common.run_folder import RunFolder
from ranktide.common.text import plain

from .monitoring.status_text import details, headline

FORMAT_VERSION = 1


class Tally(msgspec.Struct):
    """Counts of one task's calls. All but `retried` add up to `total`."""

    total: int = 0
    waiting: int = 0
    running: int = 0
    done: int = 0
    reused: int = 0  # taken from the journal
    failed: int = 0
    cancelled: int = 0
    retried: int = 0  # attempts

    @property
    def ended(self) -> int:
        return self.done + self.reused + self.failed + self.cancelled

    def __str__(self) -> str:
        counts = {
            name: getattr(self, name)
            for name in ("reused", "running", "failed", "cancelled", "retried")
        }
        others = "".join(f", {count:,} {name}" for name, count in counts.items() if count)
        return f"{self.done + self.reused:,}/{self.total:,} done{others}"


class Pace(msgspec.Struct):
    """Of a task that has calls left."""

    calls_per_s: float
    seconds_left: float | None  # None while there is nothing to judge by


class Wait(msgspec.Struct):
    """Why some calls of a task are not computing."""

    task: str  # empty for the run as a whole
    count: int
    cause: str  # a word that programs may rely on
    text: str  # it follows "waiting"
    started: bool = False  # then they hold slots, and count as running


class Holder(msgspec.Struct):
    """The slots that one task's calls hold."""

    task: str
    cpus: int = 0
    gpus: float = 0
    memory_mb: int = 0


class NodeStatus(msgspec.Struct):
    name: str
    state: str  # starting, up, lost or set aside
    pool: str | None
    cpus: int
    busy_cpus: int
    gpus: int
    busy_gpus: float = 0

    @property
    def usable(self) -> bool:
        return self.state in ("starting", "up")


class BufferStatus(msgspec.Struct):
    """In samples, summed over the ranks of a running reader."""

    held: int
    capacity: int
    threshold: int
    in_per_s: float
    out_per_s: float  # a Reservoir's repeats count


class StreamStatus(msgspec.Struct):
    name: str
    state: str
    members: int
    supplied: int  # to the reader's current attempt
    failed: int
    kept: int | None = None  # on disk; None unless the stream is kept
    starved_seconds: float = 0.0  # the reader waited for samples
    blocked_seconds: float = 0.0  # writers waited for room, summed over members
    buffer: BufferStatus | None = None

    def __str__(self) -> str:
        counts = {"supplied": self.supplied, "kept": self.kept}
        # A reader that was reused or stopped has no attempt to count for.
        if not self.supplied and (self.kept is not None or self.state in ("done", "unfinished")):
            del counts["supplied"]
        parts = [
            f"{n:,}/{self.members:,} members {what}" for what, n in counts.items() if n is not None
        ]
        waits = {"reader starved": self.starved_seconds, "writers blocked": self.blocked_seconds}
        parts += [f"{what} {seconds:.0f} s" for what, seconds in waits.items() if seconds >= 1]
        return ", ".join([self.state, *parts])


class Metric(msgspec.Struct):
    """The newest value that any call of a task has logged under one name."""

    task: str
    name: str
    value: float | None  # None for a NaN or an infinity, which JSON lacks
    step: int
    time: float


class Save(msgspec.Struct):
    step: int
    time: float


class CheckpointStatus(msgspec.Struct):
    """Of the call of a task that saved last."""

    task: str
    number: int
    memory: Save | None = None
    parity: int = 0  # how many more nodes the one in memory may lose
    disk: Save | None = None


class FailureGroup(msgspec.Struct):
    """Failures of one task whose messages differ only in their numbers."""

    task: str
    message: str  # of the first
    place: str
    failed: int = 0  # calls
    retried: int = 0  # attempts that were followed by another


class Status(msgspec.Struct, kw_only=True):
    version: int = FORMAT_VERSION
    state: str  # running or stopping; then finished, failed, cancelled or stopped
    reason: str = ""  # why it is stopping, or ended early
    directory: str
    start: int  # counts the controllers that have used the folder
    job_id: str | None
    began: float  # Unix time
    updated: float
    deadline: float | None = None  # when Slurm's time limit falls
    tasks: dict[str, Tally]
    paces: dict[str, Pace] = {}
    waits: list[Wait] = []
    holders: list[Holder] = []
    nodes: list[NodeStatus]
    streams: list[StreamStatus]
    metrics: list[Metric] = []
    checkpoints: list[CheckpointStatus] = []
    failures: list[FailureGroup] = []

    @property
    def live(self) -> bool:
        return self.state in ("running", "stopping")

    @property
    def cpus(self) -> int:
        return sum(node.cpus for node in self.nodes if node.usable)

    @property
    def gpus(self) -> int:
        return sum(node.gpus for node in self.nodes if node.usable)

    @property
    def all_tasks(self) -> Tally:
        rows = map(msgspec.structs.astuple, self.tasks.values())
        return Tally(*map(sum, zip(*rows, strict=True)))

    def __str__(self) -> str:
        lines = [f"{self.directory}: {headline(self)}", *details(self)]
        return "\n".join(map(plain, lines))

    def __repr__(self) -> str:
        """What a notebook shows for `run.status()`."""
        return str(self)


def at_rest(status: Status) -> Status:
    """What is still true of a run once its controller has ended."""
    return replace(
        status,
        state="ended" if status.live else status.state,
        deadline=None,
        tasks={
            name: replace(tally, running=0, waiting=tally.waiting + tally.running)
            for name, tally in status.tasks.items()
        },
        paces={},
        waits=[],
        holders=[],
        nodes=[replace(node, busy_cpus=0, busy_gpus=0) for node in status.nodes],
        streams=[
            stream
            if stream.state in ("done", "aborted")
            else replace(stream, state="unfinished", buffer=None)
            for stream in status.streams
        ],
        checkpoints=[replace(c, memory=None, parity=0) for c in status.checkpoints if c.disk],
    )


def save(status: Status, folder: RunFolder) -> None:
    draft = folder.scratch / "status.json"
    write_file(folder.status, msgspec.json.encode(status), durable=False, draft=draft)
