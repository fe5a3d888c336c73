"""All that one rank of a member holds back, and sending it once the member has succeeded."""

import heapq
import shutil
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Self

from ..errors import StreamError
from ..protocol.block_layout import BlockLayout, uneven_text
from ..protocol.host import TimedHost
from ..sending.fan_out import FanOut
from ..sending.writer_ranks import WriterRanks
from .frames import SpoolFrame, check_outlines
from .spool import PutOrder, Spool


class HeldSamples:
    """One rank's spools. Enter it before the member's writers, and leave it after them.

    Samples lie in `scratch`, or in `saved` once a checkpoint refers to them.
    """

    def __init__(self, ranks: WriterRanks, scratch: Path, saved: Path) -> None:
        self._ranks, self._scratch, self._saved = ranks, scratch, saved
        self._order = PutOrder()
        self._spools: list[Spool] = []
        self._previous_counts: dict[int, int] = {}  # of the rank before this one, by spool
        self._released: bool | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        for spool in self._spools:
            spool.close()
        runs_again = kind is not None or self._released is False or self._ranks.cut_short()
        if self._ranks.rank == 0 and not runs_again:
            # Every reader has them now. Kept any longer, they would add up to the whole stream.
            shutil.rmtree(self._saved, ignore_errors=True)

    def add_spool(self, label: str, fan_out: FanOut, host: TimedHost) -> Spool:
        rank, tell = self._ranks.rank, partial(self._tell_count, len(self._spools))
        spool = Spool(label, fan_out, host, self._order, rank, self._scratch, self._saved, tell)
        self._spools.append(spool)
        return spool

    def release(self) -> bool:
        """Send every spool, once, unless a rank was cut short. Return whether they were sent."""
        if self._released is None:
            ranks = self._ranks
            ranks.barrier(check=lambda _: self._check_previous_rank())
            own = ranks.cut_short(), [spool.outline() for spool in self._spools]
            short, outlines = zip(*ranks.allgather(own), strict=True)
            self._released = not any(short)
            if self._released:
                for of_one_stream in zip(*outlines, strict=True):
                    check_outlines(of_one_stream)
                self._send_restored()
                _send({spool: spool.own_frames() for spool in self._spools})
                for spool in self._spools if ranks.size > 1 else ():
                    spool.fan_out.finish(last=False)
        return self._released

    def _tell_count(self, number: int) -> None:
        self._ranks.tell_next(number, self._spools[number].count)
        self._previous_counts |= self._ranks.hear_previous()

    def _check_previous_rank(self) -> None:
        """Raise if that rank put a sample too many, and so may never come to this wait."""
        ranks = self._ranks
        self._previous_counts |= ranks.hear_previous()
        for number, count in self._previous_counts.items():
            if count > (spool := self._spools[number]).count and not ranks.cut_short():
                ahead = (ranks.rank - 1) % ranks.size
                raise StreamError(uneven_text(spool.split_fields, ahead, ranks.rank, spool.count))

    def _send_restored(self) -> None:
        """Send a checkpoint's samples from rank 0, in a turn of their own, whoever put them."""
        if not (spools := [spool for spool in self._spools if spool.restored]):
            return
        for spool in spools:
            spool.fan_out.next_turn(spool.sent, solo=True)
        if self._ranks.rank == 0:
            _send({spool: spool.restored_frames() for spool in spools})
            for spool in spools:
                spool.fan_out.finish(last=False)
        self._ranks.barrier()  # a rank that began the next turn would cut that one off
        for spool in spools:
            spool.fan_out.next_turn(spool.sent + spool.restored, solo=False)


def _send(frames: Mapping[Spool, Iterator[SpoolFrame]]) -> None:
    """Send in the order of putting, or a reader of two streams in step would wait for ever."""
    layouts: dict[Spool, BlockLayout] = {}
    tagged = (zip(repeat(spool), its_frames) for spool, its_frames in frames.items())
    for spool, frame in heapq.merge(*tagged, key=lambda pair: pair[1].place):
        if layouts.get(spool) is not frame.layout:
            layouts[spool] = frame.layout
            spool.fan_out.begin(frame.layout)
        spool.fan_out.extend(frame.columns(), len(frame.payloads))
