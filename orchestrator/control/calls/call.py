"""One call of a task, through all of its attempts."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from ranktide.orchestrator.keys.additions import KeyAdditions
from ranktide.orchestrator.keys.call_key import Format1Keys
from ranktide.orchestrator.randomness.random_use import RandomUse
from ranktide.orchestrator.resume.records import Recipe
from ranktide.orchestrator.scheduling.events import Demand

if TYPE_CHECKING:
    from ranktide.orchestrator.ensemble import Ensemble
    from ranktide.orchestrator.futures import TaskFuture
    from ranktide.orchestrator.keys.fingerprint import Fingerprint
    from ranktide.orchestrator.keys.inputs import Inputs
    from ranktide.orchestrator.resume.training_mode import TrainingMode
    from ranktide.orchestrator.resume.uses.log import CallUses

    from ..gangs.record import GangRecord
    from ..streams.state import Member, StreamState
    from .failure import CallFailure
    from .internal_calls import InternalCall


@dataclass(eq=False)
class Blob:
    """Bytes that go to each node once. Nodes drop them when the last reference here goes."""

    id: int
    data: bytes


@dataclass(eq=False)
class Definition:
    recipe: Recipe
    additions: KeyAdditions
    inputs: "Inputs"
    blobs: tuple[Blob, Blob]  # the function, and the user's modules
    sees_keyword_order: bool
    libraries: frozenset[str]  # the top-level names of those that its code names
    scopes: frozenset[str]  # the user's functions that it reaches, and modules that it imports
    environment: Mapping[str, str]  # the workflow's, as its calls get it
    rng_use: RandomUse
    finds_code: bool  # at run time, as by import_module
    code: "tuple[Fingerprint, ...]" = ()  # that of it which uses the user's modules
    recorded: bool = False  # in the journal


class Plan(Struct, eq=False):
    """What the calls of one `submit` or `map` have in common."""

    name: str
    definition: Definition
    demand: Demand
    retries: int
    restarts: int
    timeout_s: float
    stall_timeout_s: float
    shared: Blob | None
    reads: "tuple[StreamState, ...]"
    writes: "tuple[StreamState, ...]"
    servant: "InternalCall | None" = None  # for Ranktide's own calls
    batch: int = 0  # the most items in one call, if the task takes lists of them
    training_mode: "TrainingMode | None" = None  # for such a task, in a run folder of format 1


class Stage(Enum):
    IDLE = 0
    QUEUED = 1
    DISPATCHED = 2
    HELD = 3  # its attempt has failed, and whether that counts is not yet known


class Call(Struct, eq=False, gc=False):
    """The garbage collector does not see calls, which spares a map a tenth of its time.

    So whatever points at a call that points back must let go by itself.
    """

    number: int
    plan: Plan
    payload: bytes
    seed: int
    key: bytes  # it takes in the dependencies' results once they are known
    sink: "TaskFuture[Any] | Ensemble[Any, Any]"
    index: int
    needs: "tuple[TaskFuture[Any], ...]"
    stillborn: "CallFailure | None" = None  # for an item that could not be pickled
    parameters: bytes = b""  # what a dataset says of it
    former: Format1Keys | None = None
    seeding: bytes = b""  # see Call
    rng_use: RandomUse | None = None  # kept if it has `needs`, whose results may hold generators
    uses: "CallUses | None" = None
    count: int = 1  # of its items
    unmet: int = 0
    keyed: bool = False
    resolved: bool = False  # a stream may need it to run again even so
    lineage: bytes = b""  # a reader's key, with its members
    results: "dict[int, Blob] | None" = None
    members: "tuple[Member, ...]" = ()
    stage: Stage = Stage.IDLE
    demand: Demand | None = None  # the lane that it was last queued in
    gang: "GangRecord | None" = None
    doomed: bool = False  # its attempt is being stopped
    attempt: int = 0
    failures: int = 0
    losses: int = 0
    failed_on: frozenset[str] = frozenset()
    checkpoint_key: bytes = b""  # a reader's; others use `key`
    checkpointed_on: tuple[tuple[str, int], ...] = ()  # nodes and their ranks

    @property
    def first(self) -> int:
        """The place of its first item among those of its map."""
        return self.index * (self.plan.batch or 1)

    def is_running(self) -> bool:
        gang = self.gang
        return gang is not None and gang.head is self

    def __repr__(self) -> str:
        return f"<call {self.number} of {self.plan.name}>"
