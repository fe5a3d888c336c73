"""The thread that runs non-blocking collectives while their caller computes."""

import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from .transport.peer_watch import PeerWatch

Result = TypeVar("Result")

# The thread gives up the GIL at every MPI call. By default, a caller that is running Python would
# then keep it for 5 ms each time.
_SWITCH_INTERVAL_S = 50e-6


class _QuickSwitching:
    """Shortens the interpreter's switch interval while any collective is in flight."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._usual_s = 0.0

    def begin(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._usual_s = sys.getswitchinterval()
                sys.setswitchinterval(min(self._usual_s, _SWITCH_INTERVAL_S))

    def end(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                sys.setswitchinterval(self._usual_s)


_quick_switching = _QuickSwitching()


class Handle(Generic[Result]):
    """A collective in flight. Leave its array alone until `wait` has returned."""

    def __init__(self, watch: PeerWatch) -> None:
        self._future: Future[Result] = Future()
        self._future.set_running_or_notify_cancel()  # The other ranks count on it.
        self._noticed = False
        self._watch = watch

    def done(self) -> bool:
        return self._future.done()

    def wait(self) -> Result:
        """Return the array once it holds the result, or raise the collective's error."""
        self._settle()
        self._noticed = True
        return self._future.result()

    def _settle(self) -> None:
        self._watch.patient = False
        self._future.exception()  # Every wait of the collective itself has a deadline.

    def _fulfil(self, work: Callable[[], Result]) -> None:
        try:
            result = work()
        except BaseException as error:
            self._future.set_exception(error)
        else:
            self._future.set_result(result)


class Background:
    """Runs collectives in the order of their calls, which is the same on every rank."""

    def __init__(self, watch: PeerWatch) -> None:
        from mpi4py import MPI

        self.handles: list[Handle[Any]] = []
        """Those in flight, and those that failed without the caller's knowing."""
        self._watch = watch
        self._threaded = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        self._queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def submit(self, work: Callable[[], Result], threaded: bool = True) -> Handle[Result]:
        handle: Handle[Result] = Handle(self._watch)
        if not (threaded and self._threaded):
            self.settle()
            handle._fulfil(work)
        else:
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="ranktide", daemon=True)
                self._thread.start()
            _quick_switching.begin()
            self._watch.patient = True
            self._queue.put((handle, work))
        self.handles = [*filter(_matters, self.handles), handle]
        return handle

    def settle(self) -> None:
        for handle in self.handles:
            handle._settle()

    def drain(self) -> None:
        """Finish everything. An error that nobody has waited for is raised, not lost."""
        self.settle()
        failed = list(filter(_matters, self.handles))
        self.handles = []
        if failed:
            failed[0].wait()

    def stop(self) -> None:
        self._threaded = False  # Nothing would serve a later call.
        if self._thread is not None:
            self._queue.put(None)
            if self._thread is not threading.current_thread():
                self._thread.join()

    def _serve(self) -> None:
        while job := self._queue.get():
            job[0]._fulfil(job[1])
            del job
            _quick_switching.end()


def _matters(handle: Handle[Any]) -> bool:
    return not handle.done() or (handle._future.exception() is not None and not handle._noticed)
