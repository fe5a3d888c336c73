"""The verdicts on failures in a row, with one simulated worker."""

import heapq
import random
import sys
from collections import Counter
from types import SimpleNamespace

import pytest

from ranktide.orchestrator.control.calls.call import Stage
from ranktide.orchestrator.control.gangs.spoilt_workers import STRICT_TRIALS, SpoiltWorkers, Suspect
from ranktide.workers.errors import CommandFailed
from ranktide.workers.pickling.results import describe_failure
from ranktide.workers.protocol import messages as p
from ranktide.workers.reuse.health import WorkerHealth, is_device_error


class Thing(SimpleNamespace):
    __hash__ = object.__hash__
    __eq__ = object.__eq__


class Simulation:
    """`function(item, state)` may keep things in the state of its worker."""

    def __init__(self, function, count, retries=0):
        plan = Thing(name="task", retries=retries, internal=False)
        self.calls = [Thing(number=n + 1, plan=plan, stopping=False) for n in range(count)]
        self.queue, self.done, self.launches = list(range(count)), set(), 0
        self.charges, self.runs = Counter(), Counter()
        self.spoilt_workers = SpoiltWorkers({}, self.charge, self.excuse, lambda _: len(self.done))
        self.gang = None
        while self.queue:
            self.attempt(function, heapq.heappop(self.queue))
            if self.health.retiring or not self.queue:
                self.replace()
        self.failed = {item for item, times in self.charges.items() if times > retries}
        assert sorted([*self.done, *self.failed]) == list(range(count))

    def attempt(self, function, item):
        call, spoilt_workers = self.calls[item], self.spoilt_workers
        if call in spoilt_workers.trials:
            self.replace()
        if self.gang is None:
            self.gang, self.health = Thing(ending=False, state={}, tickets=0), WorkerHealth("cpu")
            self.launches += 1
        self.gang.tickets += 1
        self.runs[item] += 1
        request = Thing(number=call.number, tolerance=None)
        spoilt_workers.grant_tolerance([call], [request])
        try:
            function(item, self.gang.state)
        except Exception as error:
            report = p.Failed(self.gang.tickets, describe_failure(error, 0), 0.001)
            self.health.note_failure(request, error, report)
            if not spoilt_workers.withholds(self.gang, call, report):
                self.charge(Suspect(call, self.gang, report))
            return
        self.health.note_success()
        if self.health.damaged:
            return heapq.heappush(self.queue, item)
        self.done.add(item)
        spoilt_workers.note_success(self.gang, call)

    def replace(self):
        if gang := self.gang:
            gang.ending, self.gang = True, None
            self.spoilt_workers.begin_trials(gang)

    def charge(self, suspect):
        self.charges[item := suspect.call.number - 1] += 1
        if self.charges[item] <= suspect.call.plan.retries:
            self.excuse(suspect)

    def excuse(self, suspect):
        heapq.heappush(self.queue, suspect.call.number - 1)


def solver(failing=(), spoiling=(), text="broken"):
    def solve(item, state):
        if item in spoiling:
            state["spoilt"] = True
        if item in failing or state:  # one line, so that nothing tells the two apart
            raise RuntimeError(text)

    return solve


def tenth(seed, count=1000):
    return set(random.Random(seed).sample(range(count), count // 10))


@pytest.mark.parametrize(
    "spoiling",
    [{3}, {3, 4}, {*range(12)}, {*range(40), 299}, {*range(0, 300, 2)}, tenth(1, 300)],
    ids=["one", "two", "the first", "the first and the last", "every other", "a tenth"],
)
@pytest.mark.parametrize("text", ["broken", "CUDA error: an illegal memory access"])
def test_only_the_calls_that_spoil_a_worker_fail(spoiling, text):
    assert Simulation(solver(spoiling=spoiling, text=text), 300).failed == spoiling


@pytest.mark.parametrize("seed", range(3))
def test_a_task_whose_failures_have_been_its_own_can_still_spoil_a_worker(seed):
    failing = tenth(seed)
    assert Simulation(solver(failing, {700}), 1000).failed == failing | {700}


@pytest.mark.parametrize(
    ("failing", "text", "most_launches"),
    [
        (tenth(0, 3000), "diverged", 1 + STRICT_TRIALS),
        (range(1000, 1300), "diverged", 15),
        (range(3000), "diverged", 9),
        (range(3000), "CUDA out of memory", 12),
    ],
    ids=["a tenth", "a stretch", "all", "all on the device"],
)
def test_a_map_that_really_fails_starts_few_workers(failing, text, most_launches):
    simulation = Simulation(solver(failing, text=text), 3000)
    assert simulation.failed == set(failing)
    assert simulation.launches <= most_launches and simulation.runs.total() < 3020


def test_calls_that_fail_only_at_first_start_few_workers():
    seen = set()

    def flaky(item, _):
        if item not in seen:
            seen.add(item)
            raise TimeoutError

    simulation = Simulation(flaky, 1000, retries=1)
    assert not simulation.failed and simulation.launches < 30


def test_a_calls_own_retries_are_no_second_call():
    simulation = Simulation(solver({0}), 2, retries=2)
    assert (simulation.runs[0], simulation.launches) == (3, 1)


def test_failures_that_await_a_cancelled_trial_run_again():
    charged, excused = [], []
    spoilt_workers, gang = (
        SpoiltWorkers({}, charged.append, excused.append, lambda _: 0),
        Thing(ending=True),
    )
    plan, report = (
        Thing(name="task", internal=False),
        p.Failed(2, describe_failure(OSError(), 0), 0),
    )
    calls = [Thing(plan=plan, stopping=False, stage=Stage.IDLE) for _ in range(4)]
    assert [spoilt_workers.withholds(gang, call, report) for call in calls] == [
        False,
        True,
        True,
        True,
    ]
    spoilt_workers.begin_trials(gang)
    assert len(excused) == 1
    spoilt_workers.abandon_unwanted()
    assert {suspect.call for suspect in excused} == {*calls[1:]}
    assert not (charged or spoilt_workers.trials or spoilt_workers.streaks)


def test_a_long_failure_is_a_workers_last():
    report = p.Failed(1, describe_failure(OSError(), 0), seconds=3600)
    WorkerHealth("cpu").note_failure(Thing(number=1, tolerance=None), OSError(), report)
    assert report.last


def test_a_device_error_that_a_call_caught_or_never_saw_is_its_workers_last(monkeypatch):
    def synchronize(device):
        raise RuntimeError(f"CUDA error on {device}")

    cuda = Thing(is_initialized=lambda: True, synchronize=synchronize)
    health = WorkerHealth("cuda:1")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", Thing(cuda=cuda))
        health.note_success()
    assert health.retiring and not health.damaged


def test_errors_of_devices_and_mpi_are_told_from_others():
    wrapped = ValueError("member 3 failed")
    wrapped.__context__ = RuntimeError("CUBLAS_STATUS_EXECUTION_FAILED when calling cublasSgemm")
    texts = "HIP error: invalid device", "ncclSystemError", "MPI_ERR_TRUNCATE", "cudaErrorLaunch"
    of_mpi = type("Exception", (RuntimeError,), {"__module__": "mpi4py.MPI"})("Invalid rank")
    damaging = [wrapped, ExceptionGroup("", [wrapped]), of_mpi, *map(RuntimeError, texts)]
    assert all(map(is_device_error, damaging))
    harmless = [ValueError("ship error"), KeyError("cuda"), CommandFailed("CUDA error: no device")]
    assert not any(map(is_device_error, harmless))
