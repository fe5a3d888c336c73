"""Waiting for samples, and dealing them out among the ranks of a reader."""

from collections.abc import Callable, Sequence

from ..protocol.host import EndpointHost, Stopwatch, StreamProgress
from ..receiving.sample_buffer import SampleBuffer
from ..samples import Batch, concatenate
from .planning import RankStatus, Share, peek_counts
from .reader_group import Act, Call, ReaderGroup

# How often a starved rank looks for the end of the stream, and consults the other ranks.
_POLL_S = 0.01


class BatchDistributor:
    def __init__(
        self,
        store: SampleBuffer,
        receive: Callable[[Callable[[], bool], float], bool],
        team: ReaderGroup,
        supply: Callable[[], StreamProgress],
        host: EndpointHost,
    ) -> None:
        self.store = store
        self.team = team
        self.host = host
        self.starved = Stopwatch()
        #: Called once, on all ranks together, if the allocation is ending while they are starved.
        self.on_stop: Callable[[], object] | None = None
        self._receive = receive
        self._supply = supply

    def await_sample(self) -> bool:
        store = self.store

        def arrived() -> bool:
            return store.available() > 0

        if self._receive(arrived, 0):
            return True
        self._hear()
        if not store.policy.ended:
            with self.host.waiting(), self.starved.running():
                while not store.policy.ended and not self._receive(arrived, _POLL_S):
                    self._hear()
                    # Ranks that read by sample have no moment at which to save together.
                    if self.team.size == 1 and self._stopping():
                        self._tell_of_stop()
        with store.lock:
            return arrived()

    def first(self, count: int) -> Batch | None:
        """The oldest samples, the same on all ranks. None if the stream ends without any."""
        store = self.store
        standings = self.agree_when(
            (Act.PEEK, count, 0),
            lambda standings: sum(standing.held for standing in standings) >= count,
            lambda: len(store.policy.held()) >= count,
        )
        counts = peek_counts(standings, count)
        if not any(counts):
            return None
        me, ranks = self.team.rank, range(self.team.size)
        with store.lock:
            parts = [(store.oldest if r == me else store.blank)(counts[r]) for r in ranks]
        self.team.exchange(
            [(rank, parts[me]) for rank in ranks if rank != me and counts[me]],
            [(rank, parts[rank]) for rank in ranks if rank != me and counts[rank]],
        )
        return concatenate(parts)

    def assemble(self, shares: Sequence[Share]) -> Batch:
        store, me = self.store, self.team.rank
        parts, outgoing, incoming = [], [], []
        with store.lock:
            for source, target, count, repeated in shares:
                if source == me:
                    part = store.repeat(count) if repeated else store.take(count)
                    if target == me:
                        parts.append(part)
                    else:
                        outgoing.append((target, part))
                elif target == me:
                    parts.append(store.blank(count))
                    incoming.append((source, parts[-1]))
        self.team.exchange(outgoing, incoming)
        return concatenate(parts)

    def agree_when(
        self,
        call: Call,
        enough: Callable[[list[RankStatus]], bool],
        enough_here: Callable[[], bool],
    ) -> list[RankStatus]:
        """The ranks' standings, once they show `enough` or that the stream has ended for all."""

        # No rank gets past this agreement, and so to its next checkpoint, before this one is here.
        with self.store.lock:
            self.store.ledger.seal()
        standings = self.team.agree(call, self.standing())
        if not self._settled(standings, enough):
            with self.host.waiting(), self.starved.running():
                while True:
                    self._receive(enough_here, _POLL_S)
                    standings = self.team.agree(call, self.standing(self._stopping()))
                    if self._settled(standings, enough):
                        break
                    if any(standing.stopping for standing in standings):
                        self._tell_of_stop()
        return standings

    def _settled(
        self, standings: list[RankStatus], enough: Callable[[list[RankStatus]], bool]
    ) -> bool:
        ended = [standing.ended for standing in standings]
        if any(ended):
            # What one rank has heard is true for all. Counts are final once all know it.
            with self.store.lock:
                self.store.end()
            return all(ended)
        return enough(standings)

    def _stopping(self) -> bool:
        return self.on_stop is not None and self.host.stopping()

    def _tell_of_stop(self) -> None:
        callback, self.on_stop = self.on_stop, None
        if callback:
            callback()

    def _hear(self) -> StreamProgress:
        supply = self._supply()
        if supply.ended:
            with self.store.lock:
                self.store.end()
        return supply

    def standing(self, stopping: bool = False) -> RankStatus:
        # The supply comes first: all that it counts as finished is then in the ledger.
        supply, store = self._hear(), self.store
        with store.lock:
            store.check()
            return RankStatus(
                available=store.available(),
                held=len(store.policy.held()),
                stock=store.stock(),
                received=store.received,
                used=store.policy.used,
                ended=store.policy.ended,
                finished_members=supply.finished,
                total_members=-1 if supply.total is None else supply.total,
                started_members=store.ledger.started_members,
                complete_members=store.ledger.complete_members,
                complete_samples=store.ledger.complete_samples,
                stopping=stopping,
            )
