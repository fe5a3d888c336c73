import asyncio
import concurrent.futures
import ctypes
import dataclasses
import json
import os
import signal
import sys
import threading
import time
from functools import partial

import numpy as np
import pytest
from studies import await_file, is_alive, mark, marks

from ranktide.orchestrator import DependencyFailed, Run, task
from ranktide.streams import Writer
from ranktide.workers import context

from support import wait_until


@dataclasses.dataclass
class Box:
    content: object


def echo(*args, **kwargs):
    return args, kwargs


@task
def add(a, b):
    return a + b


@task(ranks=3)
def survey():
    ctx = context()
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    total = ctx.collectives.allreduce(np.array([ctx.rank + 1.0]))[0]
    torchrun = [int(os.environ[name]) for name in names]
    return ctx.comm.gather((ctx.rank, ctx.size, torchrun, total, ctx.seed, os.getpid()))


def hold(started, gate):
    mark(started, os.getpid())
    await_file(gate)


def share():
    import threadpoolctl

    threads = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
    return threads, os.sched_getaffinity(0), os.environ["CUDA_VISIBLE_DEVICES"], context().device


def test_keywords_are_the_tasks_own(run):
    future = run.submit(echo, 1, task=2, ranks=3, self=4)
    assert isinstance(future, concurrent.futures.Future)
    assert future.result() == ((1,), {"task": 2, "ranks": 3, "self": 4})


def test_futures_anywhere_among_the_arguments_are_dependencies(run):
    three = run.submit(add, 1, 2)
    args, kwargs = run.submit(echo, [three, {"k": three}], box=Box(three)).result()
    assert (args, kwargs) == (([3, {"k": 3}],), {"box": Box(3)})


def test_a_long_chain_of_dependencies_passes_on_a_failure(run):
    head = tail = run.submit(add, 1, "one")
    for _ in range(2000):
        tail = run.submit(add, tail, 1)
    with pytest.raises(DependencyFailed, match="TypeError") as caught:
        tail.result()
    assert caught.value.__cause__ is head.exception()


@pytest.mark.slow
@pytest.mark.every_mpi
def test_a_gang_is_one_world_and_persists(run):
    first, second = run.submit(survey).result(), run.submit(survey).result()
    assert [row[:4] for row in first] == [(n, 3, [n, 3, n, 3], 6) for n in range(3)]
    assert len({row[4] for row in first}) == 1
    assert first[0][4] != second[0][4]
    assert [row[5] for row in first] == [row[5] for row in second]


@pytest.mark.every_mpi
def test_a_one_rank_task_can_use_mpi(run):
    assert run.submit(lambda: context().comm.allreduce(7)).result() == 7


@pytest.mark.slow
def test_a_message_that_one_task_left_does_not_reach_the_next(run):
    @task(ranks=2)
    def talk(word, listen):
        comm = context().comm
        if comm.rank == 1:
            comm.send(word, 0)
        elif listen:
            return comm.recv(source=1)

    run.submit(talk, "stale", listen=False).result()
    assert run.submit(talk, "new", listen=True).result() == "new"


def test_fresh_process_is_never_reused(run):
    pids = [run.submit(task(os.getpid, fresh_process=True)).result() for _ in range(3)]
    assert len(set(pids)) == 3
    wait_until(lambda: not any(map(is_alive, pids)), "their exits")


@pytest.mark.slow
def test_large_values_travel_both_ways(run):
    field = np.random.default_rng(0).random(3_000_000)
    assert np.array_equal(run.submit(np.negative, run.submit(add, field, 1)).result(), -field - 1)


def test_a_global_that_changes_between_submits_reaches_the_task(run):
    settings = {"scale": 2}
    scaled = task(lambda x: settings["scale"] * x)
    first = run.submit(scaled, 5)
    settings["scale"] = 3
    assert (first.result(), run.submit(scaled, 5).result()) == (10, 15)


def test_a_change_of_folder_does_not_outlast_its_task(run):
    wander = task(lambda: (os.getcwd(), os.chdir("/"))[0], cpus_per_rank=4)
    assert [run.submit(wander).result() for _ in range(2)] == [os.getcwd()] * 2


