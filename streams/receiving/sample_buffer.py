"""One reader rank's samples: a slab of records, and the policy that rules it."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np

from ..buffers import Buffer, Fifo
from ..errors import StreamError
from ..protocol.labels import LEAST_BATCH_LABEL, identify
from ..protocol.wire import LARGE_SAMPLE_BYTES
from ..samples import Array, Batch, Sample, concatenate
from ..schema import Schema
from .array_pool import ArrayPool
from .ledger import Ledger
from .policies import policy_for, popped

_MOST_LANDINGS = 64
_LEAST_CAPACITY = 4


class SampleBuffer:
    """Shared by the receiving thread and the task. Hold `lock` for all but `one_by_one`."""

    def __init__(
        self, buffer: Buffer, rank: int, most_bytes: int | None = None, member_period: int = 0
    ) -> None:
        """`most_bytes` lowers a Fifo's capacity, once the size of a sample is known."""
        self.lock = threading.Lock()
        self.ledger = Ledger()
        self.schema: Schema | None = None
        #: Whether it is known what the ledger inherits from a checkpoint, if anything.
        self.settled = False
        self.on_settled: Callable[[], None] = lambda: None
        #: Whether the task has begun to read. No writer gets credit before.
        self.started = False
        #: Whether the task may need many more samples than the stream has.
        self.may_repeat = False
        self.by_sample = False
        self.received = 0
        #: If not 0, the task sees members' numbers modulo this. The ledger has them whole.
        self.member_period = member_period
        #: Called when there may be more room.
        self.on_room: Callable[[], None] = lambda: None
        self._free: deque[int] = deque()
        self.policy = policy_for(buffer, self._free.extend, rank)
        self._most_bytes = most_bytes if isinstance(buffer, Fifo) else None
        self._least_capacity = _LEAST_CAPACITY
        self._size_slab()
        self._most_slots = self._slots
        self._columns: list[tuple[str, Array]] = []
        self._touched = 0
        # While the task reads by sample, large ones land in arrays of their own, which it is then
        # given with no copy.
        self._loose: dict[int, Array] = {}
        self._recycler = ArrayPool(most_idle=self._slots)
        # Slots that were reserved, and whose rows hold no whole sample.
        self._spoiled: set[int] = set()
        # Records that came on credit that had lapsed, when their room had gone to others.
        self._overflow: deque[tuple[Array, int, int]] = deque()
        self._overflowing = 0
        self.failure: BaseException | None = None
        self._random_key = (getattr(buffer, "seed", 0), rank)
        self._repeats: np.random.Generator | None = None

    def adopt(self, schema: Schema) -> None:
        if self._most_bytes is not None:
            fitting = max(self._least_capacity, self._most_bytes // schema.record_bytes)
            self.policy.capacity = min(self.policy.capacity, fitting)
            self._size_slab()
        self._make_slab(schema)
        self._member = np.empty(self._most_slots, np.int64)
        self._index = np.empty(self._most_slots, np.int64)
        # These give one number at a time faster than the arrays do.
        self._member_at, self._index_at = self._member.data, self._index.data
        self.schema = schema

    def hold_at_least(self, count: int) -> None:
        """A batch or a peek needs that many at once, whatever `most_bytes` allows."""
        self._least_capacity = max(self._least_capacity, count)
        if self.schema and self._most_bytes and (more := count - self.policy.capacity) > 0:
            self.policy.capacity += more
            self._slots += more
            # A sample that is landing in the old slab counts as loose once it is whole.
            held = self._records[: self._touched]
            self._make_slab(self.schema)
            self._records[: len(held)] = held
            self.on_room()

    def insist_on(self, schema: Schema) -> None:
        """Adopt a checkpoint's schema, which a writer that came early must share."""
        if self.schema is None:
            self.adopt(schema)
        elif difference := schema.difference(self.schema, "the checkpoint"):
            raise StreamError(difference)

    def room(self) -> int:
        return self.policy.room() - self._overflowing

    def add(self, records: Array, member: int, first: int) -> None:
        self.received += len(records)
        self._overflow.append((records, member, first))
        self._overflowing += len(records)
        self._admit()

    def reserve(self) -> tuple[int, Array] | None:
        """A slot and its record, to be filled without the lock and then landed or abandoned."""
        if not self._landings_left:
            return None
        self._landings_left -= 1
        [slot] = self._allocate(1)
        self._spoiled.add(slot)
        row = self._records[slot]
        return slot, self._recycler.empty(len(row)) if self.by_sample else row

    def land(self, slot: int, record: Array, member: int, index: int) -> None:
        if self.room() < 1:
            self.add(record[np.newaxis].copy(), member, index)
            self.abandon(slot)
            return
        self._landings_left += 1
        self.received += 1
        if record.base is not self._records:
            self._loose[slot] = record
        else:
            self._spoiled.remove(slot)
        self._member[slot], self._index[slot] = member, index
        self.policy.make_room(1)
        self.policy.add([slot])

    def abandon(self, slot: int) -> None:
        self._landings_left += 1
        self._free.append(slot)

    def close(self) -> None:
        """Free the slab now, since a worker lives on and the task may have kept its reader."""
        self.failure = StreamError("its task has ended.")
        self._records = np.empty((0, 0), np.uint8)
        self._columns.clear()
        self._overflow.clear()
        self._loose.clear()
        self._recycler.clear()

    def check(self) -> None:
        if self.failure:
            raise StreamError(f"The reader cannot receive: {self.failure}") from self.failure

    def settle(self) -> None:
        self.settled = True
        self.on_settled()

    def start(self) -> None:
        if not self.started:
            self.started = True
            self.on_room()

    def end(self) -> None:
        if not self.policy.ended:
            self.policy.end()
            self._admit()

    def available(self) -> int:
        """How many samples `take` can give now. Nothing but `take` lowers it before the end."""
        waiting = self._overflowing * self.policy.min_uses if self.policy.ended else 0
        return self.policy.available() + waiting

    def take(self, count: int, recycler: ArrayPool | None = None) -> Batch:
        parts = []
        self._shelve_loose()
        while count:
            slots = self.policy.draw(min(count, self.policy.available()))
            parts.append(self._gather(slots, recycler))
            count -= len(slots)
            self._admit()
        self.on_room()
        return concatenate(parts)

    def foresee(self, count: int) -> tuple[list[int], Batch] | None:
        """A copy of what the next `take` could give, and its slots. It counts as no use."""
        policy = self.policy
        if self.failure or min(policy.available(), len(policy.held())) < count:
            return None
        self._shelve_loose()
        slots = policy.foresee(count)
        return slots, self._gather(slots)

    def take_foreseen(self, slots: list[int]) -> bool:
        """Count what `foresee` gave as taken, unless that choice has become void."""
        if self.policy.foreseen is not slots:
            return False
        self.policy.draw_foreseen()
        self._admit()
        self.on_room()
        return True

    def one_by_one(self) -> Iterator[Sample]:
        """Samples for as long as any is available."""
        if (schema := self.schema) is None:
            return
        # This loop is most of a small sample's cost, so it looks up nothing that cannot change.
        lock, policy, loose, overflow = self.lock, self.policy, self._loose, self._overflow
        columns, period, offer_every = self._columns, self.member_period, self._offer_every
        draw_one, member_at, index_at = policy.draw_one, self._member_at, self._index_at
        while True:
            with lock:
                if self.failure:
                    self.check()
                if (slot := draw_one()) is None:
                    return
                sample = Sample()
                if slot in loose:
                    sample.update(schema.split(loose.pop(slot), LARGE_SAMPLE_BYTES))
                else:
                    for name, column in columns:
                        sample[name] = column[slot, ...].copy()
                member, index = member_at[slot], index_at[slot]
                if member >= LEAST_BATCH_LABEL:
                    member, index = identify(member, index)
                sample.member, sample.index = member % period if period else member, index
                if overflow:
                    self._admit()
                if not policy.used % offer_every:
                    self.on_room()
            yield sample

    def oldest(self, count: int) -> Batch:
        return self._gather(list(islice(self.policy.held(), count)))

    def owed(self, *, or_stocked: bool) -> tuple[Array, Array]:
        """The members and indices of the samples that have entered, and still lack a use."""
        if self.schema is None:
            return np.empty(0, np.int64), np.empty(0, np.int64)
        slots = self.policy.owed()
        if or_stocked:
            slots = list(set(range(self._touched)).difference(self._spoiled).union(self._loose))
        rows = np.array(slots, np.intp)
        members, indices = [self._member[rows]], [self._index[rows]]
        for records, member, first in self._overflow:
            members.append(np.full(len(records), member))
            indices.append(np.arange(first, first + len(records)))
        return np.concatenate(members), np.concatenate(indices)

    def stock(self) -> int:
        """How many samples still lie in the slab, whether drawn or not."""
        return self._touched - len(self._spoiled) + len(self._loose)

    def repeat(self, count: int) -> Batch:
        """Samples at random from the `stock`."""
        self._shelve_loose()
        self._repeats = self._repeats or np.random.default_rng(self._random_key)
        slots = self._repeats.choice(self.stock(), count, replace=count > self.stock())
        for spoiled in sorted(self._spoiled):
            slots[slots >= spoiled] += 1
        return self._gather(slots.tolist())

    def blank(self, count: int) -> Batch:
        """An uninitialised batch, to receive another rank's samples in."""
        fields = {
            name: np.empty((count, *column.shape[1:]), column.dtype)
            for name, column in self._columns
        }
        return Batch.of(fields, np.empty(count, np.int64), np.empty(count, np.int64))

    def _size_slab(self) -> None:
        capacity = self.policy.capacity
        # Samples land in spare slots, so that one that never arrives whole costs the buffer
        # neither room nor an eviction.
        self._landings_left = min(capacity // 8 + 1, _MOST_LANDINGS)
        self._slots = capacity + self._landings_left
        self._offer_every = capacity // 16 + 1

    def _make_slab(self, schema: Schema) -> None:
        try:
            self._records = np.empty((self._slots, schema.record_bytes), np.uint8)
        except (MemoryError, ValueError) as error:
            raise MemoryError(
                f"A buffer of {self.policy.capacity:,} samples of {schema.record_bytes:,} bytes "
                "does not fit in memory; lower its capacity."
            ) from error
        self._columns[:] = schema.columns(self._records).items()

    def _gather(self, slots: list[int], recycler: ArrayPool | None = None) -> Batch:
        rows = np.fromiter(slots, np.intp, len(slots))
        fields = {
            name: recycler.gather(column, rows) if recycler else column[rows]
            for name, column in self._columns
        }
        return Batch.of(fields, self._member[rows], self._index[rows])

    def _shelve_loose(self) -> None:
        while self._loose:
            slot, record = self._loose.popitem()
            self._records[slot] = record
            self._spoiled.remove(slot)

    def _admit(self) -> None:
        while self._overflow and (room := self.policy.room()):
            records, member, first = self._overflow.popleft()
            if len(records) > room:
                self._overflow.appendleft((records[room:], member, first + room))
                records = records[:room]
            self._overflowing -= len(records)
            self.policy.make_room(len(records))
            slots = self._allocate(len(records))
            if self._spoiled:
                self._spoiled.difference_update(slots)
            rows = np.fromiter(slots, np.intp, len(slots))
            self._records[rows] = records
            self._member[rows] = member
            self._index[rows] = np.arange(first, first + len(records))
            self.policy.add(slots)

    def _allocate(self, count: int) -> list[int]:
        free = self._free
        if self.may_repeat:
            # The slots longest unused go first, which leaves the most samples to repeat.
            reused = max(0, count - (self._slots - self._touched))
            slots = popped(free.popleft, reused)
        else:
            # The slots just freed are still in the cache, and the rest need never be touched.
            slots = popped(free.pop, min(count, len(free)))
        if fresh := count - len(slots):
            slots += range(self._touched, self._touched + fresh)
            self._touched += fresh
        return slots
