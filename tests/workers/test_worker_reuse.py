"""What one call leaves in a real worker, and what the next one meets."""

import gc
import io
import multiprocessing
import os
import signal
import sys
import time
import warnings

import pytest
from studies import mark, marks

from ranktide.orchestrator import Permanent, Run, TaskTimeout, task
from ranktide.workers import context


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with Run(tmp_path_factory.mktemp("run"), cpus=1, quiet=True) as shared:
        yield shared


def member(item, log, error):
    mark(log, item)
    if item == 20:
        sys.spoilt = True
    if hasattr(sys, "spoilt"):
        raise RuntimeError(error)


@pytest.mark.parametrize(("error", "twice"), [("broken", [21]), ("cuDNN error: internal", [])])
def test_no_call_that_was_queued_on_a_spoilt_worker_fails(run, tmp_path, error, twice):
    members = run.map(member, range(60), log=str(tmp_path / "log"), error=error)
    assert [item for item, _ in members.failures()] == [20]
    assert sorted(map(int, marks(tmp_path / "log"))) == sorted([*range(60), *twice])
    assert run.status().all_tasks.retried == 0


def test_a_trial_is_the_first_call_of_its_worker_and_permanent_errors_get_none(run, tmp_path):
    def fail(item):
        sys.calls = getattr(sys, "calls", 0) + 1
        mark(tmp_path / str(item), sys.calls)
        raise Permanent if item == 2 else ValueError

    run.submit(os.getpid).result()
    assert len(run.map(fail, range(3)).failures()) == 3
    assert [marks(tmp_path / str(item)) for item in range(3)] == [["1"], ["2", "1"], ["2"]]


@pytest.mark.slow
def test_a_member_that_waits_for_what_a_failed_one_left_is_not_charged_its_timeout(run):
    @task(timeout=0.5)
    def locking(item):
        while hasattr(sys, "locked") or item == 3:
            time.sleep(0.01)
        if item in (0, 2):
            sys.locked = True
            raise ValueError

    run.submit(os.getpid).result()
    failures = [(item, type(error)) for item, error in run.map(locking, range(5)).failures()]
    assert failures == [(0, ValueError), (2, ValueError), (3, TaskTimeout)]


@pytest.mark.slow
def test_a_map_in_which_all_fail_starts_few_workers_and_gives_each_item_its_error(run):
    def fail(item):
        raise ValueError(item, os.getpid())

    errors = [error.args for _, error in run.map(fail, range(500)).failures()]
    assert [item for item, _ in errors] == list(range(500))
    assert len({pid for _, pid in errors}) < 20


@pytest.mark.slow
def test_innocent_members_count_toward_no_limit_and_deliver_once(tmp_path):
    def write(item, out):
        out.put(x=float(item))
        if item == 4 or hasattr(sys, "spoilt"):
            sys.spoilt = True
            raise OSError

    def read(samples):
        return sorted(float(sample["x"]) for sample in samples)

    with Run(tmp_path, cpus=2, quiet=True) as run:
        with run.stream("x", max_failures=1) as stream:
            members = run.map(write, range(12), out=stream.writer)
            got = run.submit(read, stream.reader)
        assert got.result(timeout=60) == [n for n in range(12) if n != 4]
        assert [item for item, _ in members.failures()] == [4]


def wrap_stdout():
    sys.stdout = io.TextIOWrapper(sys.stdout.buffer)  # which closes the buffer as it goes


LEFTOVERS = {
    "closed streams": lambda: (sys.stdout.close(), sys.__stderr__.close()),
    "detached": lambda: sys.stdout.detach(),
    "wrapped": wrap_stdout,
    "closed descriptors": lambda: (os.close(1), os.close(2)),
    "silenced": lambda: os.dup2(os.open(os.devnull, os.O_WRONLY), 2),
    "piped": lambda: os.dup2(os.pipe()[1], 1),
    "folder": lambda: os.chdir("/"),
    "variables": lambda: (os.environ.clear(), os.environ.update(LEFT="1")),
    "handler": lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN),
    "alarm": lambda: (signal.signal(signal.SIGALRM, sys.exit), signal.alarm(100)),
    "warnings": lambda: warnings.simplefilter("error"),
    "start method": lambda: multiprocessing.set_start_method("spawn"),
    "default start method": multiprocessing.get_context,
}


def test_the_next_call_finds_the_process_as_it_was(run):
    def leave(name):
        LEFTOVERS[name]()

    def look(name):
        gc.collect()
        print("out", name)
        print("err", name, file=sys.stderr)
        handlers = [str(signal.getsignal(n)) for n in (signal.SIGCHLD, signal.SIGALRM)]
        method = multiprocessing.get_start_method(allow_none=True)
        world = dict(os.environ), os.getcwd(), handlers, signal.alarm(0), warnings.filters, method
        return str(context()._runtime.log_path()), (os.getpid(), world)

    _, before = run.submit(look, "").result()
    for name in LEFTOVERS:
        run.submit(leave, name).result()
        log, after = run.submit(look, name).result()
        assert after == before, name
        assert marks(log) == [f"out {name}", f"err {name}"]


def test_what_an_import_sets_stays(run, tmp_path):
    (tmp_path / "sets_up.py").write_text("import os\nos.environ['SET_UP'] = 'yes'\n")

    def use(_):
        sys.path.append(str(tmp_path))
        __import__("sets_up")
        return os.getpid(), os.environ.get("SET_UP")

    first, second = run.map(use, range(2))
    assert first == second and first[1] == "yes"


@pytest.mark.slow
def test_a_worker_is_replaced_after_an_error_of_mpi_or_its_end(run):
    def use_mpi(item):
        from mpi4py import MPI

        if item == 1:
            MPI.COMM_WORLD.send(0, dest=99)
        if item == 2:
            MPI.Finalize()
        return time.monotonic(), item, os.getpid(), context().attempt

    members = run.map(use_mpi, range(4))
    assert [item for item, _ in members.failures()] == [1]
    # A call that the spoilt worker held comes back late, so the items may run in another order.
    results = [*(result for _, result in members.successes()), run.submit(use_mpi, 4).result()]
    _, items, pids, attempts = zip(*sorted(results), strict=True)
    assert pids[0] not in pids[1:] and attempts == (1, 1, 1, 1)
    assert pids[items.index(2)] not in pids[items.index(2) + 1 :]