def test_output_is_kept_by_attempt_and_rank_and_silence_leaves_no_file(run):
    @task(ranks=2, retries=1)
    def chatter():
        ctx = context()
        print(f"python {ctx.rank}/{ctx.attempt}")
        print("warning", file=sys.stderr)
        ctypes.CDLL(None).printf(b"from C\n")
        ctypes.CDLL(None).fflush(None)
        ctx.comm.Barrier()
        if (ctx.attempt, ctx.rank) == (1, 1):
            raise OSError("once")

    run.submit(chatter).result()
    logs = sorted((run.directory / "logs" / "chatter").iterdir())
    expected = [f"python {rank}/{n}\nwarning\nfrom C\n" for n in (1, 2) for rank in (0, 1)]
    assert [log.read_text() for log in logs] == expected
    run.submit(add, 0, 0).result()
    assert not list(run.directory.glob("*/add"))


def test_a_running_tasks_output_and_metrics_can_be_read(run, tmp_path):
    def slow():
        print("step 1")
        context().log(7, loss=np.float32(0.5))
        await_file(tmp_path / "gate")
        (context().directory / "field.txt").write_text("kept")
        return context().directory

    future = run.submit(slow)
    [log] = wait_until(lambda: list(run.directory.glob("logs/slow/*")), "the log")
    [line] = wait_until(lambda: marks(run.directory / "metrics.jsonl"), "the metrics")
    assert future.running()
    (tmp_path / "gate").touch()
    assert log.read_text() == "step 1\n"
    assert json.loads(line).items() >= {"task": "slow", "step": 7, "metrics": {"loss": 0.5}}.items()
    assert (future.result() / "field.txt").read_text() == "kept"


def test_a_call_that_takes_a_result_twice_waits_for_it_and_runs_once(run, tmp_path):
    first = run.submit(hold, tmp_path / "started", tmp_path / "gate")
    twice, dropped = run.submit(echo, [first, first]), run.submit(echo, (first, first, 1))
    assert dropped.cancel()
    [wait] = [wait for wait in run.status().waits if wait.task == "echo"]
    assert wait.count == 1 and not twice.running()
    (tmp_path / "gate").touch()
    assert twice.result() == echo([None, None])
    assert not [wait for wait in run.status().waits if wait.task == "echo"]


def test_cancel_stops_a_running_task_and_fails_its_dependants(run, tmp_path):
    future = run.submit(hold, tmp_path / "started", tmp_path / "never")
    dependant = run.submit(echo, future)
    [pid] = wait_until(lambda: marks(tmp_path / "started"), "the start")
    assert future.cancel() and future.cancelled()
    assert concurrent.futures.wait([future], timeout=5).done == {future}
    wait_until(lambda: not is_alive(int(pid)), "the worker's end")
    assert isinstance(dependant.exception(), DependencyFailed)
    assert not dependant.cancel()


@pytest.mark.slow
def test_priorities_order_waiting_tasks_and_a_cancelled_one_never_runs(run, tmp_path):
    run.submit(task(hold, cpus_per_rank=4), tmp_path / "started", tmp_path / "gate")
    wait_until(lambda: marks(tmp_path / "started"), "the start")
    note = task(mark, cpus_per_rank=4)
    futures = [run.submit(note.options(priority=n), tmp_path / "order", n) for n in (0, 2, 3, 1)]
    assert futures.pop(2).cancel()
    tally = run.status().tasks["mark"]
    assert (tally.waiting, tally.cancelled, run.status().tasks["hold"].running) == (3, 1, 1)
    (tmp_path / "gate").touch()
    concurrent.futures.wait(futures)
    assert marks(tmp_path / "order") == ["2", "1", "0"]


def test_workers_hash_text_alike_as_dasks_shuffles_need(run):
    hashes = run.map(task(hash, fresh_process=True), ["text"] * 2)
    assert len(set(hashes)) == 1


@pytest.mark.parametrize("mapped", [False, True])
def test_a_wait_ends_for_a_signal_that_reached_another_thread(run, tmp_path, request, mapped):
    def signal_this_thread():
        wait_until(lambda: marks(tmp_path / "log"), "its start", timeout_s=60)
        signal.pthread_kill(threading.get_ident(), signal.SIGUSR2)

    def stay(_):
        mark(tmp_path / "log")
        time.sleep(100)

    work = run.map(stay, [0]) if mapped else run.submit(stay, 0)
    request.addfinalizer(partial(signal.signal, signal.SIGUSR2, signal.getsignal(signal.SIGUSR2)))
    signal.signal(signal.SIGUSR2, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=signal_this_thread).start()
        work.wait() if mapped else work.result()
    assert not work.done()
    work.cancel()


