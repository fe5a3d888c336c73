"""The parts of the status that need neither processes nor a clock."""

import pytest

from ranktide.orchestrator.control.calls.failure import CallFailure
from ranktide.orchestrator.control.calls.failure_groups import MOST_MESSAGES, FailureGroups
from ranktide.orchestrator.monitoring.rates import Meter, Timing
from ranktide.orchestrator.scheduling import events as e
from ranktide.orchestrator.scheduling.resources import WHOLE_GPU, Shape
from ranktide.orchestrator.scheduling.scheduler import Scheduler
from ranktide.orchestrator.status import StreamStatus, Tally

NODES = [e.NodeUp("a", 4, 1000, 2, "gpu"), e.NodeUp("b", 4, 1000, 0, "cpu", order=1)]


def submit(number, kind, demand=None, **shape):
    return e.Submit(e.Demand(Shape(**shape), kind=kind, **demand or {}), [number])


@pytest.mark.parametrize(
    ("events", "cause", "text"),
    [
        (
            [
                submit(1, "first", gpus=WHOLE_GPU * 3 // 4, ranks=2),
                submit(2, "it", gpus=WHOLE_GPU // 2),
            ],
            "gpus",
            "needs 0.5, with 0.5 free, in pieces too small; first holds 1.5",
        ),
        (
            [
                submit(1, "first", cpus=4, pool="cpu"),
                submit(2, "other", pool="gpu"),
                submit(3, "it", pool="cpu"),
            ],
            "cpus",
            "for CPUs in the pool 'cpu': a call needs 1, with 0 free; first holds 4",
        ),
        (
            [submit(1, "first", cpus=3), submit(2, "it", ranks=4, ranks_per_node=2)],
            "layout",
            "room for 2 ranks; first holds 3",
        ),
        (
            [e.NodeLost("b", may_return=True), submit(1, "it", ranks=8)],
            "lost node",
            "for b to return, since the other nodes are too small",
        ),
        (
            [submit(1, "first", cpus=4, pool="cpu"), submit(2, "it", {"avoid": frozenset("a")})],
            "other node",
            "away from a, after failing there",
        ),
        (
            [
                submit(1, "reader", {"partners": ()}, cpus=4, pool="cpu"),
                submit(2, "it", {"partners": (Shape(cpus=4),)}),
            ],
            "partners",
            "the writers of its stream",
        ),
        (
            [submit(1, "first", ranks=8), e.GangLost(1, keep_room=True), submit(2, "it")],
            "cpus",
            "a restart holds 8",
        ),
        (
            [submit(1, "first", ranks=2, memory_mb=900), submit(2, "it", memory_mb=200)],
            "memory",
            "needs 200 MB, with 200 MB free, in pieces too small; first holds 1,800 MB",
        ),
        (
            [submit(1, "first"), submit(2, "wide", ranks=8), submit(3, "it")],
            "reserved",
            "behind wide, for which the free slots are being saved",
        ),
        ([e.Halt(), submit(1, "it")], "stopping", "since this one is stopping"),
    ],
)
def test_the_scheduler_names_what_is_in_the_way(events, cause, text):
    scheduler = Scheduler()
    for event in (*NODES, *events):
        scheduler.step([event])
    survey = scheduler.survey()
    lane = survey.waiting[-1]
    found, words = survey.obstacle(lane)
    assert (lane.demand.kind, found) == ("it", cause) and words.endswith(text)


def test_a_meter_forgets_old_growth_and_a_total_that_fell():
    meter = Meter(10)
    assert [meter.read(now, 100 * now) for now in range(30)][-1] == (1000, 100)
    assert [meter.read(now, 2900) for now in range(30, 41)][-1] == (0, 0)
    assert [meter.read(41, 0), meter.read(43, 8)] == [(0, 0), (8, 4)]


def test_time_left_follows_the_rate_of_short_calls_and_the_length_of_long_ones():
    short, long, four = Timing(), Timing(), [(1, 600.0)] * 4
    assert short.pace(0, Tally(10_000, 9996, 4), four).seconds_left is None
    short.add(1000, 0.001)  # overheads dwarf their own time
    short.pace(500, Tally(10_000, 9995, 4, 1), four)  # a slow start does not count
    assert short.pace(510, Tally(10_000, 8995, 4, 1001), four).seconds_left == 89.99

    long.add(4, 4 * 3600)
    assert long.pace(4200, Tally(12, 4, 4, 4), four).seconds_left == 3000 + 3600
    assert long.pace(9000, Tally(12, 4, 4, 4), [(1, 5400.0)] * 4).seconds_left is None


def test_time_left_leaves_out_warming_up_unless_every_call_has_to():
    warming, fresh, long, two = Timing(), Timing(), Timing(), [(1, 0.0)] * 2
    warming.add(2, 2 * 20, cold=True)
    assert warming.pace(20, Tally(100, 96, 2, 2), two).seconds_left is None
    warming.add(2, 2 * 1)
    assert warming.pace(21, Tally(100, 94, 2, 4), two).seconds_left == 48

    fresh.add(4, 4 * 10, cold=True)
    assert fresh.pace(20, Tally(100, 94, 2, 4), two).seconds_left == 480
    long.add(1, 3600, cold=True)
    assert long.pace(3600, Tally(3, 0, 2, 1), two).seconds_left == 3600


def test_failures_of_endless_variety_take_bounded_room_and_all_count():
    failures = FailureGroups()
    for n in range(1000):
        word = "".join(chr(ord("a") + int(digit)) for digit in str(n))
        failures.group(
            "solve", CallFailure(type(word, (Exception,), {})(f"\udcff{word}"))
        ).failed += 1
    groups = failures.causes_first()
    assert len(groups) <= 2 * MOST_MESSAGES + 1 and sum(group.failed for group in groups) == 1000
    assert groups[1].message.encode() == rb"a: \udcffa"


def test_a_failure_is_listed_before_the_many_that_it_caused():
    failures, typo = FailureGroups(), CallFailure(KeyError("rte"))
    failures.group("train", CallFailure(RuntimeError("aborted"), typo)).failed += 1
    failures.group("solve", CallFailure(RuntimeError("no reader"), typo)).failed += 1000
    failures.group("solve", typo).failed += 1
    assert [group.message for group in failures.causes_first()] == [
        "KeyError: 'rte'",
        "RuntimeError: no reader",
        "RuntimeError: aborted",
    ]


def test_a_stream_whose_reader_was_reused_does_not_seem_to_lack_its_members():
    assert str(StreamStatus("frames", "done", 12, 0, 0)) == "done"
    assert str(StreamStatus("frames", "flowing", 12, 0, 0)) == "flowing, 0/12 members supplied"
