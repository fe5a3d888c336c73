"""Scenarios of memory on nodes where the restore has no rank."""

import numpy as np
import pytest
from checkpoint_rig import Ledger, flip, restored, saved

from ranktide.checkpoints import Checkpointer, CheckpointLost
from ranktide.checkpoints.memory import housekeeping


class Holder:
    """Reads a pretended node's files directly. test_memory_server.py has the real transport."""

    def __init__(self, nodes, name, fails_in=""):
        self.root = nodes.base / name / housekeeping.memory_root().name
        self.name, self.fails_in, self.asked_for = name, fails_in, []

    def files(self, folder):
        if self.fails_in == "files":
            raise OSError(f"{self.name} is silent")
        return {path.name: path.stat().st_size for path in (self.root / folder).glob("*-*")}

    def read(self, folder, ranges):
        for file, position, out in ranges:
            self.asked_for.append(file)
            if self.fails_in and file.endswith(self.fails_in):
                raise OSError(f"{self.name} has died")
            out[:] = np.fromfile(self.root / folder / file, np.uint8, len(out), offset=position)

    def remove(self, folder, files):
        for file in files:
            (self.root / folder / file).unlink()


def holders(nodes, names, **failures):
    return [Holder(nodes, name, failures.get(name, "")) for name in names]


def other_nodes_altogether(nodes, directory):
    for number, (layout, lost) in enumerate([("x", ""), ("xxyz", "b"), ("axx", "c"), ("xy", "")]):
        saved(nodes, "abbc", folder := directory / str(number))
        nodes.lose(lost)
        old = holders(nodes, left := [name for name in "abc" if name not in layout + lost])
        restored(nodes, layout, folder, 2, axis=number % 2, holders=old)
        asked = nodes.world.allreduce([file for holder in old for file in holder.asked_for])
        assert any(file.endswith(".parity") for file in asked) == bool(lost)
        assert not [path for name in left for path in nodes.files(name, "*-*")]
        restored(nodes, layout, folder, 2)
        nodes.lose(set("abc" + layout) - set(lost))


def holders_that_fail(nodes, directory):
    """Silence, a death in the transfer and a bad hash are each one erasure."""
    for number, failure in enumerate(["files", ".data", ""]):
        saved(nodes, "abc", folder := directory / str(number))
        if not failure:
            nodes.on_one_rank(lambda: [flip(path, 9) for path in nodes.files("b", "*.data")])
        notices = restored(nodes, "xy", folder, 2, holders=holders(nodes, "abc", b=failure))
        assert nodes.world.rank or "from parity" in notices
        nodes.lose("abcxy")
    saved(nodes, "abc", directory)
    if comm := nodes.gang("xy"):
        old = holders(nodes, "abc", a="files", c=".data")
        with pytest.raises(CheckpointLost, match="a is silent"):
            Checkpointer(comm, directory, holders=old).read()
    restored(nodes, "xy", directory, 2, holders=holders(nodes, "abc"))
    nodes.lose("abcxy")


def a_refused_generation_leaves_its_holders(nodes, directory):
    if comm := nodes.gang("ab"):
        checkpoints = Checkpointer(comm, directory, disk=False)
        checkpoints.save(1, {"ledger": Ledger([7])})
        checkpoints.wait()
        checkpoints.abandon()
    if comm := nodes.gang("xy"):
        for refused in 7, None:
            checkpoints = Checkpointer(comm, directory, holders=holders(nodes, "ab"))
            assert checkpoints.restore({"ledger": Ledger(refused=refused)}) is None
            checkpoints.abandon()
