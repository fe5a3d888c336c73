import itertools
import sys
import threading
from types import SimpleNamespace as Fake

import pytest

from ranktide.checkpoints.ranks import group


def test_a_suspension_counts_toward_no_timeout(monkeypatch):
    looks = itertools.count()

    def monotonic():
        """A second for each look, and a day for the fifth."""
        look = next(looks)
        return look + 86400 * (look >= 5)

    never = Fake(MPI=Fake(Request=Fake(Testall=lambda requests: False)))
    monkeypatch.setattr(group, "time", Fake(monotonic=monotonic, sleep=lambda _: None))
    monkeypatch.setitem(sys.modules, "mpi4py", never)
    with pytest.raises(TimeoutError):
        group.RankGroup(None, 60, threading.Event())._wait([], "due()")
    assert next(looks) == pytest.approx(60, abs=2)
