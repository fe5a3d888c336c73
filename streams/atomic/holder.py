"""All that one rank of a member holds back, and sending it once the member has succeeded."""

import heapq
import shutil
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Self

from ..errors import StreamError
from ..protocol.block_layout import BlockLayout, uneven
from ..protocol.host import TimedHost
from ..sending.fan_out import FanOut
from ..sending.writer_ranks import WriterRanks
from .frames import Frame, check_outlines
from .spool import PutOrder, Spool


class Holder:
    """Enter it before the member's writers, and leave it after them.

    Samples lie in `scratch`, or in `saved` once a checkpoint refers to them.
    """

    def __init__(self, crew: WriterRanks, scratch: Path, saved: Path) -> None:
        self._crew, self._scratch, self._saved = crew, scratch, saved
        self._order = PutOrder()
        self._spools: list[Spool] = []
        self._previous_counts: dict[int, int] = {}  # of the rank before this one, by spool
        self._released: bool | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        for spool in self._spools:
            spool.close()
        runs_again = kind is not None or self._released is False or self._crew.cut_short()
        if self._crew.rank == 0 and not runs_again:
            # Every reader has them now. Kept any longer, they would add up to the whole stream.
            shutil.rmtree(self._saved, ignore_errors=True)

    def add_spool(self, label: str, dispatch: FanOut, host: TimedHost) -> Spool:
        rank, tell = self._crew.rank, partial(self._tell_count, len(self._spools))
        spool = Spool(label, dispatch, host, self._order, rank, self._scratch, self._saved, tell)
        self._spools.append(spool)
        return spool

    def release(self) -> bool:
        """Collective. The first call sends every spool, unless a rank was cut short."""
        if self._released is None:
            crew = self._crew
            crew.barrier(check=lambda _: self._check_previous_rank())
            own = crew.cut_short(), [spool.outline() for spool in self._spools]
            short, outlines = zip(*crew.allgather(own), strict=True)
            self._released = not any(short)
            if self._released:
                for of_one_stream in zip(*outlines, strict=True):
                    check_outlines(of_one_stream)
                self._send_restored()
                _send({spool: spool.own_frames() for spool in self._spools})
                for spool in self._spools if crew.size > 1 else ():
                    spool.dispatch.finish(last=False)
        return self._released

    def _tell_count(self, number: int) -> None:
        self._crew.tell_next(number, self._spools[number].count)
        self._previous_counts |= self._crew.hear_previous()

    def _check_previous_rank(self) -> None:
        """One that has put a sample too many may be in a collective that this rank never joins."""
        crew = self._crew
        self._previous_counts |= crew.hear_previous()
        for number, count in self._previous_counts.items():
            if count > (spool := self._spools[number]).count and not crew.cut_short():
                ahead = (crew.rank - 1) % crew.size
                raise StreamError(uneven(spool.split_fields, ahead, crew.rank, spool.count))

    def _send_restored(self) -> None:
        """Rank 0 sends them alone, in a turn of its own, whatever ranks once put them."""
        if not (spools := [spool for spool in self._spools if spool.restored]):
            return
        for spool in spools:
            spool.dispatch.next_turn(spool.sent, alone=True)
        if self._crew.rank == 0:
            _send({spool: spool.restored_frames() for spool in spools})
            for spool in spools:
                spool.dispatch.finish(last=False)
        self._crew.barrier()  # a rank that began the next turn would cut that one off
        for spool in spools:
            spool.dispatch.next_turn(spool.sent + spool.restored, alone=False)


def _send(frames: Mapping[Spool, Iterator[Frame]]) -> None:
    """In the order of putting, or a reader of two streams in step would wait for ever."""
    layouts: dict[Spool, BlockLayout] = {}
    tagged = (zip(repeat(spool), its_frames) for spool, its_frames in frames.items())
    for spool, frame in heapq.merge(*tagged, key=lambda pair: pair[1].place):
        if layouts.get(spool) is not frame.layout:
            layouts[spool] = frame.layout
            spool.dispatch.begin(frame.layout)
        spool.dispatch.extend(frame.columns(), len(frame.payloads))
