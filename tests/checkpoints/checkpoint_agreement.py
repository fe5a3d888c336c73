"""Scenarios of ranks that stop, disagree, lag or run out of room."""

import itertools
import resource
import signal
import time
from types import SimpleNamespace

import numpy as np
import pytest
from checkpoint_rig import Listener, restored, spread_state

from ranktide.checkpoints import Checkpointer, CheckpointMismatch, Preempted, Replicated, load
from ranktide.checkpoints.memory import source as recovery
from ranktide.checkpoints.ranks import group
from ranktide.common import mpi_ranks


def a_rollback_keeps_its_buffers(nodes, directory):
    """The rank that deletes the older buffer for its node is late."""
    set_aside, delayed = recovery.MemorySource.set_aside, []

    def late(source):
        delayed.append(source)
        time.sleep(0.2 if comm.rank == 0 else 0)
        set_aside(source)

    if comm := nodes.gang("aa"):
        recovery.MemorySource.set_aside = late
        with Checkpointer(comm, directory, disk=False) as checkpoints:
            for step in 1, 2:
                checkpoints.save(step, state := [np.ones(9)])
            assert checkpoints.restore(state) == 2 and delayed
            comm.Barrier()
            assert len(list(checkpoints._saver._folder.glob("*.data"))) == 4
        recovery.MemorySource.set_aside = set_aside


def one_rank_stops_all(nodes, directory):
    if comm := nodes.gang("abc"):
        host, answers = Listener(), []
        with pytest.raises(Preempted), Checkpointer(comm, directory, every=3, host=host) as saver:
            for step in range(1, 9):
                host.stop = comm.rank == 1 and step == 5
                answers.append(saver.due())
                if answers[-1]:
                    saver.save(step, spread_state(step, comm.rank, 3))
        assert answers == [False, False, True, False, True] and host.held[-1] == 0
    restored(nodes, "xy", directory, 5)


def ranks_that_disagree(nodes, directory):
    if comm := nodes.gang("ab"):
        with Checkpointer(comm, directory) as checkpoints:
            checkpoints.save(1, {"good": 1})
            checkpoints.save(2 + comm.rank, {})
            with pytest.raises(CheckpointMismatch, match="the same step"):
                checkpoints.wait()
            checkpoints.save(2, Replicated(np.ones(1 + comm.rank)))
            with pytest.raises(CheckpointMismatch, match="Replicated arrays of ranks 0 and 1"):
                checkpoints.wait()
            with pytest.raises((TypeError, RuntimeError), match="bad is a object"):
                checkpoints.save(2, {"bad": object() if comm.rank else 1})
                checkpoints.wait()
            if comm.rank:
                with pytest.raises(RuntimeError, match="Rank 1 could not save step 2"):
                    checkpoints.wait()
            assert checkpoints.read() == {"good": 1}
        with pytest.raises(ValueError, match="different directories"):
            Checkpointer(comm, directory / str(comm.rank)).due()


def a_rank_that_stays_away(nodes, directory):
    for timeout_s in 0.3, 3600:
        if comm := nodes.gang("ab"):
            checkpoints = Checkpointer(comm, directory, disk=False)
            checkpoints.save(1, {})
            checkpoints.wait()
            checkpoints._saver.group.timeout_s = timeout_s
            if comm.rank == 0:
                checkpoints.save(2, {})
                if timeout_s < 1:
                    with pytest.raises(TimeoutError, match=r"in save\(\). Every rank must"):
                        checkpoints.wait()
            comm.Barrier()
            checkpoints.abandon()
            assert [t.name for t in group.threading.enumerate()] == ["MainThread"]


def one_full_node(nodes, directory):
    """A file size limit on one rank stands for a full tmpfs, and then for a full disk."""
    if comm := nodes.gang("ab"):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        checkpoints = Checkpointer(comm, directory, disk=False)
        checkpoints.save(1, spread_state(1, comm.rank, 2))
        checkpoints.flush()
        checkpoints.save(2, spread_state(2, comm.rank, 2))
        checkpoints.wait()
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        if comm.rank:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        checkpoints.save(3, {"larger": np.ones(1 << 20)})
        with pytest.raises(OSError, match="Step 3 was not saved"):
            checkpoints.wait()
        with pytest.raises(OSError, match=r"Step 2 could not be written .* by rank 1"):
            checkpoints.flush()
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        checkpoints.abandon()
        assert load(directory)["model"]["step"] == 1
    restored(nodes, "b", directory, 2)


def beside_busy_python(nodes, directory):
    """Protection finishes while the caller never lets go of the GIL by itself."""
    if comm := nodes.gang("ab"):
        with Checkpointer(comm, directory, disk=False) as checkpoints:
            checkpoints.save(1, [np.ones(4 << 20)])
            deadline = time.monotonic() + 60
            while checkpoints._saver.busy:
                assert time.monotonic() < deadline
            assert checkpoints.read()[0].all()
        # The wait that it falls back on ends by itself, and also when the message comes.
        ranks, message = (
            group.CheckpointGroup(comm, 30, group.threading.Event()),
            np.zeros(1, np.uint8),
        )
        if comm.rank == 0:
            request = ranks.comm.Irecv(message, 1, 1)
            ranks._block([request])
            assert request
            comm.Barrier()
            while request:
                ranks._block([request])
            assert message[0] == 1
        else:
            comm.Barrier()
            ranks.exchange([(0, message + 1)], [], "a test")


def without_threads(nodes, directory):
    from mpi4py import MPI

    assert MPI.Query_thread() < MPI.THREAD_MULTIPLE
    if comm := nodes.gang("ab"):
        with Checkpointer(comm, directory) as checkpoints:
            checkpoints.save(1, spread_state(1, comm.rank, 2))
            assert load(directory)["model"]["step"] == 1
        # Slow polls must not bring in the wait whose alarm a second thread sends.
        ranks, message = (
            group.CheckpointGroup(comm, 3000, group.threading.Event()),
            np.zeros(1, np.uint8),
        )
        if comm.rank == 0:
            seconds = itertools.count()

            def clock():
                if (now := next(seconds)) == 5:
                    comm.Barrier()
                    comm.Barrier()
                return now

            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(mpi_ranks, "time", SimpleNamespace(monotonic=clock, sleep=time.sleep))
                patch.delattr(group.CheckpointGroup, "_block")
                ranks.exchange([], [(1, message)], "a test")
            assert message[0] == 1
        else:
            comm.Barrier()
            ranks.exchange([(0, message + 1)], [], "a test")
            comm.Barrier()
    restored(nodes, "a", directory, 1)
