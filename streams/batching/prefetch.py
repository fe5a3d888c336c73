"""Assembling a loop's next batch on a thread, while the task trains on the last one.

The batch is only a copy until the task asks for it: its samples stay in the buffer, with no use
counted. So checkpoints, progress and the ranks' agreement need not know of it, and a loop that is
left loses nothing.
"""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from ..receiving.sample_buffer import SampleBuffer
from ..samples import Batch
from .to_device import Delivery, Upload

#: A smaller batch takes less time to assemble than to hand from one thread to another.
LEAST_BYTES = 1 << 20

_Foreseen = tuple[list[int], Callable[[], Batch]]


class Prefetcher:
    def __init__(self, store: SampleBuffer, size: int, deliver: Delivery) -> None:
        self._store, self._size, self._deliver = store, size, deliver
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="stream-lookahead")
        self._next: Future[_Foreseen | None] | None = None
        self._foreseen: _Foreseen | None = None
        self._is_worthwhile: bool | None = None

    def start(self) -> None:
        if self._is_worthwhile is None and (schema := self._store.schema):
            is_large = schema.record_bytes * self._size >= LEAST_BYTES
            has_spare_core = len(os.sched_getaffinity(0)) > 1
            self._is_worthwhile = isinstance(self._deliver, Upload) or (is_large and has_spare_core)
        if self._is_worthwhile:
            self._next = self._thread.submit(self._assemble)

    def finish(self) -> None:
        """Wait for the thread, after which the store and the delivery are the caller's."""
        job, self._next = self._next, None
        self._foreseen = job.result() if job else None

    def take(self) -> Batch:
        """A whole batch, which the store must have available."""
        store, foreseen, self._foreseen = self._store, self._foreseen, None
        with store.lock:
            batch = (
                None if foreseen and store.take_foreseen(foreseen[0]) else store.take(self._size)
            )
        if batch is not None:
            return self._deliver(batch)()
        assert foreseen
        return foreseen[1]()

    def close(self) -> None:
        # The collector may close an abandoned loop while its thread holds the store's lock.
        self._thread.shutdown(wait=False)

    def _assemble(self) -> _Foreseen | None:
        with self._store.lock:
            found = self._store.foresee(self._size)
        return (found[0], self._deliver(found[1])) if found else None
