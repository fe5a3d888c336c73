"""Copies of the user's modules, so that workers run the code that the keys describe."""

import os
import pickle
import sys
from functools import lru_cache
from pathlib import Path
from typing import Any

import psutil

from ranktide.common.introspection import nested

from ..keys.bytecode import analyse
from ..keys.fingerprint import Fingerprint
from ..keys.user_modules import is_users, module_file


class Sources:
    def __init__(self) -> None:
        self.generation = 0
        """Rises when a copy is replaced. Workers that imported the old one must not be reused."""
        self._copies: dict[str, tuple[str, bytes]] = {}
        self._specs: dict[str, Any] = {}
        self._modules_seen = 0
        self._pickled: bytes | None = None
        self._process_start = psutil.Process().create_time()

    def pickled(self) -> bytes:
        """The pickled copies. They are the same object for as long as nothing changes."""
        if self._pickled is None:
            self._pickled = pickle.dumps(self._copies)
        return self._pickled

    def cover(self, fingerprint: Fingerprint) -> None:
        names = list(self._copies)
        if len(sys.modules) != self._modules_seen:
            self._modules_seen = len(sys.modules)
            names = [name for name in list(sys.modules) if is_users(name)]
        for name in names:
            spec = getattr(sys.modules.get(name), "__spec__", None)
            if name not in self._copies or spec is not self._specs[name]:
                self._copy(name)
        for name in fingerprint.whole_modules:
            self._copy(name)
        for function in fingerprint.functions:
            self._check_unedited(function)

    def _copy(self, name: str) -> None:
        path = module_file(name)
        if name in ("__main__", "__mp_main__") or not path or not path.endswith(".py"):
            return
        copy = (os.path.abspath(path), Path(path).read_bytes())
        self._specs[name] = getattr(sys.modules.get(name), "__spec__", None)
        if self._copies.get(name) != copy:
            self.generation += name in self._copies
            self._copies[name] = copy
            self._pickled = None

    def _check_unedited(self, function: Any) -> None:
        module = function.__globals__.get("__name__")
        path, source = self._copies.get(module, ("", b""))
        if os.path.abspath(function.__code__.co_filename) != path:
            return
        # Import hooks rewrite code, so a difference means an edit only if the file is that new.
        edited = os.path.exists(path) and os.path.getmtime(path) > self._process_start
        if edited and analyse(function.__code__).digest not in _code_digests(source):
            if "@pytest_ar" not in function.__globals__:
                raise RuntimeError(
                    f"{path} has been edited since {function.__qualname__} was imported from it, "
                    f"so workers would run other code. Reload {module}, or start again."
                )


@lru_cache(maxsize=256)
def _code_digests(source: bytes) -> frozenset[bytes]:
    try:
        module = compile(source, "", "exec", dont_inherit=True)
    except SyntaxError:
        return frozenset()
    return frozenset(analyse(code).digest for code in nested(module))
