"""Computes the digest that a recorded use would have now."""

import importlib.metadata
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from xxhash import xxh3_128_digest

from ranktide.common.launch.errors import PlatformError
from ranktide.common.launch.linkage import shared_libraries
from ranktide.workers.protocol.use_messages import ABSENT, OF_THE_SYSTEM
from ranktide.workers.uses.exclusions import is_system
from ranktide.workers.uses.files import Stamp, quick_digest, stamp_of

from ..records import UseRecord
from .large_files import LargeFiles

Environment = Mapping[str, str]


def variable_digest(name: bytes, environment: Environment) -> bytes:
    value = environment.get(os.fsdecode(name))
    return ABSENT if value is None else xxh3_128_digest(os.fsencode(value))


@cache
def library_version(name: str) -> bytes:
    """The installed version of the library that is imported as `name`, without importing it."""
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(name).encode()
    names = sorted(set(_distributions().get(name, ())))
    return ", ".join(map(importlib.metadata.version, names)).encode() or b"unknown"


_distributions = cache(importlib.metadata.packages_distributions)  # it reads every one's files


class CurrentDigests:
    def __init__(self, cwd: Path, run_folder: Path, large_files: LargeFiles) -> None:
        self._cwd, self._run_folder = str(cwd), str(run_folder)
        self._large_files = large_files

    def digest(self, use: UseRecord, environment: Environment) -> bytes:
        """The use's digest now. It equals the recorded one if nothing has changed."""
        if use.kind == "variable":
            return variable_digest(use.name, environment)
        if use.kind == "library":
            return library_version(use.name.decode())
        paths = [os.path.join(self._cwd, os.fsdecode(use.name))]
        if found := _search(use.found_as, environment):
            paths = [found]
        elif use.from_run_folder:
            # If the project has moved, nothing tells whether the call would follow it.
            moved = os.path.join(self._run_folder, os.fsdecode(use.from_run_folder))
            paths = list(dict.fromkeys([*paths, os.path.normpath(moved)]))
        if use.found_as and is_system(os.path.normpath(paths[0])):
            return OF_THE_SYSTEM
        digests = [self._of_file(use, path, stamp) for path in paths if (stamp := stamp_of(path))]
        if not digests and not use.staged:
            return ABSENT
        return next((digest for digest in digests if digest != use.digest), use.digest)

    def modified_ns(self, use: UseRecord) -> int | None:
        stamp = stamp_of(os.path.join(self._cwd, os.fsdecode(use.name)))
        return stamp.modified_ns if stamp else None

    def _of_file(self, use: UseRecord, path: str, stamp: Stamp) -> bytes:
        if stamp == use.stamp:
            return use.digest
        try:
            large = self._large_files
            then = use.stamp and use.stamp.size == stamp.size and large.digests.get(use.stamp)
            if not then:
                return quick_digest(path, stamp)
            now = large.digest(path)
            return use.digest if now == then else now
        except OSError:
            return ABSENT


def _search(found_as: tuple[bytes, ...], environment: Environment) -> str | None:
    """Find a program or library again, since another PATH or LD_LIBRARY_PATH may lead elsewhere."""
    match list(map(os.fsdecode, found_as)):
        case [program]:
            return shutil.which(program, path=environment.get("PATH", os.defpath))
        case [program, library]:
            with suppress(OSError, PlatformError):
                return shared_libraries(program, environment).get(library)
    return None
