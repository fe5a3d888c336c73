"""Finding out which libraries, and which MPI, a program uses: from its files or its processes."""

import dataclasses
import functools
import mmap
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from .library import MpiLibrary
from .mpiexec import run_query

_LIBRARY_PATH = re.compile(r"/[^\n]*/libmpi[\w-]*\.so[.\d]*")
# Text from each library's MPI_Get_library_version. The derivatives of MPICH come before it.
_SIGNATURES = {
    b"Open MPI v%d": "Open MPI",
    b"Intel(R) MPI Library": "Intel MPI",
    b"CRAY MPICH": "MPICH",
    b"MVAPICH": "MVAPICH",
    b"MPICH Version:": "MPICH",
}
_LDD_LINE = re.compile(r"^\s*(?:(\S+) => )?(/.*) \(0x", re.MULTILINE)
LOADER_VARIABLES = ("LD_LIBRARY_PATH", "LD_PRELOAD")
_Loader = tuple[tuple[str, str], ...]


def linked_library(program: str, env: Mapping[str, str]) -> MpiLibrary | None:
    """The MPI that an executable would load in `env`, or has built in. None for a script."""
    return _within(env, _linked(*_as_loaded(program, env)))


def shared_libraries(program: str, env: Mapping[str, str]) -> dict[str, str]:
    """The paths of all that an executable would load in `env`, by the names that it asks for."""
    return _shared(*_as_loaded(program, env))


def loaded_libraries(pid: int, env: Mapping[str, str]) -> list[MpiLibrary]:
    """The MPIs that a process and its descendants have loaded at this moment."""
    paths: list[str] = []
    for process in _with_descendants(pid):
        with suppress(OSError):  # it has ended
            paths += _LIBRARY_PATH.findall(os.fsdecode(Path(f"/proc/{process}/maps").read_bytes()))
    return [found for path in dict.fromkeys(paths) if (found := _within(env, _recognise(path)))]


def _within(env: Mapping[str, str], library: MpiLibrary | None) -> MpiLibrary | None:
    return library and dataclasses.replace(library, env=env)


def _as_loaded(program: str, env: Mapping[str, str]) -> tuple[str, int, _Loader]:
    loader = tuple((name, env[name]) for name in LOADER_VARIABLES if name in env)
    return os.path.realpath(program), os.stat(program).st_mtime_ns, loader


@functools.lru_cache(maxsize=1024)
def _shared(program: str, _mtime: int, loader: _Loader) -> dict[str, str]:
    ldd = shutil.which("ldd")
    listing = run_query([ldd, program], dict(loader)).stdout if ldd else ""
    return {name or path: path for name, path in _LDD_LINE.findall(listing)}


@functools.lru_cache(maxsize=1024)
def _linked(program: str, mtime: int, loader: _Loader) -> MpiLibrary | None:
    if not os.access(program, os.R_OK):
        return None
    with open(program, "rb") as file:
        if file.read(4) != b"\x7fELF":
            return None
    listing = "\n".join(_shared(program, mtime, loader).values())
    shared = (_recognise(path) for path in _LIBRARY_PATH.findall(listing))
    return next(filter(None, shared), None) or _recognise.__wrapped__(program)


@functools.cache
def _recognise(path: str) -> MpiLibrary | None:
    """The file is read and not loaded, since it may need another C++ runtime than Python's."""
    with (
        suppress(OSError),
        open(path, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        for signature, name in _SIGNATURES.items():
            if data.find(signature) < 0:
                continue
            version = None
            if name == "Open MPI":
                version = re.search(rb"\0v(\d\.\d+\.\d+)\w*\0", data)
                version = version or re.search(rb"\0(\d\.\d+\.\d+)\w*\0", data)
                if version is None:
                    return None
            build = b" ".join([signature, *re.findall(rb"--with-pmi[\w=/.-]*", data)])
            return MpiLibrary(name, version[1].decode() if version else "", path, build.decode())
    return None


def _with_descendants(pid: int) -> Iterator[int]:
    yield pid
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            for child in Path(f"/proc/{pid}/task/{thread}/children").read_text().split():
                yield from _with_descendants(int(child))
