"""The buffers as policies over slot numbers: no samples, no I/O and no clock."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable
from itertools import islice, repeat, starmap
from random import Random

from ..buffers import Buffer, Fifo, Firo, Reservoir

Free = Callable[[Iterable[int]], None]


def popped(pop: Callable[[], int], count: int) -> list[int]:
    """What `count` calls give, with no loop in Python."""
    return list(starmap(pop, repeat((), count)))


class Policy(ABC):
    """Decides which slots are drawn, and passes those whose samples leave to `free`."""

    #: How many draws each sample is owed.
    min_uses = 1

    def __init__(self, capacity: int, free: Free) -> None:
        self.capacity = capacity
        self.ended = False
        #: Draws so far that were owed. It reaches `min_uses` times the samples added.
        self.used = 0
        #: Draws so far beyond those.
        self.surplus = 0
        #: The slots that `foresee` chose, until a draw or the end makes that choice void.
        self.foreseen: list[int] | None = None
        self._free = free

    @abstractmethod
    def held(self) -> "deque[int] | list[int]":
        """The slots in use; in order of arrival until the first draw."""

    @abstractmethod
    def add(self, slots: list[int]) -> None:
        """Take in samples, after `make_room`."""

    @abstractmethod
    def available(self) -> int:
        """The most that `draw` can give now. After the end, all that it will ever give."""

    @abstractmethod
    def draw(self, count: int) -> list[int]:
        """Choose samples. Read them before reusing any slot that this frees."""

    def draw_one(self) -> int | None:
        """As `draw`, or None if nothing is available."""
        return self.draw(1)[0] if self.available() else None

    @abstractmethod
    def foresee(self, count: int) -> list[int]:
        """Choose distinct samples as `draw` would, but count no use and free no slot.

        Read them before anything is added. They need never be drawn.
        """

    @abstractmethod
    def draw_foreseen(self) -> None:
        """Count the draw of the samples in `foreseen`."""

    def owed(self) -> list[int]:
        """The slots whose samples have not yet had all their uses."""
        return list(self.held())

    def room(self) -> int:
        """How many samples could come in now. Only their coming lowers it."""
        return self.capacity - len(self.held())

    def make_room(self, count: int) -> None:  # noqa: B027 (only a reservoir evicts)
        """Evict what must go for `count` samples, at most `room()`, to come in."""

    def end(self) -> None:
        self.ended = True
        self.foreseen = None


class _InOrder(Policy):
    def __init__(self, buffer: Fifo, free: Free) -> None:
        super().__init__(buffer.capacity, free)
        self._queue: deque[int] = deque()

    def held(self) -> deque[int]:
        return self._queue

    def add(self, slots: list[int]) -> None:
        self._queue.extend(slots)

    def available(self) -> int:
        return len(self._queue)

    def draw(self, count: int) -> list[int]:
        self.foreseen = None
        slots = popped(self._queue.popleft, count)
        self.used += count
        self._free(slots)
        return slots

    def draw_one(self) -> int | None:
        if not self._queue:
            return None
        self.foreseen = None
        slot = self._queue.popleft()
        self.used += 1
        self._free((slot,))
        return slot

    def foresee(self, count: int) -> list[int]:
        self.foreseen = list(islice(self._queue, count))
        return self.foreseen

    def draw_foreseen(self) -> None:
        self.draw(len(self.foreseen or ()))


class _Bag:
    """A set from which to choose at random in constant time."""

    def __init__(self, random: Random) -> None:
        self.items: list[int] = []
        self._places: dict[int, int] = {}
        self._random = random

    def add(self, item: int) -> None:
        self._places[item] = len(self.items)
        self.items.append(item)

    def discard(self, item: int) -> None:
        place = self._places.pop(item, None)
        if place is not None and (last := self.items.pop()) != item:
            self.items[place] = last
            self._places[last] = place

    def choose(self, count: int) -> list[int]:
        items, size = self.items, len(self.items)
        if count * 4 > size:
            return self._random.sample(items, count)
        # A fraction of the cost of `sample`, which shows in a short training step.
        words = memoryview(self._random.randbytes(8 * count)).cast("Q")
        chosen = {items[word % size]: None for word in words}
        while len(chosen) < count:
            chosen[items[self._random.getrandbits(64) % size]] = None
        return list(chosen)


class _RandomOut(Policy):
    def __init__(self, buffer: Firo, free: Free, random: Random) -> None:
        super().__init__(buffer.capacity, free)
        self._threshold = buffer.threshold
        self._slots: list[int] = []
        self._foreseen_places: list[int] = []
        self._random = random

    def held(self) -> list[int]:
        return self._slots

    def add(self, slots: list[int]) -> None:
        self._slots += slots

    def available(self) -> int:
        return max(0, len(self._slots) - (0 if self.ended else self._threshold))

    def draw(self, count: int) -> list[int]:
        self.foreseen = None
        held, slots = self._slots, []
        for _ in range(count):
            place = self._random.randrange(len(held))
            held[place], held[-1] = held[-1], held[place]
            slots.append(held.pop())
        self.used += count
        self._free(slots)
        return slots

    def foresee(self, count: int) -> list[int]:
        self._foreseen_places = self._random.sample(range(len(self._slots)), count)
        self.foreseen = [self._slots[place] for place in self._foreseen_places]
        return self.foreseen

    def draw_foreseen(self) -> None:
        held, slots, self.foreseen = self._slots, self.foreseen or [], None
        for place in sorted(self._foreseen_places, reverse=True):
            held[place] = held[-1]
            held.pop()
        self.used += len(slots)
        self._free(slots)


class _Reusing(Policy):
    def __init__(self, buffer: Reservoir, free: Free, random: Random) -> None:
        super().__init__(buffer.capacity, free)
        self.min_uses = buffer.min_uses
        self._max_uses = buffer.max_uses
        self._threshold = buffer.threshold
        self._all = _Bag(random)
        self._evictable = _Bag(random)
        #: The uses so far of each sample whose next use can still change something.
        self._uses: dict[int, int] = {}
        self._added = 0
        self._left_since_foreseen: set[int] = set()

    def held(self) -> list[int]:
        return self._all.items

    def owed(self) -> list[int]:
        return [slot for slot, uses in self._uses.items() if uses < self.min_uses]

    def room(self) -> int:
        return super().room() + len(self._evictable.items)

    def make_room(self, count: int) -> None:
        if (lacking := count - super().room()) > 0:
            self._remove(self._evictable.choose(lacking))

    def add(self, slots: list[int]) -> None:
        for slot in slots:
            self._all.add(slot)
            self._uses[slot] = 0
        self._added += len(slots)

    def available(self) -> int:
        if self.ended:
            return self._added * self.min_uses - self.used
        held = len(self._all.items)
        return held if held >= self._threshold else 0

    def draw(self, count: int) -> list[int]:
        self.foreseen = None
        held = self._all.items
        slots = self._draw_distinct(min(count, len(held)))
        # The last few samples of a stream fill batches with the uses that they are still owed.
        while len(slots) < count and held:
            slots += self._draw_distinct(min(count - len(slots), len(held)))
        return slots

    def foresee(self, count: int) -> list[int]:
        self._left_since_foreseen.clear()
        self.foreseen = self._all.choose(count)
        return self.foreseen

    def draw_foreseen(self) -> None:
        slots, self.foreseen = self.foreseen or [], None
        # A sample that was evicted meanwhile was owed nothing, and had a use left of `max_uses`.
        self._use([slot for slot in slots if slot not in self._left_since_foreseen], len(slots))

    def end(self) -> None:
        super().end()
        self._max_uses = self.min_uses
        self._remove(list(self._evictable.items))

    def _draw_distinct(self, count: int) -> list[int]:
        slots = self._all.choose(count)
        self._use(slots, count)
        return slots

    def _use(self, slots: list[int], drawn: int) -> None:
        spent, counts, least, most = [], self._uses, self.min_uses, self._max_uses
        for slot in filter(counts.__contains__, slots):
            uses = counts[slot] = counts[slot] + 1
            if uses <= least:
                self.used += 1
                drawn -= 1
            if uses == most:
                spent.append(slot)
            elif uses == least:
                self._evictable.add(slot)
                if most is None:
                    del counts[slot]
        self.surplus += drawn
        if spent:
            self._remove(spent)

    def _remove(self, slots: list[int]) -> None:
        for slot in slots:
            self._all.discard(slot)
            self._evictable.discard(slot)
            self._uses.pop(slot, None)
        if self.foreseen:
            self._left_since_foreseen.update(slots)
        self._free(slots)


def policy_for(buffer: Buffer, free: Free, rank: int) -> Policy:
    if isinstance(buffer, Fifo):
        return _InOrder(buffer, free)
    random = Random(f"{buffer.seed}/{rank}")
    if isinstance(buffer, Firo):
        return _RandomOut(buffer, free, random)
    return _Reusing(buffer, free, random)
