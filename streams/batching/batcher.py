"""The loops that give a reader's batches, and how far they have come."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

from ..buffers import Buffer, Reservoir
from ..errors import StreamError
from ..protocol.labels import identify, is_batch
from ..samples import Array, Batch, Sample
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
        self.name, self.buffer, self.dealer = name, buffer, dealer
        self._store, self._team, self._host = dealer.store, dealer.team, dealer.host
        self.progress = 0.0
        #: Whether the task has begun to use samples up, after which it cannot peek.
        self.consuming = False
        #: The members and indices of the latest batch, while that may still wait in a loader.
        self.unconfirmed: tuple[Array, Array] | None = None
        #: Those of the latest batch in any case, as the ledger knows them.
        self.latest: tuple[Array, Array] | None = None
        #: Batches that the latest loop has given, counting those before a restore.
        self.step = 0
        #: Steps that all loops have made in this attempt.
        self._rounds = 0
        #: The step from which the next loop goes on.
        self.resume_at = 0
        #: The latest loop's standings at its last step, its batch size, and its steps if limited.
        self._loop: tuple[list[RankStatus], int, int | None] = [], 0, None

    def activity(self) -> int:
        """A number that grows with each sample or batch that is given. Any thread may ask."""
        return self._store.policy.used + self._rounds

    def gauge(self) -> tuple[int, int, int, int]:
        """This rank's samples: held, received, drawn, and its capacity. Any thread may ask."""
        policy, received = self._store.policy, self._store.received
        return len(policy.held()), received, policy.used + policy.surplus, policy.capacity

    def settle(self) -> None:
        """Go without a checkpoint, unless one has been restored."""
        if not self._store.settled:
            with self._store.lock:
                self._store.settle()
            self._host.announce([])

    def begin(self) -> None:
        """Let writers send."""
        self.settle()
        with self._store.lock:
            self._store.start()

    def as_shown(self, batch: Batch) -> Batch:
        """Give a batch the members and indices that the task knows, in place of the ledger's."""
        # `max` takes several times as long, which shows in a short training step.
        if len(batch.member) and is_batch(batch.member.item(batch.member.argmax())):
            batch.member, batch.index = identify(batch.member, batch.index)
        if period := self._store.member_period:
            batch.member = batch.member % period
        return batch

    def refuse_reservoir(self, remedy: str) -> None:
        if isinstance(self.buffer, Reservoir):
            raise StreamError(
                f"Stream {self.name!r} has a Reservoir, which gives samples many times. {remedy}"
            )

    def samples(self) -> Iterator[Sample]:
        store = self._store
        self.consuming = store.by_sample = True
        self._loop = [], 0, None
        self.begin()
        while True:
            yield from store.one_by_one()
            if not self.dealer.await_sample():
                self.progress = 1.0
                return

    def will_repeat(self) -> bool:
        """Whether the latest loop's remaining steps need samples that have had all their uses."""
        (standings, size, steps), store = self._loop, self._store
        draws_left = (steps - self.step) * size * self._team.size if steps else 0
        return draws_left > 0 and will_repeat(
            standings, size, draws_left, store.ledger.history.samples, store.policy
        )

    def batches(
        self, size: int, steps: int | None, deliver: Delivery, skipped: list[int]
    ) -> Iterator[Batch]:
        """Once the loop begins, it adds to `skipped` the steps that came before a restore."""
        store, step, warned = self._store, self.resume_at, False
        skipped.append(step)
        self.resume_at, self.consuming = 0, True
        store.by_sample, store.may_repeat = False, steps is not None
        self.begin()
        call = Act.BATCHES, size, steps or 0

        def all_have_enough(standings: list[RankStatus]) -> bool:
            return min(standings).available >= size  # it is the first field

        def has_enough() -> bool:
            return store.available() >= size

        with closing(Prefetcher(store, size, deliver)) as ahead:
            while steps is None or step < steps:
                ahead.finish()
                standings = self.dealer.agree_when(call, all_have_enough, has_enough)
                if all_have_enough(standings):
                    batch, drawn = ahead.take(), size * len(standings)
                elif shares := last_shares(standings, size, fill=steps is not None):
                    batch = deliver(self.dealer.assemble(shares))()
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
                self._rounds += 1
                self._loop = standings, size, steps
                if steps is None:
                    self.advance(standings, drawn)
                else:
                    self.progress = max(self.progress, step / steps)
                if step != steps:
                    ahead.start()
                self.latest, self.unconfirmed = (batch.member, batch.index), None
                yield self.as_shown(batch)

    def drain(self, most_bytes: int) -> Iterator[Batch | None]:
        """Each sample once, as soon as it comes. The ranks keep step, and so may save together.

        A rank gets None when only others have samples.
        """
        self.refuse_reservoir("Statistics need each sample once; use a Fifo.")
        store, self.consuming = self._store, True
        self.begin()
        while True:
            standings = self.dealer.agree_when(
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
            self._rounds += 1
            yield batch and self.as_shown(batch)

    def advance(self, standings: Sequence[RankStatus], drawn: int) -> None:
        restored, min_uses = self._store.ledger.history.samples, self._store.policy.min_uses
        if expected := expected_samples(standings, restored):
            used = restored * min_uses + sum(standing.used for standing in standings)
            # While a reservoir is open, a draw may not have been owed. The next step will tell.
            if standings[0].ended or not isinstance(self.buffer, Reservoir):
                used += drawn
            estimate = used / (expected * min_uses)
            self.progress = max(self.progress, min(estimate, 1.0))

    def _warn_of_repeats(self, step: int, steps: int, standings: Sequence[RankStatus]) -> None:
        reuses_freely = isinstance(self.buffer, Reservoir) and self.buffer.max_uses is None
        stock = sum(standing.stock for standing in standings)
        if self._team.rank:
            return
        if self._store.ledger.history.samples and stock < self._store.policy.capacity:
            self._host.notify(
                f"Stream {self.name!r} ran out after {step} of {steps} steps, so the rest repeat "
                f"the {stock} samples that came after its restore. Ask for fewer steps, or run "
                "more members."
            )
        elif not reuses_freely:
            self._host.notify(
                f"Stream {self.name!r} ran out after {step} of {steps} steps, so the rest repeat "
                "its last samples. Ask for fewer steps, or run more members."
            )

    def _nothing_to_repeat(self, step: int, steps: int) -> StreamError:
        if self._store.ledger.history.samples:
            return StreamError(
                f"Stream {self.name!r} was used up before the checkpoint at step {step}, so "
                f"it has nothing to repeat until step {steps}; rerun the reader from the "
                "start, with fewer steps or more members."
            )
        return StreamError(
            f"Stream {self.name!r} ended with no samples, so it cannot give {steps} "
            "batches; check that its writers put something."
        )
