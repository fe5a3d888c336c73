"""Decides which globals of the user's modules go to workers with a task, and which stay theirs."""

import pickle
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from ranktide.orchestrator.keys.additions import KeyAddition, KeyAdditions, merge_additions
from ranktide.orchestrator.keys.fingerprint import Fingerprint
from ranktide.orchestrator.keys.module_settings import settings_in
from ranktide.orchestrator.randomness.random_use import RandomUse
from ranktide.workers.pickling.values import check_size, dump_for_workers
from ranktide.workers.workflow_state.module_globals import Globals
from ranktide.workers.workflow_state.overrides import ATOMS, Values, is_constant
from ranktide.workers.workflow_state.variable_paths import VariablePath

from ..script import place_of
from .baselines import Original
from .digests import portable_digest
from .reachable import Variable, variables_reached

_CODE = (FunctionType, type, ModuleType)


class GlobalsUsed:
    """Of one function or class, as they are now."""

    def __init__(
        self, root: Fingerprint, fingerprint: Callable[[Any], Fingerprint], inherited: bool = False
    ) -> None:
        """`inherited` is for the code of an earlier call, whose result may be an object of it."""
        self.root = root
        self._inherited = inherited
        self.is_ours = str(getattr(root.root, "__module__", None)).startswith("ranktide.")
        self.changed: dict[VariablePath, Any] = {}
        self.doubtful: dict[VariablePath, Any] = {}
        self.untouched: dict[VariablePath, Any] = {}
        self.compared: list[VariablePath] = []
        """Untouched ones that are in the key, and worth a notice if a worker has another value."""
        self.additions: KeyAdditions = {}
        self.rng_use = RandomUse()
        self.rng_use.merge(root.rng_use)
        self.fingerprints = [root]
        """Also those of the changed values that `root` does not cover."""
        self._fingerprint = fingerprint
        self._unkeyed: list[tuple[Variable, Original]] = []
        self._sizes: dict[int, tuple[Any, int]] = {}
        self.reached: set[VariablePath] = set()
        for one in self.fingerprints:  # it grows as we go
            for variable in variables_reached(one):
                if variable.place not in self.reached:
                    self.reached.add(variable.place)
                    # The key of a call has the code and globals of earlier ones as they were then.
                    self._add(variable._replace(keyed=False) if inherited else variable)
        self.places = self.changed.keys() | self.doubtful.keys()
        self.matters = bool(self.places or self.compared or root.whole_modules)

    def holds(self) -> bool:
        """Whether all is as it was, provided that `root` holds or is inherited."""
        for namespace, size in self._sizes.values():
            if len(namespace) != size:
                return False
        for variable, original in self._unkeyed:
            if Original.of(variable.value()) != original:
                return False
        return len(self.fingerprints) == 1 or all(one.holds() for one in self.fingerprints[1:])

    def _add(self, variable: Variable) -> None:
        baseline, owner, name, keyed = variable
        place, value = variable.place, variable.value()
        if isinstance(owner.target, type) or (not keyed and not owner.place.steps):
            self._sizes[id(owner)] = (vars(owner.target), len(vars(owner.target)))
        if not keyed:
            self._unkeyed.append((variable, Original.of(value)))
        dotted = str(place).removeprefix(f"{place.module}.")
        in_key = not self._inherited and (place.module, dotted) in self.root.module_globals
        # Format 1 sent these to workers, and had them in its keys.
        is_setting = in_key and dotted in settings_in(baseline.source)
        original = owner.originals.get(name)
        if owner.differs(name, value):
            self.changed[place] = value
        elif original and original.identity != id(value) and not isinstance(value, ATOMS):
            self.changed[place] = value  # to an equal one, which calls must not spoil either
            return
        elif _is_doubtful(variable, value) or (is_setting and not baseline.watched):
            self.doubtful[place] = value
        else:
            self.untouched[place] = value
            if in_key and not owner.place.steps:
                self.compared.append(place)
            return
        if not is_setting:
            self._add_to_key(variable, value)

    def _add_to_key(self, variable: Variable, value: Any) -> None:
        label, digest = f"the workflow's value of {variable.place}", b""
        if not variable.keyed:
            self.fingerprints.append(own := self._fingerprint(value))
            self.additions = merge_additions(self.additions, own.additions)
            self.rng_use.merge_value(f"the global {variable.place}", own.rng_use)
            digest = own.digest
        self.additions[label] = KeyAddition(digest, alters_results=not self._inherited)


