"""Helpers that tests of every package share."""

import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BIN = Path(sys.executable).parent


def wait_until(condition, what, timeout_s=30):
    """Poll until `condition()` is truthy, and return its value."""
    deadline = time.monotonic() + timeout_s
    while True:
        asked = time.monotonic()
        if value := condition():
            return value
        assert asked < deadline, f"{what}: not within {timeout_s} s"
        # A condition that starts a program or lists processes would otherwise take a whole core.
        time.sleep(min(max(0.01, 10 * (time.monotonic() - asked)), 0.4))


def mpi_run(ranks, script, *args, timeout_s=120, env=None):
    """Run a Python script on `ranks` local MPI ranks, and return the finished process."""
    # The wheel's gforker launcher and these transports open no network port.
    return subprocess.run(
        [BIN / "mpiexec.gforker", "-n", str(ranks), sys.executable, "-m", "mpi4py", script, *args],
        env={**os.environ, "UCX_TLS": "self,sm", "OMP_NUM_THREADS": "1", **(env or {})},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout_s,
    )
