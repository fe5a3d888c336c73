"""Why a call has no result, and whether anybody has looked."""

from concurrent.futures import CancelledError
from contextlib import suppress

from ranktide.common.stored import pickles
from ranktide.orchestrator.errors import RemoteTraceback
from ranktide.orchestrator.resume.records import FailureRecord
from ranktide.workers.errors import RemoteError


class SeenFlag:
    """The members of an ensemble share one: whoever has seen one failure knows to look."""

    __slots__ = ("paid",)

    def __init__(self) -> None:
        self.paid = False


class CallFailure:
    __slots__ = ("_source", "attention", "root", "tolerated")

    def __init__(
        self, source: BaseException | FailureRecord, cause: "CallFailure | None" = None
    ) -> None:
        self._source = source
        self.root: CallFailure | None = cause and (cause.root or cause)
        self.attention = SeenFlag()
        self.tolerated = False  # within a stream's max_failures

    @classmethod
    def cancellation(cls, reason: str = "") -> "CallFailure":
        flaw = cls(CancelledError(reason))
        flaw.look()
        return flaw

    @property
    def cancelled(self) -> bool:
        return isinstance(self._source, CancelledError)

    @property
    def summary(self) -> str:
        source = self._source
        if isinstance(source, FailureRecord):
            return source.summary
        return "it was cancelled" if self.cancelled else f"{type(source).__name__}: {source}"

    @property
    def place(self) -> str:
        return self._source.place if isinstance(self._source, FailureRecord) else ""

    @property
    def error(self) -> BaseException:
        """Unpickled on first use, since an ensemble may hold a million."""
        if isinstance(self._source, FailureRecord):
            self._source = _revive(self._source)
        if self.root and not self._source.__cause__:
            self._source.__cause__ = self.root.error
        return self._source

    @property
    def seen(self) -> bool:
        root = self.root or self
        return self.tolerated or self.attention.paid or root.attention.paid

    def look(self) -> BaseException:
        self.excuse()
        return self.error

    def excuse(self) -> None:
        self.attention.paid = True
        if self.root:
            self.root.attention.paid = True

    def is_a(self, kind: type[BaseException]) -> bool:
        return isinstance(self._source, kind)

    def record(self) -> FailureRecord:
        source = self._source
        if isinstance(source, FailureRecord):
            return source
        return FailureRecord(pickles.dumps(source), self.summary, "", "", permanent=False)


def _revive(record: FailureRecord) -> BaseException:
    error: BaseException = RemoteError(record.summary)
    with suppress(Exception):  # it could not be pickled, or its class is not known here
        error = pickles.loads(record.exception)
    if record.traceback:
        error.__cause__ = RemoteTraceback(f"{record.place}\n{record.traceback.rstrip()}")
    if record.place:
        error.add_note(record.place)
    return error
