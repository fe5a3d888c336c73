"""A process that makes a task's heavy imports in advance, and forks ranks that have them.

Its agent sends it descriptors on its standard input: a list of imports, or a stub's socket.
"""

import ctypes
import gc
import importlib
import os
import random
import signal
import socket
import sys
import threading
from contextlib import suppress
from typing import NoReturn

import msgspec

from ..ipc.memfd import renumber
from ..protocol.watchdog_messages import Imports
from ..rank import main as rank
from ..rank.agent_link import die_with
from ..system.processes import MARKER_VARIABLE
from .import_log import Changes, changes, package_files, read_at_start
from .pool import IMPORTS
from .process_state import MOST_DESCRIPTORS, ProcessState, apply_state

_PR_SET_PDEATHSIG = 1
_GPU_CONTEXTS = ("/dev/nvidia-uvm", "/dev/kfd")
_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"  # or torch starts CUDA to see whether there is any


class ForkServer:
    def __init__(self) -> None:
        self.made: list[tuple[str, Changes]] = []
        self._control = socket.socket(fileno=0)
        os.environ[_ASK_NVML] = "1"
        self._environment = dict(os.environb)
        self._generators: list[random.Random] = []
        self._open_files: dict[int, str] = {}

    def serve(self) -> None:
        """Import and fork as the agent asks. This returns only in a newly forked rank."""
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while True:
            kind, fds, *_ = socket.recv_fds(self._control, 1, 1)
            if not fds:
                os._exit(0)
            if kind == IMPORTS:
                self._import(msgspec.msgpack.decode(_read_and_close(fds[0]), type=Imports))
            elif os.fork():
                os.close(fds[0])
            else:
                return self._fork_rank(socket.socket(fileno=fds[0]))

    def _import(self, imports: Imports) -> None:
        self.made = []
        expected: Changes = {}
        for name, changed in imports.steps:
            expected |= changed
            if name not in sys.modules:
                # A variable that the imports so far did not set is the task's, and may affect
                # this module.
                if any(os.environb.get(key) != text for key, text in expected.items()):
                    break
                importlib.import_module(name)
            self.made.append((name, changed))
        self._open_files = _open_files()
        if obstacle := self._obstacle(imports):
            sys.exit(f"Ranks will start without a standby process: {obstacle}.")
        gc.unfreeze()
        self._generators = [one for one in gc.get_objects() if type(one) is random.Random]
        gc.freeze()  # a collection in a rank would copy every page

    def _obstacle(self, imports: Imports) -> str | None:
        """Why ranks cannot be forked from this process, if they cannot."""
        files = package_files(name for name, _ in self.made)
        if "torch" not in sys.modules:
            return "the task sets environment variables before it imports torch"
        if any(imports.files.get(name) != path for name, path in files.items()):
            return "the task finds its libraries in another place"
        if "mpi4py.MPI" in sys.modules or threading.active_count() > 1:
            return "an import started MPI or a thread, which a fork would break"
        if any(path.startswith(_GPU_CONTEXTS) for path in self._open_files.values()):
            return "an import opened a GPU, which a fork would break"
        return None

    def _fork_rank(self, stub: socket.socket) -> None:
        """Fork a rank for the stub. If anything fails, the stub sees an EOF, and starts cold."""
        self._control.detach()
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        stub.setblocking(True)
        stub.sendall(b"!")
        state_file, *fds = socket.recv_fds(stub, 1, MOST_DESCRIPTORS + 2)[1]
        state = msgspec.msgpack.decode(_read_and_close(state_file), type=ProcessState)
        if read_at_start(state.environment) != read_at_start(self._environment):
            os._exit(0)
        if any(fd > 2 and fd in self._open_files for fd in state.descriptors):
            os._exit(0)
        least_free = max(state.descriptors) + 1
        lifeline, *descriptors = (renumber(fd, least_free) for fd in fds)
        stub = socket.socket(fileno=renumber(stub.detach(), least_free))
        _overwrite_marker(state.environment[MARKER_VARIABLE.encode()])
        if pid := os.fork():
            os.closerange(0, 3)
            for fd in (lifeline, *descriptors):
                os.close(fd)
            _report_exit(pid, stub)
        die_with(lifeline)
        for name, text in changes(self._environment, os.environb).items():
            if text is not None:
                state.environment[name] = text
        apply_state(state, descriptors)
        self._reseed()
        sys.argv[1:] = map(os.fsdecode, state.arguments)
        with stub:
            stub.sendall(str(os.getpid()).encode())
            if not stub.recv(1):
                os._exit(0)

    def _reseed(self) -> None:
        """Give this rank seeds of its own, as a cold rank gets when it imports."""
        for generator in self._generators:
            generator.seed()
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed()
        sys.modules["torch"].default_generator.seed()


def _report_exit(pid: int, stub: socket.socket) -> NoReturn:
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with suppress(OSError):
        stub.sendall(f"ended {code}".encode())
    os._exit(0)


def _overwrite_marker(marker: bytes) -> None:
    """Agents read the marker in /proc, which shows the first environment's memory. Write there."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    room = len(os.environ[MARKER_VARIABLE])
    ctypes.memmove(getenv(MARKER_VARIABLE.encode()), marker.ljust(room, b"\0"), room)


def _open_files() -> dict[int, str]:
    files = {}
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):  # the listing's own
            files[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return files


def _read_and_close(fd: int) -> bytes:
    with open(fd, "rb") as file:
        file.seek(0)
        return file.read()


def main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # Slurm warns every process of a job.
    for number in {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, int(sys.argv[1])}:
        signal.signal(number, signal.SIG_IGN)
    standby = ForkServer()
    standby.serve()
    rank.main(standby.made)


if __name__ == "__main__":
    main()
