"""Runs a probe in a child, so that a hang or a crash in it is only one more finding."""

import os
import pickle
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import Pipe
from typing import TypeVar, cast

from ranktide.workers.system.processes import describe_exit

from .findings import IF_SLOW, Check, Finding, failed

T = TypeVar("T")
USUAL_TIMEOUT_S = 60
LONGEST_DEFAULT_S = 600


class NoAnswer(Exception):
    def __init__(self, text: str, advice: str = "") -> None:
        super().__init__(text)
        self._advice = advice

    def finding(self, check: Check, remedy: str) -> Finding:
        return failed(check, str(self), f"{remedy} {self._advice}".strip())


def default_timeout_s() -> int:
    """A crowded login node is slow, and not broken."""
    load_per_core = os.getloadavg()[0] / (os.cpu_count() or 1)
    return min(max(USUAL_TIMEOUT_S, round(30 * load_per_core)), LONGEST_DEFAULT_S)


def in_child(function: Callable[[], T], limit_s: float) -> T:
    """Raise NoAnswer if `function` hangs, dies or raises. The caller may have no other thread."""
    ours, theirs = Pipe(duplex=False)
    # multiprocessing would wait at exit for a child that a dead file server holds in the kernel.
    try:
        child = os.fork()
    except OSError as error:
        advice = "But first raise the limit on processes (ulimit -u), or free some memory."
        raise NoAnswer(f"no process could be started: {error.strerror}", advice) from None
    if not child:
        try:
            os.setpgid(0, 0)
            # Such a child would also keep whoever reads our output waiting.
            for descriptor in (0, 1, 2):
                os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            try:
                theirs.send_bytes(pickle.dumps((True, function())))
            except Exception as error:
                theirs.send_bytes(pickle.dumps((False, f"{type(error).__name__}: {error}")))
        finally:
            os._exit(1)
    theirs.close()
    try:
        if not ours.poll(limit_s):
            raise NoAnswer(f"the probe gave no answer within {limit_s:g} s", IF_SLOW)
        succeeded, answer = pickle.loads(ours.recv_bytes())
    except EOFError:
        status, child = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), 0
        raise NoAnswer(f"the probe {describe_exit(status)}") from None
    finally:
        ours.close()
        if child:
            with suppress(ProcessLookupError):  # it has not got so far as to lead a group
                os.killpg(child, signal.SIGKILL)
            os.kill(child, signal.SIGKILL)
    if not succeeded:
        raise NoAnswer(answer)
    return cast(T, answer)


def bounded(
    check: Check, probe: Callable[[], Iterable[Finding]], limit_s: float, remedy: str
) -> list[Finding]:
    """`remedy` is for a probe that hangs, dies or raises."""
    try:
        return in_child(lambda: list(probe()), limit_s)
    except NoAnswer as silence:
        return [silence.finding(check, remedy)]
