"""Interrupts a run's controller on this machine. `cancel` also runs this module on other nodes."""

import os
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path

from ..resume import lease


def interrupt_here(holder: lease.LeaseHolder) -> bool:
    """Interrupt the lease's holder. False if it is on another machine."""
    alive = holder.is_alive_here()
    if alive:
        with suppress(ProcessLookupError, FileNotFoundError):
            os.kill(holder.pid, signal.SIGTERM if _ignores_sigint(holder.pid) else signal.SIGINT)
            os.kill(holder.pid, signal.SIGCONT)  # in case of Ctrl-Z
    return alive is not None


def _ignores_sigint(pid: int) -> bool:
    """A process that a script starts with `&` ignores it."""
    mask = re.search(rb"^SigIgn:\s*(\w+)", Path(f"/proc/{pid}/status").read_bytes(), re.MULTILINE)
    return bool(mask and int(mask[1], 16) >> (signal.SIGINT - 1) & 1)


if __name__ == "__main__":
    folder = lease.newest(Path(sys.argv[1]))
    sys.exit(0 if folder and interrupt_here(lease.holder_of(folder)) else "it is not on that node")
