"""What the ranks tell each other at a save, and must agree on."""

from typing import NamedTuple

from ..errors import CheckpointMismatch
from .divergence import Onset


class Offer(NamedTuple):
    """What a rank tells the others about its copy."""

    step: int
    nbytes: int = 0
    description_span: tuple[int, int] = (0, 0)
    replicated_digest: int = 0
    blocked_s: float = 0
    stopping: bool = False
    error: str | None = None
    first: bool = False
    """Whether the caller has saved nothing yet, so that its state is to be checked."""
    onset: Onset = Onset.NONE


def check_offers(offers: list[Offer]) -> None:
    first = offers[0]
    for rank, offer in enumerate(offers):
        if offer.error:
            raise RuntimeError(f"Rank {rank} could not save step {offer.step}. {offer.error}")
    for rank, offer in enumerate(offers):
        if offer.step != first.step:
            raise CheckpointMismatch(
                f"Nothing was saved: rank 0 gave step {first.step}, and rank {rank} step "
                f"{offer.step}. All ranks must save the same step."
            )
        if offer.replicated_digest != first.replicated_digest:
            raise CheckpointMismatch(
                f"Step {first.step} was not saved: the Replicated arrays of ranks 0 and {rank} "
                "differ in name, order, shape or dtype. Leave those bare, or make them Shards."
            )
