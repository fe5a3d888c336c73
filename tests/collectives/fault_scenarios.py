"""Ranks that disagree, come late, leave, lack room or are killed."""

import os
import resource
import signal
import sys
import time
import warnings

import numpy as np
import pytest
import value_scenarios
from mpi4py import MPI
from rank_support import RANK, SIZE, WORLD, main, segments
from value_scenarios import CASES, check_against_numpy

from ranktide.collectives import CollectiveMismatch, CollectiveTimeout, Communicator, discovery
from ranktide.collectives.algorithms import call_check


def mismatches():
    odd = RANK == SIZE - 1
    with Communicator(WORLD, timeout=60) as comm:
        x = np.ones(6, "f4")
        comm.allreduce(np.zeros(6, "f4"))  # From now on, such calls take the quickest path.
        for odd_call, named in [
            (lambda: comm.allreduce(x, "max"), "op=max"),
            (lambda: comm.allreduce(x.view("i4")), "int32"),
            (lambda: comm.allreduce(x[:0]), r"shape \(0,\)"),
            (lambda: comm.allreduce(np.ones(10**6, "f4")), "1000000"),
            (lambda: comm.broadcast(x), "broadcast"),
            (comm.barrier, "barrier"),
            (lambda: comm.allgather(x), "allgather"),
            (lambda: comm.alltoall(np.ones((SIZE, 2))), "alltoall"),
            (lambda: comm.reduce_scatter(np.ones((SIZE, 2))), "reduce_scatter"),
            (lambda: comm.allreduce(x, compress="int8"), "compress=int8"),
            (lambda: comm.iallreduce(x[:5]).wait(), r"shape \(5,\)"),
            (lambda: comm.empty(6), "empty"),
        ]:
            with pytest.raises(CollectiveMismatch, match=f"rank {SIZE - 1} on .* called .*{named}"):
                odd_call() if odd else comm.allreduce(x)
        with pytest.raises(CollectiveMismatch, match=r"root=0.*root=1"):
            comm.broadcast(x, root=int(odd))
        for bad_call, error, message in [
            (lambda: comm.allreduce([1.0]), TypeError, "not on list"),
            (lambda: comm.allreduce(x, "median"), ValueError, "choose from"),
            (lambda: comm.allreduce(np.ones(2, int), "mean"), TypeError, "mean of int64"),
            (lambda: comm.allreduce(np.frombuffer(bytes(8))), ValueError, "read-only"),
            (lambda: comm.broadcast(np.array([None])), TypeError, "Python objects"),
            (lambda: comm.broadcast(x, root=SIZE), ValueError, "root must be"),
            (lambda: comm.allreduce(x, compress="zip"), ValueError, "choose bf16"),
            (lambda: comm.allreduce(x, "max", "int8"), ValueError, "Only the sum or mean"),
            (lambda: comm.allreduce(x, "sum", "int8", residual=x), ValueError, "separate"),
            (lambda: comm.allreduce(np.ma.array(x)), TypeError, "mask"),
            (lambda: comm.alltoall(np.ones(SIZE + 1)), ValueError, "one row for each"),
            (lambda: comm.allgather(x, out=np.ones((SIZE, 6))), ValueError, "out must be float32"),
            (lambda: comm.empty(-1), ValueError, "negative"),
        ]:
            expected = (error, message) if odd else (CollectiveMismatch, "refused")
            with pytest.raises(expected[0], match=expected[1]):
                bad_call() if odd else comm.allreduce(x)
        comm.iallreduce(x[: 1 + odd])
        with pytest.raises(CollectiveMismatch, match=r"shape \(2,\)"):
            comm.barrier()  # The error that nobody waited for.
        assert comm.allreduce(x).tolist() == [SIZE] * 6
        with np.errstate(all="raise"):
            assert np.isinf(comm.allreduce(np.full(3, 3e38, "f4"))).all()
    with pytest.raises(RuntimeError, match="is closed"):
        comm.barrier()


def late_rank():
    """Most ranks wait for it only through others, and must name it all the same."""
    comm = Communicator(WORLD, timeout=60)
    comm._hierarchy.watch.timeout_s = 1
    WORLD.Barrier()
    if RANK != SIZE - 1:
        cpu_s = time.process_time()
        with pytest.raises(CollectiveTimeout, match=rf"1 s for rank {SIZE - 1} on \w+\. Every"):
            comm.allreduce(np.ones(4))
        assert time.process_time() - cpu_s < 0.5, "the wait never slept"
        with pytest.raises(RuntimeError, match=r"stopped in allreduce.* by CollectiveTimeout"):
            comm.barrier()
    discovery.finish(WORLD.Ibarrier(), 60)


