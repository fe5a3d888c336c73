"""Runs a probe in a child, so that a hang or a crash in it is only one more finding."""

import os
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


def default_timeout_s() -> int:
    """A crowded login node is slow, and not broken."""
    load_per_core = os.getloadavg()[0] / (os.cpu_count() or 1)
    return min(max(USUAL_TIMEOUT_S, round(30 * load_per_core)), LONGEST_DEFAULT_S)


def in_child(check: Check, function: Callable[[], T], limit_s: float, remedy: str) -> T | Finding:
    """Give what `function` returns or, if it hangs, dies or raises, a failure with `remedy`.

    The caller may have no other thread.
    """
    ours, theirs = Pipe(duplex=False)
    # multiprocessing would wait at exit for a child that a dead file server holds in the kernel.
    try:
        child = os.fork()
    except OSError as error:
        advice = "But first raise the limit on processes (ulimit -u), or free some memory."
        return failed(check, f"no process could be started: {error.strerror}", f"{remedy} {advice}")
    if not child:
        try:
            os.setpgid(0, 0)
            # Such a child would also keep whoever reads our output waiting.
            for descriptor in (0, 1, 2):
                os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            try:
                theirs.send(function())
            except Exception as error:
                theirs.send(failed(check, f"{type(error).__name__}: {error}", remedy))
        finally:
            os._exit(1)
    theirs.close()
    try:
        if not ours.poll(limit_s):
            text = f"the probe gave no answer within {limit_s:g} s"
            return failed(check, text, f"{remedy} {IF_SLOW}")
        return cast("T | Finding", ours.recv())
    except EOFError:
        status, child = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), 0
        return failed(check, f"the probe {describe_exit(status)}", remedy)
    finally:
        ours.close()
        if child:
            with suppress(ProcessLookupError):  # it has not got so far as to lead a group
                os.killpg(child, signal.SIGKILL)
            os.kill(child, signal.SIGKILL)


def bounded(
    check: Check, probe: Callable[[], Iterable[Finding]], limit_s: float, remedy: str
) -> list[Finding]:
    found = in_child(check, lambda: list(probe()), limit_s, remedy)
    return [found] if isinstance(found, Finding) else found
