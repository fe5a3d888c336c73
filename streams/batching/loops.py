"""The loops that give a reader's batches, and how far they have come."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

from ..buffers import Buffer, Reservoir
from ..errors import StreamError
from ..samples import Batch
from .distributor import BatchDistributor
from .planning import RankStatus, expected_samples, last_shares, will_repeat
from .prefetch import Prefetcher
from .reader_group import Act
from .to_device import Delivery


class Steps(Iterator[Batch]):
    """A fixed number of batches."""

    def __init__(self, batches: Iterator[Batch], length: Callable[[], int]) -> None:
        self._batches, self._length = batches, length

    def __next__(self) -> Batch:
        return next(self._batches)

    def __len__(self) -> int:
        return self._length()


class Batcher:
    def __init__(self, name: str, buffer: Buffer, dealer: BatchDistributor) -> None:
        self._name, self._buffer, self._dealer = name, buffer, dealer
        self._store, self._team, self._host = dealer.store, dealer.team, dealer.host
        self.progress = 0.0
        #: Batches that the latest loop has given, counting those before a restore.
        self.step = 0
        #: Steps that all loops have made in this attempt.
        self.rounds = 0
        #: The step from which the next loop goes on.
        self.resume_at = 0
        #: The latest loop's standings at its last step, its batch size, and its steps if limited.
        self._loop: tuple[list[RankStatus], int, int | None] = [], 0, None

    def forget_loop(self) -> None:
        self._loop = [], 0, None

    def will_repeat(self) -> bool:
        """Whether the latest loop's remaining steps need samples that have had all their uses."""
        (standings, size, steps), store = self._loop, self._store
        draws_left = (steps - self.step) * size * self._team.size if steps else 0
        return draws_left > 0 and will_repeat(
            standings, size, draws_left, store.ledger.history.samples, store.policy
        )

    def batches(self, size: int, steps: int | None, deliver: Delivery) -> Iterator[Batch]:
        store, step, warned = self._store, self.resume_at, False
        self.resume_at = 0
        call = Act.BATCHES, size, steps or 0

        def all_have_enough(standings: list[RankStatus]) -> bool:
            return min(standings).available >= size  # it is the first field

        def has_enough() -> bool:
            return store.available() >= size

        with closing(Prefetcher(store, size, deliver)) as ahead:
            while steps is None or step < steps:
                ahead.finish()
                standings = self._dealer.agree_when(call, all_have_enough, has_enough)
                if all_have_enough(standings):
                    batch, drawn = ahead.take(), size * len(standings)
                elif shares := last_shares(standings, size, fill=steps is not None):
                    batch = deliver(self._dealer.assemble(shares))()
                    drawn = sum(share.count for share in shares if not share.repeated)
                elif steps is None:
                    self.progress = 1.0
                    return
                else:
                    raise self._nothing_to_repeat(step, steps)
                if steps and not drawn and not warned:
                    warned = True
                    self._warn_of_repeats(step, steps, standings)
                self.step = step = step + 1
                self.rounds += 1
                self._loop = standings, size, steps
                if steps is None:
                    self.advance(standings, drawn)
                else:
                    self.progress = max(self.progress, step / steps)
                if step != steps:
                    ahead.start()
                yield batch

    def drain(self, most_bytes: int) -> Iterator[Batch | None]:
        """Each sample once, as soon as it comes. The ranks keep step, and so may save together.

        A rank gets None when only others have samples.
        """
        store = self._store
        while True:
            standings = self._dealer.agree_when(
                (Act.DRAIN, 0, 0),
                lambda standings: any(standing.available for standing in standings),
                lambda: store.available() > 0,
            )
            if not any(standing.available for standing in standings):
                self.progress = 1.0
                return
            with store.lock:
                most = max(1, most_bytes // store.schema.record_bytes) if store.schema else 0
                count = min(most, store.available())
                batch = store.take(count) if count else None
            self.rounds += 1
            yield batch

    def advance(self, standings: Sequence[RankStatus], drawn: int) -> None:
        restored, min_uses = self._store.ledger.history.samples, self._store.policy.min_uses
        if expected := expected_samples(standings, restored):
            used = restored * min_uses + sum(standing.used for standing in standings)
            # While a reservoir is open, a draw may not have been owed. The next step will tell.
            if standings[0].ended or not isinstance(self._buffer, Reservoir):
                used += drawn
            estimate = used / (expected * min_uses)
            self.progress = max(self.progress, min(estimate, 1.0))

    def _warn_of_repeats(self, step: int, steps: int, standings: Sequence[RankStatus]) -> None:
        reuses_freely = isinstance(self._buffer, Reservoir) and self._buffer.max_uses is None
        stock = sum(standing.stock for standing in standings)
        if self._team.rank:
            return
        if self._store.ledger.history.samples and stock < self._store.policy.capacity:
            self._host.notify(
                f"Stream {self._name!r} ran out after {step} of {steps} steps, so the rest repeat "
                f"the {stock} samples that came after its restore. Ask for fewer steps, or run "
                "more members."
            )
        elif not reuses_freely:
            self._host.notify(
                f"Stream {self._name!r} ran out after {step} of {steps} steps, so the rest repeat "
                "its last samples. Ask for fewer steps, or run more members."
            )

    def _nothing_to_repeat(self, step: int, steps: int) -> StreamError:
        if self._store.ledger.history.samples:
            return StreamError(
                f"Stream {self._name!r} was used up before the checkpoint at step {step}, so "
                f"it has nothing to repeat until step {steps}; rerun the reader from the "
                "start, with fewer steps or more members."
            )
        return StreamError(
            f"Stream {self._name!r} ended with no samples, so it cannot give {steps} "
            "batches; check that its writers put something."
        )