def late_to_create():
    if RANK == 0:
        with pytest.raises(CollectiveTimeout, match="to create the Communicator"):
            Communicator(WORLD, timeout=0.05)
        print("gave up", flush=True)
        WORLD.Abort(3)
    signal.pause()


def early_close():
    """Whichever rank closes, the rest hear of it long before the timeout."""
    for leaver in range(SIZE):
        with Communicator(WORLD, timeout=600) as comm:
            comm.allreduce(np.ones(9000))
            if leaver != RANK:
                with pytest.raises(CollectiveMismatch, match=f"closed by rank {leaver} on"):
                    comm.allreduce(np.ones(8000 * (1 + leaver % 2)))
    discovery.finish(WORLD.Ibarrier(), 60)
    call_check.free_closed(patience_s=60)
    assert not call_check._closing


def working_long_after_the_last_collective():
    for worker in (0, SIZE - 1):
        with Communicator(WORLD, timeout=60) as comm:
            comm.allreduce(np.ones(10**6))
            comm._hierarchy.watch.timeout_s = 0.05
            time.sleep(0.3 if worker == RANK else 0)


def early_end():
    """Rank 1 never closes its communicator: its program just ends."""
    global kept
    kept = Communicator(WORLD, timeout=600)
    if RANK == 0:
        with pytest.raises(CollectiveMismatch, match="closed by rank 1"):
            kept.barrier()
        print("passed")
    if os.environ.get("FINALIZE"):
        MPI.Finalize()
    sys.exit()


def error_with_work_in_flight():
    with pytest.raises(ZeroDivisionError), Communicator(WORLD, timeout=600) as comm:
        if RANK == 0:
            comm.iallreduce(np.ones(4))
        else:
            WORLD.Barrier()
        raise ZeroDivisionError
    if RANK == 0:
        WORLD.Barrier()


def interrupted():
    comm = Communicator(WORLD, timeout=60)
    if RANK == 0:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        watch = comm._session.hierarchy.watch
        progress = watch.progress

        def arm():  # From the first nap, so that the signal finds the rank waiting under any load.
            watch.progress = progress
            signal.setitimer(signal.ITIMER_REAL, 0.05)

        watch.progress = arm
        with pytest.raises(KeyboardInterrupt):
            comm.allreduce(np.ones(4))
    WORLD.Barrier()
    if RANK == 1:
        with pytest.raises(CollectiveMismatch, match="closed by rank 0"):
            # Rank 0 had handed in its part, so the first call may still give the true sum.
            assert (comm.allreduce(np.ones(4)) == 2).all()
            comm.barrier()


def no_interrupt_is_swallowed():
    with Communicator(WORLD, timeout=60) as comm:
        node = comm._session.hierarchy._node
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(100):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.001)
                deadline = time.monotonic() + 5
                while time.monotonic() < deadline:
                    node.listen(0)


def pending_message():
    """Rank 1 arrives only once MPI has moved a message that rank 0 began before waiting."""
    with Communicator(WORLD, timeout=20) as comm:
        if RANK == 0:
            request = WORLD.Irecv(received := np.zeros(10**6), 1)
            comm.barrier()
            request.Wait()
            assert received.all()
        else:
            WORLD.Ssend(np.ones(10**6), 0)
            comm.barrier()


def no_room():
    """The first node's segment cannot be reserved. Any other node's can."""
    if RANK == 0:
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
    with warnings.catch_warnings(record=True) as caught:
        comm = Communicator(WORLD, timeout=60)
    assert ["slower path" in str(warning.message) for warning in caught] == [True] * (RANK == 0)
    assert len(segments()) == (discovery.node_identity()[0] != "a")
    with comm:
        check_against_numpy(comm, CASES[:4])


def no_room_for_an_array():
    with Communicator(WORLD, timeout=60) as comm:
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
        with warnings.catch_warnings(record=True) as caught:
            x = comm.empty(10**6)
        assert ["no room" in str(warning.message) for warning in caught] == [True] * (RANK == 0)
        x[...] = 1
        assert (comm.allreduce(x) == SIZE).all()


def killed():
    with Communicator(WORLD, timeout=60) as comm:
        x = comm.empty(10**6)
        if RANK == 0:
            print(*segments(), flush=True)
        comm.allreduce(x)
        comm.barrier()
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(vars(value_scenarios) | globals())
