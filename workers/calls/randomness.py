"""The global generators of `random`, numpy and torch: seeded for each call, and never copied."""

import pkgutil
import sys
import threading
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

from xxhash import xxh3_64_intdigest

from ..workflow_state.import_hook import ImportHook

_GLOBALS = {"random": "_inst", "numpy.random": "mtrand._rand", "torch": "default_generator"}
_CLASS_NAMES = frozenset({"Random", "RandomState", "Generator"})
_WORD = 2**32
_RANK_STRIDE = 0x9E3779B9  # odd, so that no two ranks meet


def global_generator(library: str) -> Any:
    """None until the library has been imported."""
    try:
        return attrgetter(_GLOBALS[library])(sys.modules.get(library))
    except AttributeError:
        return None


def library_of_global(value: Any) -> str | None:
    """The library whose global generator this is, or is a copy of, if any."""
    if type(value).__name__ not in _CLASS_NAMES:
        return None
    numpys = global_generator("numpy.random")
    if type(value) is type(numpys) and _entropy(value) == _entropy(numpys) is not None:
        return "numpy.random"  # as `copy.deepcopy` leaves in a scipy distribution
    return next((name for name in _GLOBALS if global_generator(name) is value), None)


def _entropy(random_state: Any) -> int | None:
    """The entropy of an unseeded generator, which only its copies share."""
    entropy = getattr(random_state._bit_generator.seed_seq, "entropy", None)
    return entropy if isinstance(entropy, int) and entropy >= _WORD**2 else None


def reduce_global(value: Any) -> tuple[Any, ...] | None:
    """Pickles a global generator as that of the process which loads it."""
    if library := library_of_global(value):
        return pkgutil.resolve_name, (f"{library}:{_GLOBALS[library]}",)
    return None


class Seeder:
    """Seeds the libraries that are loaded when a call begins, and others as it imports them.

    Only a worker's first call runs a module's top level. So whatever that draws or seeds is kept
    from the call's own draws, which would otherwise depend on the worker.
    """

    def __init__(self, rank: int, device: str) -> None:
        self._rank = rank
        self._has_gpu = device != "cpu"
        self._seed, self._workflow_seed = 0, b""
        self._importing = ""  # the outermost module whose import is under way
        self._restorers: dict[str, Callable[[], object] | None] = {}
        self._hook = ImportHook(self._watches, self._after_import, self._before_import)

    def seed(self, seed: int, workflow_seed: bytes) -> None:
        self._seed, self._workflow_seed = seed, workflow_seed
        for library in _GLOBALS:
            self._seed_library(library)
        if self._hook not in sys.meta_path:
            self._hook.install()

    def _watches(self, module: str) -> bool:
        return module in _GLOBALS or self._can_set_aside()

    def _can_set_aside(self) -> bool:
        """Only in the main thread: another's import would reseed during the task's own draws."""
        return not self._importing and threading.current_thread() is threading.main_thread()

    def _before_import(self, module: str) -> None:
        if self._can_set_aside():
            self._restorers = {library: _restorer(library) for library in _GLOBALS}
            self._importing = module  # which gives it draws of its own
            for library in _GLOBALS:
                self._seed_library(library)

    def _after_import(self, module: str) -> None:
        if module == self._importing:
            self._importing = ""
            for library, restore in self._restorers.items():
                if restore:
                    restore()
                else:
                    self._seed_library(library)
        elif module in _GLOBALS:
            self._seed_library(module)

    def _seed_library(self, library: str) -> None:
        if (generator := global_generator(library)) is None:
            return
        # All three are Mersenne Twisters, and would give the same bits for the same seed.
        name = f"{library} {self._importing}".encode(errors="surrogatepass") + self._workflow_seed
        # torch uses only the low word. A sum keeps members apart there, and a hash would not.
        low = (xxh3_64_intdigest(name) + self._seed + self._rank * _RANK_STRIDE) % _WORD
        high = xxh3_64_intdigest(name, self._rank) % _WORD
        if library == "random":
            generator.seed(high * _WORD + low)
        elif library == "numpy.random":
            sys.modules[library].seed([low, high])
        else:
            generator.manual_seed(high * _WORD + low)  # torch.manual_seed is 100 times slower
            if self._has_gpu and not self._importing:
                # It waits for CUDA to start, and does not start it.
                sys.modules[library].cuda.manual_seed_all(high * _WORD + low)


def _restorer(library: str) -> Callable[[], object] | None:
    if (generator := global_generator(library)) is None:
        return None
    if library == "random":
        return partial(generator.setstate, generator.getstate())
    state = generator.get_state() if library == "torch" else generator.get_state(legacy=False)
    return partial(generator.set_state, state)
