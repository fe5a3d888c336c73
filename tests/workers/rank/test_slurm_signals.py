import subprocess
import sys

import pytest

RANK = """
import signal, subprocess, sys
from ranktide.workers.rank.slurm_signals import SlurmSignals

signals = SlurmSignals()
signal.signal(signal.SIGTERM, signals.note)
signals.begin_call()
if sys.argv[1] == "child":
    subprocess.run("true")
print("ready", flush=True)
input()
print(signals.reached_children(), flush=True)
input()
"""
DAEMON = """
import subprocess, sys, time
from pathlib import Path

Path("/proc/self/comm").write_text("slurmstepd")
pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
with subprocess.Popen([sys.executable, "-c", *sys.argv[1:3]], **pipes) as rank:
    rank.stdout.readline()
    rank.stdin.write(b"the child has been signalled, and has ended\\n")
    held_up_until = time.monotonic() + 0.3
    while time.monotonic() < held_up_until:
        pass
    if sys.argv[3] == "signal":
        rank.terminate()
    print(rank.stdout.readline().decode(), end="")
    rank.stdin.write(b"\\n")
"""


@pytest.mark.parametrize(
    ("had", "gets", "cut_short"),
    [("child", "signal", True), ("child", "nothing", False), ("none", "signal", False)],
)
def test_a_rank_awaits_the_signal_that_reached_its_child_first(had, gets, cut_short):
    argv = [sys.executable, "-c", DAEMON, RANK, had, gets]
    assert subprocess.check_output(argv, text=True, timeout=120) == f"{cut_short}\n"
