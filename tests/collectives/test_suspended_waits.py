import itertools
import time

import pytest

from ranktide.collectives import CollectiveTimeout, waiting
from ranktide.collectives.transport import peer_watch

LIMIT_S = 60


@pytest.fixture
def suspended(monkeypatch):
    """A clock that gains a quarter of a second at each look, and a day at the tenth."""

    class Clock:
        looks = itertools.count()
        sleep = staticmethod(lambda seconds: None)

        def monotonic(self):
            self.last = next(self.looks)
            return self.last / 4 + 86400 * (self.last >= 10)

    clock = Clock()
    for module in (waiting, peer_watch):
        assert module.time is time
        monkeypatch.setattr(module, "time", clock)
    return clock


def test_a_plain_wait_does_not_count_a_suspension(suspended):
    assert not waiting.wait_for(lambda: False, LIMIT_S)
    assert suspended.last / 4 == pytest.approx(LIMIT_S, abs=2)


def test_a_watched_wait_does_not_count_a_suspension_or_an_earlier_wait(suspended):
    watching = peer_watch.PeerWatch(LIMIT_S, lambda: None)
    for waits in (1, 2):
        with pytest.raises(CollectiveTimeout):
            watching.until(lambda: False, lambda: "rank 1")
        assert suspended.last / 4 == pytest.approx(waits * LIMIT_S, abs=2)
        assert watching.waited_s == pytest.approx(waits * LIMIT_S, abs=2)
