"""The owner of one map's calls. The feeder, the controller and the user's `Ensemble` share it."""

import threading
from array import array

from ranktide.orchestrator.resume.records import Stored

from .call import Call, CallOwner
from .failure import CallFailure, SeenFlag

RESULTS_IN_MEMORY_BYTES = 64 << 20
"""Later results are read back from the journal when they are wanted."""


class MapResults(CallOwner):
    def __init__(self, size: int | None) -> None:
        self.size = size
        self.changed = threading.Condition()
        self.cancelled = False
        self.outcomes: list[bytes | Stored | CallFailure | None] = []  # the feeder lengthens it
        self.fed = 0  # items, which outnumber the outcomes if calls are batches
        # From here on, only the controller's thread writes.
        self.finish_order = array("Q")
        self.settled_payload_bytes = 0
        self.all_fed = False
        self.halted_by: CallFailure | None = None
        self.cut_short_by: CallFailure | None = None  # why some items were never read
        self._result_bytes = 0
        self._seen_flag = SeenFlag()

    @property
    def unfinished(self) -> int:
        """The calls that have been fed, and have no outcome yet."""
        return len(self.outcomes) - len(self.finish_order)

    def done(self) -> bool:
        return (self.all_fed and not self.unfinished) or self.halted_by is not None

    def stop_feeding(self) -> None:
        self.cancelled = True
        self.notify()

    def end_feeding(self, failure: CallFailure | None) -> None:
        self.cut_short_by = None if self.fed == self.size else failure
        self.all_fed = True

    def resolve(self, call: Call, outcome: bytes | CallFailure, stored: Stored | None) -> bool:
        if isinstance(outcome, bytes):
            if stored is None:
                self._result_bytes += len(outcome)
                self.keeps_bytes = self._result_bytes < RESULTS_IN_MEMORY_BYTES
        elif not outcome.cancelled:
            outcome.seen_flag = self._seen_flag
        self.outcomes[call.index] = stored or outcome
        self.finish_order.append(call.index)
        self.settled_payload_bytes += len(call.payload)
        return True

    def abandon(self, failure: CallFailure) -> None:
        """Every wait raises, so that a part of the results cannot pass for the whole."""
        with self.changed:
            if not self.done():
                self.halted_by = failure
            self.stop_feeding()

    def notify(self) -> None:
        with self.changed:
            self.changed.notify_all()
