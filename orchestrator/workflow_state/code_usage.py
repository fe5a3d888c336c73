"""What a task does with modules and libraries, as far as its code shows."""

import sys
from collections.abc import Iterable, Iterator

from ..keys.bytecode import nested
from ..keys.fingerprint import Fingerprint
from ..keys.user_modules import is_users
from .modules.baselines import baseline_of
from .script import compiled, script, setting_words


def own_modules(fingerprints: Iterable[Fingerprint], named: Iterable[str]) -> frozenset[str]:
    """The user's modules that the code reaches, without the script."""
    names = set(filter(is_users, named))
    for one in fingerprints:
        names.update(one.whole_modules, (module for module, _ in one.module_globals))
        homes = {function.__globals__.get("__name__") for function in one.functions}
        names.update(sys.modules.keys() & homes)
    return frozenset(names - {"__main__"})


def settings_made(fingerprints: Iterable[Fingerprint], modules: Iterable[str]) -> set[str]:
    """Words for what a task sets without the workflow's help: in its code, or by its imports."""
    codes = (code for one in fingerprints for f in one.functions for code in nested(f.__code__))
    by_imports = {word for word in _set_by_imports(modules) if word not in script().words}
    return by_imports.union(*map(setting_words, codes))


def _set_by_imports(modules: Iterable[str]) -> Iterator[str]:
    names = list(modules)
    for name in names:  # it grows as we go
        if baseline := baseline_of(name):
            yield from setting_words(compiled(baseline.tree))
            names += filter(is_users, baseline.imports.difference(names))
