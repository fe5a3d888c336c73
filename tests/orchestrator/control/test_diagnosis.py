import faulthandler
import linecache
import random

import pytest

from ranktide.orchestrator.control.hangs.diagnosis import (
    Frame,
    RankView,
    diagnose,
    name_ranks,
    parse_stacks,
)
from ranktide.orchestrator.control.hangs.stragglers import StragglerWatch
from ranktide.orchestrator.control.hangs.watchdog import is_hung
from ranktide.workers.protocol.watchdog_messages import RankProgress, RankState

ROOT = "/env/lib/python3.11/site-packages/ranktide/"


def at(line, source, *inner):
    return [*inner, Frame("/home/study.py", line, "train", source)]


OURS = at(10, "loss.backward()", Frame(f"{ROOT}collectives/transport/peer_watch.py", 1, "nap", ""))
GLOO = at(
    10, "loss.backward()", Frame(f"{ROOT}../torch/autograd/graph.py", 1, "_engine_run_backward", "")
)
BARRIER = at(20, "comm.Barrier()")
RECEIVE = at(21, "data = comm.recv(source=1)")
BUSY = at(30, "total = functools.reduce(add, parts)")
DUE = at(40, "if ctx.checkpoints.due():", Frame(f"{ROOT}common/mpi_ranks.py", 1, "wait_all", ""))
SAVE = at(
    41, "ctx.checkpoints.wait()", Frame(f"{ROOT}checkpoints/ranks/background.py", 1, "join", "")
)
PUT = at(50, "out.put(u=block)", Frame(f"{ROOT}streams/sending/sender.py", 1, "_listen", ""))
LOCKSTEP = [Frame(f"{ROOT}workers/rank/lockstep.py", 1, "agree", "")]


def rank(stack, state="S", collectives=0, returned=False):
    return stack, state, collectives, returned


def judge(*ranks):
    views = [
        RankView(
            f"node{n}",
            RankState(n, 100 + n, state, "", 1, returned, count, "barrier()" * bool(count), True),
            [stack] if stack else [],
        )
        for n, (stack, state, count, returned) in enumerate(ranks)
    ]
    return diagnose(views[::-1], [], 1, ROOT)


@pytest.mark.parametrize(
    "ranks, culprits, words",
    [
        ([rank(BUSY), rank(None, "T")], [1], "stopped by SIGSTOP"),
        ([rank(None, "D"), rank(OURS)], [0], "stuck in the kernel"),
        ([rank(BUSY), rank(BUSY), rank(OURS)], [0, 1], "is at /home/study.py:30 in train"),
        ([rank(GLOO), rank(BUSY)], [1], "Rank 0 on node0 waits at /home/study.py:10"),
        *[([rank(BUSY), rank(waiting)], [0], "1 on node1 waits") for waiting in (DUE, SAVE, PUT)],
        ([rank(LOCKSTEP, returned=True), rank(BUSY)], [1], "has returned"),
        ([rank(BARRIER), *[rank(LOCKSTEP, returned=True)] * 2], [1, 2], "has returned"),
        ([rank(BARRIER), rank(RECEIVE), rank(BARRIER)], [1], "comm.recv(source=1)"),
        ([rank(OURS, collectives=6), rank(BARRIER, collectives=5)], [1], "number 6, barrier()"),
        ([rank(BARRIER), rank(RECEIVE)], [], "wait for each other"),
        ([rank(BUSY), rank(BUSY)], [], "No rank is seen to wait"),
        ([], [], "None of its ranks"),
    ],
)
def test_culprits(ranks, culprits, words):
    nodes, text = judge(*ranks)
    assert nodes == {f"node{n}" for n in culprits}
    assert words in text


def test_a_wide_gang_gets_a_short_diagnosis():
    text = judge(*[rank(OURS)] * 999, rank(BUSY)).text
    assert text.startswith("The others wait for rank 999 on node999.") and len(text) < 600
    assert name_ranks([(3, "b"), (0, "a"), (2, "b")]) == "rank 0 on a and ranks 2 and 3 on b"


def test_real_stacks_are_read_whatever_the_file_is_called(tmp_path):
    script = tmp_path / "étude 流.py"
    script.write_text("def dump(file):\n    faulthandler.dump_traceback(file)\n")
    names = {"faulthandler": faulthandler}
    exec(compile(script.read_text(), str(script), "exec"), names)
    with open(tmp_path / "stacks", "w") as file:
        names["dump"](file)
    threads = parse_stacks((tmp_path / "stacks").read_text(), linecache.getline)
    expected = Frame(str(script), 2, "dump", "faulthandler.dump_traceback(file)")
    assert expected in [frames[0] for frames in threads]


def quiet(seconds, stopped_s=0):
    return RankProgress(0, 1, seconds, stopped_s, 0, 0, 0)


def test_a_task_hangs_when_all_ranks_are_quiet_or_one_is_stopped():
    assert is_hung([quiet(11), quiet(12)], 2, 10)
    assert not is_hung([quiet(99), quiet(1)], 2, 10)
    assert not is_hung([quiet(20)], 2, 10) and is_hung([quiet(99)], 2, 10)
    assert is_hung([quiet(0), quiet(10, stopped_s=10)], 2, 10)


def first_report(shares_at, seconds=300):
    """`shares_at(second)` gives each rank's shares of it: waiting for others, and excused."""
    watch, totals = StragglerWatch(), [(0, 0)] * 4
    for now in range(seconds):
        totals = [(w + dw, e + de) for (w, e), (dw, de) in zip(totals, shares_at(now), strict=True)]
        reports = {n: RankProgress(n, 1, 0, 0, 10 * now, *total) for n, total in enumerate(totals)}
        if slow := watch.observe(now, reports):
            return slow
    return None


def test_a_slow_node_is_found():
    slow = first_report(lambda _: [(0.6, 0), (0.6, 0), (0.1, 0), (0.1, 0)])
    assert (slow.ranks, slow.loss, slow.seconds) == ({2, 3}, pytest.approx(0.5), 20)


@pytest.mark.parametrize(
    "shares_at",
    [
        pytest.param(lambda _: [(0.8, 0)] * 4, id="a slow network"),
        pytest.param(lambda _: [(0.6, 0.1)] * 3 + [(0, 0.5)], id="a shared core"),
        pytest.param(lambda t: [(0, 0)] + [(float(t % 60 < 12), 0)] * 3, id="an evaluation"),
        pytest.param(lambda t: [(0.6 * (t // 10 % 4 != n), 0) for n in range(4)], id="in turn"),
        pytest.param(lambda t: [(random.Random(4 * t + n).random() / 2, 0) for n in range(4)]),
    ],
)
def test_no_false_alarm(shares_at):
    assert first_report(shares_at) is None
