"""A wait that a done-callback will end is allowed, and one that none can end is refused."""

import subprocess
import sys
import threading

import pytest

from ranktide.orchestrator import statistics
from ranktide.orchestrator.control import callbacks
from ranktide.streams import StreamError


def put(value, out):
    out.put(u=float(value))


def first(samples):
    return float(next(iter(samples))["u"])


def mean_of(found):
    return found.result()["u"].mean.tolist()


def test_callbacks_may_add_members_and_then_close(run):
    stream = run.stream("adaptive")
    found = run.submit(statistics, stream.reader)

    def go_on(value):
        if value == 3:
            return stream.close()
        run.submit(put, value, stream.writer).add_done_callback(lambda _: go_on(value + 1))

    go_on(0)
    assert list(run.map(lambda _, summary: summary["u"].mean[0], [0], summary=found)) == [1]
    assert mean_of(found) == [1]


def test_the_callback_of_a_reader_that_returns_early_may_close(run):
    stream = run.stream("early", keep=True)
    run.submit(first, stream.reader).add_done_callback(lambda _: stream.close())
    run.map(put, [5, 5], out=stream.writer)
    assert len(stream.dataset()) == 2


def test_a_wait_is_refused_once_the_last_callback_has_left_the_stream_open(run):
    with run.stream("forgotten") as stream:
        found, called = run.submit(statistics, stream.reader), threading.Event()
        run.submit(put, 2, stream.writer).add_done_callback(lambda _: called.set())
        with pytest.raises(StreamError, match="would never end"):
            found.result()
        assert called.is_set()
    assert mean_of(found) == [2]


def test_a_callback_that_can_never_run_does_not_make_a_wait_endless(run, monkeypatch):
    monkeypatch.setattr(callbacks, "STANDSTILL_S", 0.5)
    with run.stream("logged") as stream:
        found = run.submit(statistics, stream.reader)
        found.add_done_callback(repr)
        run.submit(put, 2, stream.writer)
        with pytest.raises(StreamError, match="would never end"):
            found.result()
    assert mean_of(found) == [2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("calls", "state"),
    [
        ("run.submit(abs, 1).result()", "finished"),
        ("run.submit(abs, 1).result(); run.submit(time.sleep, 600)", "cancelled"),
        ("run.submit(time.sleep, 600)", "cancelled"),  # before its agent has started
    ],
)
def test_a_script_that_never_closes_its_run_cancels_only_unfinished_work(tmp_path, calls, state):
    script = f"import time, ranktide.orchestrator as o; run = o.Run('run', 1); {calls}"
    ended = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert f"ranktide: {state} after" in ended.stderr
    assert ("exiting with the run open" in ended.stderr) == (state == "cancelled")


def test_asking_for_the_status_does_not_hold_up_the_wait_for_all_work(run, monkeypatch):
    controller, rounds = run._controller, []

    def ask():  # as another thread may, in each round of the wait
        rounds.append(run.status())
        assert len(rounds) < 10

    controller.wait_until_idle()
    monkeypatch.setattr(controller.callbacks, "wait", ask)
    controller.wait_until_idle()
    assert rounds
