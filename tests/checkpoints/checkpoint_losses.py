"""Scenarios of the loss of nodes, and damage to what the others hold."""

import itertools
import os
import random

from checkpoint_rig import (
    flip,
    restored,
    saved,
    spread_state,
)

from ranktide.checkpoints import Checkpointer
from ranktide.checkpoints.memory import stripes


def node_losses(nodes, directory):
    cases = [("aabcd", 1, lost) for lost in "abcd"] + [("abcde", 3, "abd")]
    cases += [("abacd", 2, lost) for lost in itertools.combinations("abcd", 2)]
    for number, (layout, parity, lost) in enumerate(cases):
        saved(nodes, layout, folder := directory / str(number), parity=parity)
        nodes.lose(lost)
        left = sorted(set(layout) - set(lost), reverse=True)
        notices = restored(nodes, left + left[: number % 2], folder, 2, axis=number % 2)
        assert nodes.world.rank or "from parity" in notices


def losses_in_turn(nodes, directory):
    """A restore protects again, so each later loss is a first one."""
    saved(nodes, "abcd", directory)
    for lost, left in ("a", "bcd"), ("c", "bbd"), ("b", "d"):
        nodes.lose(lost)
        restored(nodes, left, directory, 2)


def one_loss_too_many(nodes, directory):
    for folder, flush_at in (directory / "memory", None), (directory / "disk", 1):
        saved(nodes, "abcd", folder, flush_at=flush_at)
        nodes.lose("ac")
        notices = restored(nodes, "bd", folder, flush_at)
        assert nodes.world.rank or not flush_at or "Could not read step 2 in memory" in notices
        restored(nodes, "xyz", folder, flush_at, axis=1)
    # A look from the wrong nodes destroys nothing.
    saved(nodes, "abcd", directory / "later")
    restored(nodes, "ax", directory / "later", None)
    restored(nodes, "abc", directory / "later", 2)


def a_lone_manifest_is_spread(nodes, directory):
    """A crash in the commit, one in the restore, and then the loss of the node that had sealed."""
    saved(nodes, "abc", directory)
    sealed = [path for name in "ab" for path in nodes.files(name, "*-1.manifest")]
    nodes.on_one_rank(lambda: [path.unlink() for path in sealed])
    if comm := nodes.gang("abc"):
        checkpoints = Checkpointer(comm, directory)
        assert checkpoints._restorer().restore(spread_state(0, comm.rank, 3))
        checkpoints.abandon()
    nodes.lose("c")
    restored(nodes, "ab", directory, 2)


def too_few_nodes(nodes, directory):
    notices = saved(nodes, "aab", directory, parity=2)
    assert nodes.world.rank or "loss of 1 of these 2 nodes, not the 2" in notices[0]
    nodes.lose("a")
    restored(nodes, "b", directory, 2)


def several_groups(nodes, directory):
    stripes.GROUP_NODES = 2
    saved(nodes, "abcde", directory)
    nodes.lose("ab")
    restored(nodes, "cde", directory, 2)
    stripes.GROUP_NODES = 8


def damaged_memory(nodes, directory):
    def damage(names, pattern, harm):
        paths = [path for name in names for path in nodes.files(name, pattern)]
        assert paths
        for path in paths:
            harm(path)

    def flip_somewhere(path):
        flip(path, rng.randrange(path.stat().st_size))

    def halve(path):
        os.truncate(path, path.stat().st_size // 2)

    rng = random.Random(0)
    for number, (names, pattern, harm, step) in enumerate(
        [
            ("d", "*.data", flip_somewhere, 2),
            ("b", "*-*", flip_somewhere, 2),
            ("c", "*-*", halve, 2),
            ("abc", "*.manifest", flip_somewhere, 2),
            ("abcd", "*-1.data", halve, 1),
            ("abcd", "*-1.manifest", halve, 1),
            ("abcd", "*.data", halve, None),
        ]
    ):
        saved(nodes, "abcd", folder := directory / str(number))
        nodes.on_one_rank(lambda n=names, p=pattern, h=harm: damage(n, p, h))
        restored(nodes, "dcba", folder, step)
        nodes.lose("abcd")
