"""Refuses at the first save what would otherwise show only at a restore, or never."""

from typing import Any

from ..errors import CheckpointMismatch
from ..ranks.group import CheckpointGroup
from ..restore.rebuild import Builder
from ..restore.resharding import is_ambiguous
from ..restore.resizing import Resizer
from ..state.description import Description, Piece, Shape, digest
from .replicas import fingerprint

_WHAT = "save()"
_MOST_NAMES = 8


def check_replicas(team: CheckpointGroup, step: int, replicas: dict[str, Any]) -> None:
    """Collective. `replicas` has the leaves that must be the same on all ranks, by name."""
    own = {name: fingerprint(value) for name, value in replicas.items()}
    totals = team.allgather(digest(repr(sorted(own.items())).encode()), _WHAT)
    other = next((rank for rank, total in enumerate(totals) if total != totals[0]), None)
    if other is None:
        return
    gathered = team.allgather(own if team.rank in (0, other) else {}, _WHAT)
    first, second = gathered[0], gathered[other]
    names = [name for name in first | second if first.get(name) != second.get(name)]
    raise CheckpointMismatch(
        f"Step {step} was not saved: Replicated values differ between ranks 0 and {other}, so a "
        f"restore would blend them: {_listed(names)}. Make them equal, as data_parallel does for "
        "a module and an allreduce for a number, or leave them unwrapped, so that each rank saves "
        "its own."
    )


def check_resizable(team: CheckpointGroup, step: int, description: Description) -> None:
    """Collective. Whether the state could be restored on another number of ranks."""
    descriptions = team.allgather(description, _WHAT)
    resizer = Resizer(Builder(descriptions, team.rank), team.rank, team.size)
    resizer.examine(description.tree, "")
    own = [name for names in team.allgather(resizer.refused, _WHAT) for name in names]
    pieces: dict[tuple[str, Shape], list[Piece]] = {}
    for piece in (piece for saved in descriptions for piece in saved.pieces):
        pieces.setdefault((piece.name, piece.shape), []).append(piece)
    overlapping = [
        name
        for (name, shape), held in pieces.items()
        if is_ambiguous((0,) * len(shape), shape, held)
    ]
    faults = []
    if own:
        faults.append(
            f"Each rank saves its own {_listed(own)}. Wrap what is the same on all ranks in "
            "Replicated, and a part of a larger array in Shard."
        )
    if overlapping:
        faults.append(f"The Shards of {_listed(overlapping)} overlap. Save only their interior.")
    if faults:
        raise CheckpointMismatch(
            f"Step {step} was not saved: this task has a range of ranks, and its state could not "
            f"be restored on another number of them. {' '.join(faults)} Or give the task a fixed "
            "number of ranks."
        )


def _listed(names: list[str]) -> str:
    names = [name or "state" for name in dict.fromkeys(names)]
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more
