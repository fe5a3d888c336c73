"""Refuses a generator of which several calls would each get a copy, and so the same numbers."""

import pickle
import re
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

from ..keys.fingerprint import Fingerprint
from ..keys.value_digest import Walker
from .generators import Found
from .imported import MadeAtImport
from .reach import Reach

if TYPE_CHECKING:
    from ..futures import TaskFuture

_IN_PICKLES = (b"numpy.random", b"Random", b"Generator")


class Sharing:
    """The generators that the calls of one run have been given."""

    def __init__(self) -> None:
        # Each entry keeps its generator alive, so that the id is not used again.
        self._given: dict[object, tuple[Any, set[int | None]]] = {}
        self._lock = threading.Lock()

    def give(
        self,
        task: str,
        generators: Iterable[Found | MadeAtImport],
        reseeded: set[str],
        to_many: bool = False,
    ) -> None:
        """Note that one more call gets these, or raise if another has one of them."""
        new = {}
        with self._lock:
            for found in generators:
                identity, seed = found.identity, found.fresh_seed()
                key = identity if isinstance(found, MadeAtImport) else id(identity)
                seeds = self._given[key][1] if key in self._given else set()
                repeats = to_many or (bool(seeds) and (seed is None or seed in seeds))
                if not repeats:
                    new[key] = identity, seeds | {seed}
                elif not (found.is_remade_by_holder() or _is_among(found.name, reseeded)):
                    raise _refusal(task, found.name, found.kind)
            self._given |= new


class _Result(NamedTuple):
    draws: bool
    generators: list[tuple[str, str]]  # names and kinds
    given: set[str]


_results: "WeakKeyDictionary[TaskFuture[Any], _Result]" = WeakKeyDictionary()


def refusal_of_results(
    task: str, reach: Reach, needs: "Iterable[TaskFuture[Any]]"
) -> ValueError | None:
    """`Sharing.give` for the generators in the results that a call has waited for."""
    for need in needs:
        if need not in _results:
            _results[need] = _examine(need)
        result = _results[need]
        for name, kind in result.generators if reach.draws or result.draws else ():
            if name in result.given and not _is_among(name, reach.reseeded):
                return _refusal(task, name, kind)
            result.given.add(name)
    return None


def _examine(future: "TaskFuture[Any]") -> _Result:
    reach, data = Reach(), future._value or b""
    if any(text in data for text in _IN_PICKLES):  # most results need not be loaded
        try:
            walker, value = Walker(lenient=True), pickle.loads(data)
        except Exception:  # only workers may have its classes; if not, the call will say so
            return _Result(False, [], set())
        walker.digest(value)
        reach.add(f"the result of {future._name}", value, walker.objects())
        for code in walker.code if reach.generators else ():
            reach.merge(Fingerprint(code).reach)
    found = (one for one in reach.generators if not one.is_remade_by_holder())
    return _Result(reach.draws, list({one.name: one.kind for one in found}.items()), set())


def _is_among(name: str, variables: set[str]) -> bool:
    """Assigning to `model.rng` does nothing to an argument or a global that is called `rng`."""
    *_, separator, last = re.split(r"([ .])_*", name)
    return last in variables or separator + last in variables


def _refusal(task: str, name: str, kind: str) -> ValueError:
    return ValueError(
        f"{task} shares a random generator with other calls: {name} ({kind}). Each call would "
        "get a copy, and draw the same numbers. Make the generator inside the task, as by "
        "numpy.random.default_rng(context().seed), or give each item its own, as from "
        "rng.spawn(n). The global generators of random, numpy and torch are seeded for each call."
    )
