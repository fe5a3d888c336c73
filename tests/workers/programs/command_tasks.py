"""Tasks and checks that the tests of `execute` share, on one machine and in a job."""

import json
import os
import re
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest

from ranktide.orchestrator import command
from ranktide.workers import context

from support import ROOT, wait_until

HERE = Path(__file__).resolve().parent
LIBRARIES = {
    "mpich": Path(sys.prefix, "lib/libmpi.so.12"),
    "openmpi5": ROOT / ".venv-openmpi/lib/libmpi.so.40",
    "openmpi4": next(Path("/usr/lib").glob("*-linux-gnu/libmpi.so.40"), Path("/missing")),
}
AWKWARD = [
    ":",
    "",
    " ",
    "-n",
    "7",
    "a b",
    "$HOME",
    "`id`",
    "it's",
    '"',
    "\\",
    "*",
    "a\nb",
    "é\udcff",
]
REPORTER = """
import json, os, resource, socket, sys
print(json.dumps({
    "host": socket.gethostname(), "argv": sys.argv[1:], "cwd": os.getcwd(),
    "cores": sorted(os.sched_getaffinity(0)),
    "files": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
    "env": {k: v for k, v in os.environ.items() if k.startswith(("MY_", "OMP_", "CUDA", "RANKT"))},
}), file=open(f"{socket.gethostname()}-{os.getpid()}.json", "w"))
"""
# Each rank leaves a daemon, a child with no environment, and itself, all deaf to SIGTERM.
SPRAWL = """
trap '' TERM
(setsid sleep "$0" &)
env -i /bin/sleep "$0" &
exec sleep "$0"
"""


@command
def execute(argv, **options):
    return context().execute(argv, **options)


@command
def report(*argv, **options):
    """What each rank of a program sees."""
    done = context().execute([sys.executable, "-I", "-c", REPORTER, *argv], **options)
    return [json.loads(path.read_text()) for path in sorted(done.directory.glob("*.json"))]


def build_solver(library, folder, rpath=True):
    path = LIBRARIES[library]
    if not path.exists():
        pytest.skip(f"needs the MPI library {library}")
    flags = [] if library == "mpich" else ["-DOPEN_MPI"]
    flags += [f"-Wl,-rpath,{path.parent}"] if rpath else []
    solver = folder / f"solver-{library}"
    subprocess.run(["gcc", HERE / "solver.c", path, *flags, "-o", solver], check=True)
    return solver


def failing_early(solver, rank):
    lines = '[ "${PMI_RANK:-$PMIX_RANK}" != $1 ] && exec "$0"; echo no licence >&2; exit 3'
    return ["sh", "-c", lines, solver, rank]


def hosts_of_one_world(done):
    """Check that the solver's ranks formed one world, and give their hosts in order."""
    ranks = sorted(re.findall(r"rank (\d+) of (\d+) on (\S+)", done.stdout.read_text()))
    assert [line[:2] for line in ranks] == [(str(n), str(len(ranks))) for n in range(len(ranks))]
    return [host for *_, host in ranks]


class Sprawl:
    """A program whose processes can be found from outside, on any node of the testbed."""

    def __init__(self, seconds=None):
        self.seconds = seconds or f"300.{uuid.uuid4().int % 10**9}"
        self.argv = ["bash", "-c", SPRAWL, self.seconds]

    def count(self):
        processes = psutil.process_iter(["cmdline"])
        return sum((process.info["cmdline"] or [])[1:] == [self.seconds] for process in processes)

    def await_spread(self, ranks):
        wait_until(lambda: self.count() == 3 * ranks, "three processes for each rank")

    def await_end(self):
        wait_until(lambda: not self.count(), "the end of every process")


def files_of_tasks(run):
    return [os.path.relpath(path, run.directory) for path in run.directory.glob("tasks/*/**/*")]
