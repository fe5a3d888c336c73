"""Chooses the faults to show, so that one lost node is not buried under a million errors."""

from collections import defaultdict
from collections.abc import Sequence

from ..formats import timeline as r
from ..starts import StartHistory

MOST_SHOWN = 40
_GOLDEN = 0.618034  # the fractions of its multiples spread evenly, however many are taken

PlacedFault = tuple[StartHistory, r.Fault]


def choose_faults(starts: Sequence[StartHistory]) -> list[PlacedFault]:
    """Each sort of fault gets a like share, spread over the run. They come in order of time."""
    sorts: defaultdict[tuple[str, ...], list[PlacedFault]] = defaultdict(list)
    for start in starts:
        for fault in start.faults:
            sorts[r.sort_of_fault(fault.kind, fault.task, fault.text)].append((start, fault))
    turns = [
        (place * _GOLDEN % 1 * len(alike), placed)
        for alike in sorts.values()
        for place, placed in enumerate(alike)
    ]
    chosen = [placed for _, placed in sorted(turns, key=lambda turn: turn[0])[:MOST_SHOWN]]
    return sorted(chosen, key=lambda placed: (placed[0].number, placed[1].number))