def test_asyncio_can_await_a_future(run):
    async def awaited():
        return await asyncio.wrap_future(run.submit(abs, -3))

    assert asyncio.run(awaited()) == 3
    concurrent.futures.wait([future := run.submit(abs, -4)], timeout=60)
    assert concurrent.futures.Future.result(future) == 4  # as Python 3.15's asyncio reads it


def test_a_callback_may_submit_and_wait(tmp_path):
    results = []
    with Run(tmp_path, cpus=1, quiet=True) as run:
        run.submit(add, 1, 1).add_done_callback(
            lambda done: results.append(run.submit(add, done, 1).result())
        )
    assert results == [3]


def test_what_cannot_be_pickled_is_named(run):
    with pytest.raises(TypeError, match=r"argument of echo.*lock"):
        run.submit(echo, threading.Lock())
    with pytest.raises(TypeError, match="result cannot be pickled"):
        run.submit(lambda: threading.Lock()).result()


@pytest.mark.slow
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_threads_and_affinity_follow_the_cpu_share(tmp_path):
    @task(ranks=2)
    def pair():
        return context().comm.gather(share())

    with Run(tmp_path, cpus=2, quiet=True) as run:
        one, other = run.submit(pair).result()
        both = run.submit(task(share, cpus_per_rank=2)).result()
    assert (one[0], other[0], both[0]) == ({1}, {1}, {2})
    assert not one[1] & other[1]
    assert one[1] | other[1] == both[1]


@pytest.mark.slow
def test_gpus_are_handed_out_or_waived(tmp_path, monkeypatch):
    @task(ranks=2, gpus_per_rank=1)
    def pair():
        return context().comm.gather(share()[2:])

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    with Run(tmp_path / "with", quiet=True) as run:
        assert run.status().gpus == 2
        assert run.submit(pair).result() == [("3,5", "cuda:0"), ("3,5", "cuda:1")]
        assert run.submit(share).result()[2:] == ("", "cpu")
    with Run(tmp_path / "without", no_gpus=True, quiet=True) as run:
        assert run.submit(pair).result() == [("", "cpu")] * 2


def test_a_task_can_be_called_directly():
    @task(ranks=8, gpus_per_rank=1)
    def simulate(steps, out):
        for step in range(steps):
            out.put(x=step)
        context().log(0, loss=1)
        return context().rank, context().size, context().device, os.getpid()

    out = Writer.collect()
    assert simulate(3, out) == (0, 1, "cpu", os.getpid())
    assert [sample["x"] for sample in out.samples] == [0, 1, 2]
    with pytest.raises(RuntimeError, match="only inside a task"):
        context()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"rank": 2}, "Did you mean ranks"),
        ({"ranks": 0}, "at least 1"),
        ({"ranks": 2.5}, "integer"),
        ({"gpus_per_rank": 1.5}, "whole number or a fraction"),
        ({"timeout": "10"}, "with its unit"),
        ({"timeout": "1:30"}, "with its unit"),
        ({"timeout": -1}, "above zero"),
        ({"memory_per_rank": "lots"}, "not a size"),
    ],
)
def test_bad_options_are_refused_by_name(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        task(echo, **options)


def test_durations_and_sizes_read_as_people_write_them():
    from ranktide.common.options import megabytes, seconds

    texts = ["90s", "1m30s", " 1.5 min ", "0:01:30", "90000ms", "1 Minute 30 seconds", 90]
    assert {seconds("timeout", text) for text in texts} == {90}
    assert {megabytes("memory", text) for text in ["1.5G", "1536", "1536 MB", "1.5GiB", 1536]} == {
        1536
    }


def test_a_class_has_the_attributes_that_it_had_at_each_submit(run):
    class Config:
        nu = 1

    def viscosity(_):
        return Config.nu, Config()

    first = run.map(viscosity, range(300))
    early = run.submit(viscosity, None)
    Config.nu = 2
    second = run.map(viscosity, range(300))
    late = run.submit(viscosity, early)
    Config.nu = 3
    assert ({nu for nu, _ in first}, {nu for nu, _ in second}, late.result()[0]) == ({1}, {2}, 2)
    assert (type(late.result()[1]), Config.nu) == (Config, 3)
