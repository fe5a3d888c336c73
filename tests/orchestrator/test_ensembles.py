import itertools
import operator
import os
import threading
from concurrent.futures import CancelledError

import numpy as np
import pytest
from studies import await_file, mark, marks

from ranktide.orchestrator import Run, Space, WorkerLost, task
from ranktide.orchestrator.control.calls import map_results
from ranktide.workers import context


def invert(x, scale=1):
    return scale / x


def identity(item, **_):
    return item


def test_results_come_in_order_and_a_failure_is_raised_in_its_place(run):
    members = run.map(invert, [1, 2, 0, 4], scale=run.submit(identity, 8))
    results = iter(members)
    assert (next(results), next(results)) == (8, 4)
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert members.successes() == [(1, 8), (2, 4), (4, 2)]
    [(item, error)] = members.failures()
    assert (item, type(error), members.done(), len(members)) == (0, ZeroDivisionError, True, 4)
    assert dict(members.as_completed()) == {1: 8, 2: 4, 0: error, 4: 2}


def test_an_empty_map_is_done(run):
    assert list(run.map(invert, [])) == list(run.map(invert, iter([]))) == []


def test_short_tasks_are_chunked_and_still_fail_one_by_one(run, tmp_path):
    @task(restarts=0)
    def mostly(n):
        if n == 7001:
            mark(tmp_path / "crashed")
            os._exit(1)
        return n if n % 3000 else invert(0), context().attempt

    members = run.map(mostly, range(10_000))
    failed = {item: type(error) for item, error in members.failures()}
    assert failed == {**dict.fromkeys([0, 3000, 6000, 9000], ZeroDivisionError), 7001: WorkerLost}
    assert members.successes() == [(n, (n, 1)) for n in range(10_000) if n not in failed]
    assert len(marks(tmp_path / "crashed")) == 1
    assert not list(run.directory.glob("*/mostly"))


def test_a_long_task_holds_no_prefetched_ones_hostage(run, tmp_path):
    def one_is_long(n):
        if n == 1500:
            await_file(tmp_path / "gate")
        return n

    members = run.map(one_is_long, range(3000))
    assert 1500 not in dict(itertools.islice(members.as_completed(), 2999))
    (tmp_path / "gate").touch()
    assert list(members) == list(range(3000))


def test_endless_items_are_read_lazily_and_can_be_cancelled(run, tmp_path):
    counter = itertools.count()

    def first_few(n):
        if n >= 3:
            await_file(tmp_path / "never")
        return n

    members = run.map(first_few, counter)
    results = iter(members)
    assert [next(results) for _ in range(3)] == [0, 1, 2]
    assert not members.wait(timeout=0.2)
    members.cancel()
    assert members.wait(timeout=30)
    assert next(counter) < 10_000
    assert len(members.successes()) == 3
    with pytest.raises(CancelledError):
        next(results)


def test_an_error_in_the_items_is_not_taken_for_their_end(run):
    def items():
        yield 1
        raise OSError("the table is cut short")

    members = run.map(identity, items())
    for read in (list, type(members).successes, lambda m: list(m.as_completed())):
        with pytest.raises(OSError, match="cut short"):
            read(members)


def test_an_item_that_cannot_be_pickled_fails_alone(run):
    members = run.map(identity, [1, threading.Lock(), 3])
    assert [type(error) for _, error in members.failures()] == [TypeError]
    assert members.successes() == [(1, 1), (3, 3)]


def test_items_may_be_futures_ensembles_designs_or_rows(run):
    assert list(run.map(invert, [run.submit(identity, 2)])) == [0.5]
    assert list(run.map(invert, run.map(invert, [2, 4]))) == [2, 4]
    design = Space(x=(0, 1)).sobol(4)
    assert run.map(identity, design).successes() == list(zip(design, design, strict=True))
    import pandas as pd  # here, since each worker imports this file

    table = pd.DataFrame({"n": [1, 2], "x": [0.5, 1.5], "name": ["a", "b"]}, index=[9, 3])
    rows = [{"n": 1, "x": 0.5, "name": "a"}, {"n": 2, "x": 1.5, "name": "b"}]
    assert repr(run.map(identity, table).successes()) == repr([(row, row) for row in rows])
    with pytest.raises(TypeError, match="list of items"):
        run.map(identity, {"x": 1})


def test_a_members_changes_to_a_shared_value_reach_no_other(run):
    def grow(n, seen):
        seen.append(n)
        return len(seen)

    assert set(run.map(grow, range(50), seen=[])) == {1}


def test_seeds_differ_between_members_even_identical_ones(run):
    seeded = task(lambda _: context().seed)
    seeds = [*run.map(seeded, [0] * 500), *run.map(seeded, [0] * 500), *run.map(seeded, range(500))]
    assert len(set(seeds)) == 1500 and all(0 <= seed < 2**31 for seed in seeds)


def test_results_beyond_the_memory_budget_are_read_back_from_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(map_results, "RESULTS_IN_MEMORY_BYTES", 1000)
    sizes = [500] * 300 + [2_000_000]
    for _ in range(2):
        with Run(tmp_path, cpus=1, quiet=True) as run:
            members = run.map(lambda pair: bytes([pair[0] % 256]) * pair[1], enumerate(sizes))
        assert list(members) == [bytes([n % 256]) * size for n, size in enumerate(sizes)]
    assert run.status().all_tasks.reused == len(sizes)


def test_an_abandoned_ensemble_does_not_pass_for_a_finished_one(tmp_path):
    with pytest.raises(KeyError), Run(tmp_path, quiet=True) as run:
        members = run.map(await_file, [tmp_path, tmp_path / "never"])
        next(members.as_completed())
        raise KeyError
    with pytest.raises(CancelledError):
        members.successes()


@pytest.mark.slow
def test_items_are_what_they_were_when_map_was_called(run):
    table, array, maps = [{"nu": 0} for _ in range(5000)], np.zeros((5000, 1)), {}
    for nu in (1, 2):
        array[:] = nu
        for row in table:
            row["nu"] = nu
        lazy = ({"nu": nu} for _ in range(500))
        maps[nu] = [
            run.map(operator.itemgetter(k), i) for k, i in [("nu", table), (0, array), ("nu", lazy)]
        ]
    assert {nu: {*itertools.chain(*maps[nu])} for nu in maps} == {1: {1}, 2: {2}}


def test_a_long_generator_expression_whose_variable_is_rebound_fails(run, tmp_path):
    def gated(item):
        await_file(tmp_path / "gate")
        return item

    nu = 1
    members = run.map(gated, (nu for _ in range(10_000)))
    nu = 2
    (tmp_path / "gate").touch()
    with pytest.raises(RuntimeError, match="reads nu, which the workflow changed"):
        for value in members:
            assert value == 1
