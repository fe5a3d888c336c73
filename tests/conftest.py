"""The tiers and order of the tests, and fixtures that give them real Slurm clusters."""

import compileall
import gc
import os
import signal
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from slurm_testbed import Cluster
from support import ROOT

USUAL_SECONDS = {"slow": 5, "testbed": 12}
# Several tests share the cores, so a library that spins while it waits holds up the others.
NO_SPINNING = {
    "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
    "OMP_WAIT_POLICY": "passive",
    "OPENBLAS_THREAD_TIMEOUT": "4",
}


def pytest_configure():
    # The suite may itself run in a job at a real site, which no test should see or reach.
    for name in list(os.environ):
        if name.startswith(("SLURM_", "SBATCH_", "SALLOC_", "SRUN_", "SQUEUE_", "SCANCEL_")):
            del os.environ[name]
    os.environ["SLURM_CONF"] = os.devnull
    os.environ.update(NO_SPINNING)
    # A shell starts background jobs with SIGINT ignored, which the tests' children would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)  # before xdist starts its workers
def pytest_sessionstart(session):
    """Under PYTHONDONTWRITEBYTECODE, each of thousands of processes would compile Ranktide anew."""
    if not hasattr(session.config, "workerinput"):
        for folder in (ROOT / "tests", *(typed.parent for typed in ROOT.glob("*/py.typed"))):
            compileall.compile_dir(folder, quiet=2)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Likewise, each worker of each pass would rewrite the assertions of every test."""
    gc.disable()  # it would walk through torch's modules again and again
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "dont_write_bytecode", False)
            return (yield)
    finally:
        gc.freeze()
        gc.enable()


def expected_seconds(item):
    marks = [mark for mark in item.iter_markers() if mark.name in USUAL_SECONDS]
    return max((m.kwargs.get("seconds", USUAL_SECONDS[m.name]) for m in marks), default=0.2)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    skip = pytest.mark.skip(
        reason="needs the Slurm testbed: set RANKTIDE_TESTBED=1 (see tests/testbed/README.md)"
    )
    for item in items:
        if {"testbed", "new_testbed", "shared_cluster"}.intersection(item.fixturenames):
            item.add_marker(pytest.mark.testbed)
        if "gpu" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("testbed"):
            item.add_marker(pytest.mark.slow)
            if os.environ.get("RANKTIDE_TESTBED") != "1":
                item.add_marker(skip)
    yield  # -m selects by marker
    # Long files go first, so that no worker is left alone with one at the end.
    lengths = Counter()
    for item in items:
        lengths[item.path] += expected_seconds(item)
    items.sort(key=lambda item: -lengths[item.path])


@pytest.fixture(scope="session")
def earlier_mpich_memory():
    return set(Path("/dev/shm").glob("mpich_shm_*"))


@pytest.fixture(autouse=True)
def no_leaked_mpich_memory(earlier_mpich_memory):
    """Killed MPICH jobs leave these, and a later launcher with the same process id then hangs."""
    yield
    for path in set(Path("/dev/shm").glob("mpich_shm_*")) - earlier_mpich_memory:
        with suppress(OSError):
            if time.time() - path.stat().st_ctime > 30:  # or its ranks may still be starting
                path.unlink()


@pytest.fixture(scope="session")
def shared_cluster():
    cluster = Cluster(nodes=3, cpus=4, gpus=2, settings={"SlurmdTimeout": 300})
    yield cluster
    cluster.down()


@pytest.fixture
def testbed(shared_cluster):
    """The shared cluster: 3 nodes of 4 CPUs, 2 GPUs and 4096 MB. Leave its nodes alive."""
    yield shared_cluster
    shared_cluster.cancel_all_jobs()


@pytest.fixture
def new_testbed():
    """Makes clusters for this test alone: `new_testbed(nodes=3, cpus=4, gpus=0, settings={})`.

    Slurm marks their dead nodes down in about 18 s, unless `settings` raises SlurmdTimeout.
    """
    with ExitStack() as clusters:

        def start(**shape):
            cluster = Cluster(**shape)
            clusters.callback(cluster.down)
            return cluster

        yield start
