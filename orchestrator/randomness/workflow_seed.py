"""The seeds that the workflow has given the global generators, whatever it has drawn since."""

from typing import Any

from xxhash import xxh3_64_digest

from ranktide.workers.calls.randomness import global_generator, library_of_global

from ..keys.additions import KeyAddition, KeyAdditions
from .mersenne_twister import WORDS, Origin, block_of

UNSEEDED = b"\0"
_LARGEST_SEED = 2**40
"""Where only a seed's value is known, a larger one is taken to be the system's entropy."""

_origins = {"random": Origin(knows_entropy=False), "numpy.random": Origin(knows_entropy=True)}
_first_seen: dict[str, int] = {}


def note_torchs_own_seed() -> None:
    """Call it as soon as torch is loaded. Any later seed is the workflow's, however large."""
    if (generator := global_generator("torch")) is not None:
        _first_seen.setdefault("torch", generator.initial_seed())


def workflow_seed() -> bytes:
    seeds = [(library, _seed_of(library)) for library in ("random", "numpy.random", "torch")]
    given = b"".join(library.encode() + seed for library, seed in seeds if seed)
    return xxh3_64_digest(given) if given else UNSEEDED


def seed_additions(seed: bytes) -> KeyAdditions:
    if seed == UNSEEDED:
        return {}
    # Draws that were recorded without it are as good a sample as any.
    return {"the workflow's random seed": KeyAddition(seed, alters_results=False)}


def is_unseeded_global(value: Any) -> bool:
    """Keys of format 1 held its state, and so were stable only if the workflow had seeded it."""
    library = library_of_global(value)
    return library is not None and not _seed_of(library)


def twister_block(generator: Any) -> int | None:
    """The state of a `random.Random` or a `RandomState`, unless that is no Mersenne Twister."""
    if hasattr(generator, "getstate"):
        return block_of(generator.getstate()[1][:WORDS])
    state = generator.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        return None
    return int.from_bytes(state["state"]["key"].astype("<u4").tobytes(), "little")


def _seed_of(library: str) -> bytes:
    if (generator := global_generator(library)) is None:
        return b""
    if library == "torch":
        seed = generator.initial_seed()
        return _if_given(seed) if seed == _first_seen.get(library, seed) else str(seed).encode()
    # numpy.random.seed drops the sequence that the bit generator was made from.
    if library == "numpy.random" and (sequence := generator._bit_generator.seed_seq):
        return _if_given(sequence.entropy)
    block = twister_block(generator)
    origin = None if block is None else _origins[library].find(block)
    return b"" if origin is None else origin.to_bytes(4 * WORDS)


def _if_given(seed: Any) -> bytes:
    # torch keeps a negative seed as its complement.
    if isinstance(seed, int) and min(seed, abs(2**64 - seed)) > _LARGEST_SEED:
        return b""
    return str(seed).encode()


# Seeing it before the workflow draws spares a search for a seed that was never given.
_seed_of("random")
