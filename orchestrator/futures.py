"""The future that `Run.submit` returns."""

import weakref
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from ranktide.common.stored import pickles
from ranktide.workers.calls.arguments import bound

from .control.calls.failure import CallFailure
from .ensemble import WAKE_EVERY_S
from .errors import Stopped
from .frontend.deadlock_check import StreamDependencies, UntimedWait
from .keys.value_digest import Placeholder
from .resume.records import Stored

if TYPE_CHECKING:
    from .control.calls.call import Blob, Call
    from .control.controller import Controller
    from .keys.fingerprint import Fingerprint

R = TypeVar("R")
_UNDECODED: Any = object()


class TaskFuture(Future[R], Placeholder):
    """It stays pending, to the base class, while its task runs: that lets `cancel` stop it."""

    _keeps_bytes = True
    _code: "tuple[Fingerprint, ...]" = ()
    """The user's functions and classes that its result may hold."""

    def __init__(self, controller: "Controller", name: str, ties: StreamDependencies) -> None:
        super().__init__()
        self._controller = controller
        self._name = name
        self._ties = ties
        self._number = 0
        self._decoded: R = _UNDECODED
        # From here on, only the controller's thread writes.
        self._call: Call | None = None
        self._value: bytes | None = None
        self._flaw: CallFailure | None = None
        self._lineage = b""
        self._dependants: list[Call] = []
        self._blob: weakref.ref[Blob] | None = None

    def result(self, timeout: float | None = None) -> R:
        if (error := self.exception(timeout)) is not None:
            raise error
        return self._result

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if timeout is None and not self.done():
            wait = UntimedWait(self._ties, self._name)
            while not self.done():
                wait.check()
                with self._condition:
                    self._condition.wait_for(self.done, WAKE_EVERY_S)
        error = super().exception(timeout)
        if isinstance(error, Stopped):  # taken for a failure, it would let the workflow go on
            raise error
        if error is not None and self._flaw:
            self._flaw.excuse()
        return error

    def running(self) -> bool:
        call = self._call
        return call is not None and call.is_running() and not self.done()

    def cancel(self) -> bool:
        """Also stops the task if it is running."""
        call = self._call
        if not self._mark_cancelled():
            return False
        if call is not None:
            self._controller.post(lambda book: book.cancel(call))
        return True

    def add_done_callback(self, fn: Callable[[Future[R]], object]) -> None:
        """Callbacks run on a thread of their own, so they may wait and submit."""
        if self.done():
            super().add_done_callback(fn)
        else:
            super().add_done_callback(self._controller.callbacks.add(fn, self))

    def __reduce__(self) -> tuple[Any, ...]:
        return bound, ("result", self._number)

    def __repr__(self) -> str:
        state = "running" if self.running() else "pending"
        if self.done():
            state = "cancelled" if self.cancelled() else "failed" if self._flaw else "done"
        return f"<future of {self._name}: {state}>"

    @property
    def _result(self) -> R:
        """Unpickled on first use. From Python 3.15, asyncio reads this and not `result()`."""
        if self._decoded is _UNDECODED and self._value is not None:
            self._decoded = pickles.loads(self._value)
        return self._decoded

    @_result.setter
    def _result(self, _: object) -> None:
        """The base class is given only a stand-in."""

    def _mark_cancelled(self) -> bool:
        with self._condition:
            if not self.cancelled() and super().cancel():
                self.set_running_or_notify_cancel()  # wakes concurrent.futures.wait
            return self.cancelled()

    def _accept(self, call: "Call", value: bytes, stored: Stored | None) -> None:
        self._value, self._lineage, self._call = value, call.lineage or call.key, None
        try:
            self.set_result(_UNDECODED)
        except InvalidStateError:
            self._value, self._flaw = None, CallFailure.cancellation()

    def _abandon(self, call: "Call", flaw: CallFailure) -> None:
        self._dependants, call.gang = [], None
        self._refuse(call, flaw)

    def _refuse(self, call: "Call", flaw: CallFailure) -> None:
        self._flaw, self._call = flaw, None
        if not flaw.cancelled:
            with suppress(InvalidStateError):
                return self.set_exception(flaw.error)
            flaw.excuse()
        self._mark_cancelled()