def _is_doubtful(variable: Variable, value: Any) -> bool:
    original = variable.owner.originals.get(variable.name)
    if original and original.digest is None:
        return True
    if isinstance(value, ModuleType) or _goes_by_own_name(variable.place, value):
        return False
    is_method = variable.owner.place.steps and (callable(value) or hasattr(value, "__get__"))
    top = str(variable.place.steps[0])
    if is_method or top not in variable.baseline.doubtful:
        return False
    # After `from physics import flux`, workers have the same function, whatever it reads.
    chain = variable.baseline.outline.always_imported.get(top)
    return not (chain and (source := place_of(chain)) and _goes_by_own_name(source, value))


def _goes_by_own_name(place: VariablePath, value: Any) -> bool:
    if not isinstance(value, FunctionType | type):
        return False
    return str(place) == f"{value.__module__}.{value.__qualname__}"


def pack_globals(task: str, used: Iterable[GlobalsUsed]) -> bytes:
    """Empty if workers have nothing to do."""
    changed: dict[VariablePath, Any] = {}
    doubtful: dict[VariablePath, Any] = {}
    untouched: dict[VariablePath, Any] = {}
    compared: list[VariablePath] = []
    for one in used:
        changed |= one.changed
        doubtful |= one.doubtful
        untouched |= one.untouched
        compared += one.compared
    for place, value in changed.items():
        if _goes_by_own_name(place, value):
            raise TypeError(_refusal(task, place, "its module defines it only when asked to"))
    # With `config.MODE = config.FAST`, `MODE is FAST` must hold in workers too.
    changed |= _sharing(changed, untouched | doubtful)
    doubtful |= _sharing(doubtful, untouched)
    checked = doubtful | {place: untouched[place] for place in compared}
    digests = {p: portable_digest(value) for p, value in checked.items() if p not in changed}
    if not changed and not digests:
        return b""
    certain, refusals = pack_values(task, changed)
    for refusal in refusals.values():
        raise TypeError(refusal)
    possible, refusals = pack_values(task, {p: v for p, v in doubtful.items() if p in digests})
    return pickle.dumps(Globals(certain, possible, refusals, digests, portable_digest), 5)


def _sharing(
    sent: dict[VariablePath, Any], others: dict[VariablePath, Any]
) -> dict[VariablePath, Any]:
    """The others that are one of the sent objects, or hold one as a default argument."""
    objects = {id(value) for value in sent.values() if not isinstance(value, ATOMS + _CODE)}
    return {
        place: value
        for place, value in others.items()
        if id(value) in objects
        or (place.steps[-1] == "__defaults__" and not objects.isdisjoint(map(id, value)))
    }


def pack_values(
    task: str, values: dict[VariablePath, Any]
) -> tuple[Values, dict[VariablePath, str]]:
    """Also gives an error's text for each value that had to be left out."""
    with suppress(Exception):
        return _packed(values), {}
    refusals = {}
    for place, value in values.items():
        try:
            check_size(dump_for_workers(value), "it")
        except Exception as error:
            refusals[place] = _refusal(task, place, str(error).rstrip("."))
    return _packed({p: v for p, v in values.items() if p not in refusals}), refusals


def _packed(values: dict[VariablePath, Any]) -> Values:
    data = check_size(dump_for_workers(list(values.values())), "What the workflow gave its modules")
    return Values(list(values), data, not all(map(is_constant, values.values())))


def _refusal(task: str, place: VariablePath, reason: str) -> str:
    return (
        f"The task {task} may use {place}, which the workflow has changed, and that value cannot "
        f"be sent to workers: {reason}. Leave it as its module made it, and set it inside the task."
    )
