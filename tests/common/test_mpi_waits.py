"""The one wait on MPI, through each of its users, on a clock that the test controls."""

import itertools
import threading
from unittest.mock import Mock

import numpy as np
import pytest

from ranktide.checkpoints.ranks.group import GRACE_S, Abandoned, CheckpointGroup
from ranktide.collectives import CollectiveTimeout, activity, discovery
from ranktide.collectives.transport.network import complete
from ranktide.collectives.transport.peer_watch import PeerWatch
from ranktide.common import mpi_ranks

LIMIT_S = 60


class Unanswered:
    """A request that never finishes."""

    Testall = staticmethod(lambda requests: False)


@pytest.fixture
def clock(monkeypatch):
    """It gains a quarter of a second at each look, and a day of suspension at the tenth."""

    class Clock:
        looks = itertools.count()
        sleep = staticmethod(lambda seconds: None)

        def monotonic(self):
            self.running_s = next(self.looks) / 4
            return self.running_s + 86400 * (self.running_s >= 2.5)

    monkeypatch.setattr(mpi_ranks, "time", clock := Clock())
    monkeypatch.setattr(mpi_ranks, "_abandoned", [])
    activity.reset()
    return clock


def test_a_plain_wait_leaves_out_a_suspension_and_keeps_the_buffers_that_it_gives_up(clock):
    requests, buffers = [Unanswered()], bytearray(8)
    with pytest.raises(CollectiveTimeout, match="Waited 60 s for rank 1"):
        complete(requests, LIMIT_S, "rank 1", buffers)
    assert clock.running_s == pytest.approx(LIMIT_S, abs=2)
    assert activity.tally()[2] == pytest.approx(LIMIT_S, abs=2)
    assert mpi_ranks._abandoned == [(requests, buffers)]


def test_a_set_up_that_times_out_keeps_the_arrays_that_mpi_may_still_use(clock):
    mpi = Mock(size=2, Iallgather=Mock(return_value=Unanswered()))
    with pytest.raises(CollectiveTimeout, match="to create the Communicator"):
        discovery._allgather(mpi, np.zeros(3), LIMIT_S)
    [(_, kept)] = mpi_ranks._abandoned
    given = mpi.Iallgather.call_args.args
    assert all(np.shares_memory(*pair) for pair in zip(kept, given, strict=True))


@pytest.mark.parametrize("in_c", [False, True])
def test_a_watched_wait_counts_neither_a_suspension_nor_an_earlier_wait(clock, in_c):
    watch = PeerWatch(LIMIT_S, lambda: None, lambda: 0)
    for waits in (1, 2):
        with pytest.raises(CollectiveTimeout):
            began = clock.monotonic()
            while in_c:
                watch.nap(clock.monotonic() - began, lambda: "rank 1")
            watch.until(lambda: False, lambda: "rank 1")
        assert clock.running_s == pytest.approx(waits * LIMIT_S, abs=2)
        assert activity.tally()[2] == pytest.approx(waits * LIMIT_S, abs=2)


@pytest.mark.parametrize("background", [False, True])
def test_a_checkpoints_wait_counts_toward_slow_ranks_only_if_the_task_waits(clock, background):
    with pytest.raises(TimeoutError, match=r"in due\(\)"):
        CheckpointGroup(None, LIMIT_S, threading.Event(), background)._wait([Unanswered()], "due()")
    assert clock.running_s == pytest.approx(LIMIT_S, abs=2)
    assert activity.tally()[2] == pytest.approx(0 if background else LIMIT_S, abs=2)


def test_an_abandoned_checkpoint_still_waits_for_a_moment(clock):
    (abandoned := threading.Event()).set()
    with pytest.raises(Abandoned):
        CheckpointGroup(None, LIMIT_S, abandoned)._wait([Unanswered()], "save()")
    assert clock.running_s == pytest.approx(GRACE_S, abs=1)


def test_a_group_of_one_rank_answers_without_mpi():
    group = mpi_ranks.RankGroup(None)
    assert (group.rank, group.size, group.comm) == (0, 1, None)
    assert group.maxima([3, -1]) == group.allgather_numbers([3, -1]) == [3, -1]
    assert group.allgather("own") == ["own"]
