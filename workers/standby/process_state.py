"""What a launcher gives a process, taken from a rank's stub and given to the rank itself."""

import os
import resource
import signal
from collections.abc import Sequence
from contextlib import suppress

from msgspec import Struct

MOST_DESCRIPTORS = 250  # the kernel's limit for one message is 253
_LIMITS = sorted({getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")})


class ProcessState(Struct):
    arguments: list[bytes]
    environment: dict[bytes, bytes]
    descriptors: list[int]
    cwd: bytes
    umask: int
    cores: list[int]
    niceness: int
    limits: dict[int, tuple[int, int]]
    ignored_signals: set[int]
    blocked_signals: set[int]


def stub_marker(run_marker: str) -> str:
    """Names the socket at which stubs find their agent."""
    return f"{run_marker}-stubs"


def capture_state(arguments: Sequence[str]) -> ProcessState:
    os.umask(umask := os.umask(0))
    descriptors = []
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # the listing's own
            descriptors += [fd] if os.get_inheritable(fd) else []
    return ProcessState(
        arguments=list(map(os.fsencode, arguments)),
        environment=dict(os.environb),
        descriptors=descriptors,
        cwd=os.getcwdb(),
        umask=umask,
        cores=sorted(os.sched_getaffinity(0)),
        niceness=os.getpriority(os.PRIO_PROCESS, 0),
        limits={kind: resource.getrlimit(kind) for kind in _LIMITS},
        ignored_signals={int(n) for n in signal.valid_signals() if _is_ignored(n)},
        blocked_signals=set(map(int, signal.pthread_sigmask(signal.SIG_BLOCK, []))),
    )


def apply_state(state: ProcessState, descriptors: Sequence[int]) -> None:
    """`descriptors` must have higher numbers than any that they are to get."""
    for received, number in zip(descriptors, state.descriptors, strict=True):
        os.dup2(received, number)
        os.close(received)
    os.environb.clear()
    os.environb.update(state.environment)
    os.chdir(state.cwd)
    os.umask(state.umask)
    os.sched_setaffinity(0, state.cores)
    os.setpriority(os.PRIO_PROCESS, 0, state.niceness)
    for kind, limits in state.limits.items():
        resource.setrlimit(kind, limits)
    for number in signal.valid_signals():
        if number in state.ignored_signals:
            signal.signal(number, signal.SIG_IGN)
        elif _is_ignored(number):
            interrupts = number == signal.SIGINT
            signal.signal(number, signal.default_int_handler if interrupts else signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, state.blocked_signals)


def _is_ignored(number: int) -> bool:
    return signal.getsignal(number) == signal.SIG_IGN
