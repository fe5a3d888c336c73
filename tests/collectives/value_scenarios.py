"""Ranks that check the collectives' results."""

import hashlib
import os
import sys
import time

import ml_dtypes
import numpy as np
import pytest
from mpi4py import MPI
from rank_support import RANK, SIZE, WORLD, main, same_everywhere, segments

from ranktide.collectives import CollectiveMismatch, Communicator, acceleration, discovery
from ranktide.collectives.algorithms.calls import Algorithm
from ranktide.collectives.tuning.selection import COLLECTIVES, Tuning

CHUNK_BYTES = 2**17
REFERENCES = {"sum": np.sum, "mean": np.mean, "min": np.min, "max": np.max, "prod": np.prod}
MPI_OPS = {"sum": MPI.SUM, "min": MPI.MIN, "max": MPI.MAX, "prod": MPI.PROD}
INTEGERS = ("i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8")
CASES = [
    *((op, dtype) for op in REFERENCES for dtype in ("f2", ml_dtypes.bfloat16, "f4", "f8", ">f8")),
    *((op, dtype) for op in MPI_OPS for dtype in INTEGERS),
    *((op, dtype) for op in ("sum", "mean", "prod") for dtype in ("c8", "c16")),
    ("min", "?"),
    ("max", "?"),
]


def random_values(rng, shape, dtype):
    if dtype.kind in "iub":
        return np.asarray(rng.integers(-100, 100, shape)).astype(dtype)
    values = np.asarray(rng.uniform(0.5, 1.5, shape))
    return np.asarray(values * (1 + 0.25j) if dtype.kind == "c" else values).astype(dtype)


def laid_out(values, rng):
    """A copy that is contiguous, transposed, strided, reversed or misaligned."""
    kind = rng.integers(8) if values.ndim else 0
    if kind == 1:
        return np.array(values, order="F")
    if kind == 2:
        return values.repeat(2, axis=-1)[..., ::2]
    if kind == 3:
        return values[::-1].copy()[::-1]
    if kind == 4 and values.size:
        odd = np.ndarray(values.shape, values.dtype, bytearray(values.nbytes + 1), 1)
        odd[...] = values
        return odd
    return np.array(values)


def assert_reduced(result, op, everyone):
    dtype, exact = everyone.dtype, everyone.dtype.kind in "iub"
    wide = everyone if exact else everyone.astype("c16" if dtype.kind == "c" else "f8")
    expected = np.asarray(REFERENCES[op](wide, axis=0))
    assert (result.dtype, result.shape) == (dtype, expected.shape)
    if exact:
        assert np.array_equal(result, expected.astype(dtype)), f"{op} {dtype}"
    else:
        # Halves are summed in float32, and so are rounded only once.
        roundings = 1 if dtype.itemsize == 2 else 2 * SIZE
        error = np.abs(result.astype(wide.dtype) - expected)
        allowed = roundings * float(ml_dtypes.finfo(dtype.type).eps) * np.abs(expected)
        assert (error <= allowed).all(), f"{op} {dtype} {result.shape}"


def check_case(comm, rng, op, dtype, shape, digest):
    """`rng` is the same on all ranks, but each lays its arrays out in its own way."""
    own_rng, me, size = (
        np.random.default_rng([rng.integers(2**32), comm.rank]),
        comm.rank,
        comm.size,
    )

    def maybe_out(result_shape):
        return laid_out(np.zeros(result_shape, dtype), own_rng) if own_rng.random() < 0.5 else None

    if own_rng.random() < 0.03:
        time.sleep(0.002)
    everyone = random_values(rng, (size, *shape), dtype)
    mine = everyone[me, ...]
    x = laid_out(mine, own_rng)
    assert comm.allreduce(x, op) is x
    assert_reduced(x, op, everyone)
    digest.update(x.tobytes())
    # Open MPI saturates some sums of narrow integers, and has been wrong about unsigned order.
    if op in MPI_OPS and dtype.str[1:] in ("i4", "i8", "f4", "f8", "c8") and dtype.isnative:
        if x.size and rng.random() < 0.4:
            request = comm.mpi.Iallreduce(MPI.IN_PLACE, theirs := np.array(mine), MPI_OPS[op])
            discovery.finish(request, 60)
            np.testing.assert_allclose(x, theirs, rtol=0 if dtype.kind == "i" else 1e-5)

    root = int(rng.integers(size))
    assert np.array_equal(comm.broadcast(laid_out(mine, own_rng), root), everyone[root])
    gathered = comm.allgather(laid_out(mine, own_rng), out=maybe_out(everyone.shape))
    assert gathered.dtype == dtype and np.array_equal(gathered, everyone)

    if shape and shape[0] > 50:
        shape = (shape[0] // size, *shape[1:])
    table = random_values(rng, (size, size, *shape), dtype)
    rows = laid_out(table[me], own_rng)
    assert_reduced(comm.reduce_scatter(rows, op, out=maybe_out(shape)), op, table[:, me])
    assert np.array_equal(rows, table[me])
    out = rows if own_rng.random() < 0.3 else maybe_out(rows.shape)
    assert np.array_equal(comm.alltoall(rows, out=out), table[:, me])


def check_against_numpy(comm, cases=CASES):
    rng, digest = np.random.default_rng(7), hashlib.sha256()
    for number, (op, dtype) in enumerate(cases):
        dtype = np.dtype(dtype)
        chunk = CHUNK_BYTES // dtype.itemsize
        shapes = [[(), (0,), (3, 0), (5, 7), (3,)][number % 5], (int(rng.integers(500, 20000)),)]
        shapes += {1: [(7 * chunk + 5,)], 5: [(chunk,)], 7: [(chunk + 1, 2)]}.get(number % 11, [])
        for shape in shapes:
            check_case(comm, rng, op, dtype, shape, digest)
    assert len(set(comm.mpi.allgather(digest.hexdigest()))) == 1
    return digest.hexdigest()


def values():
    hosts = WORLD.allgather(discovery.node_identity()[0])
    with Communicator(WORLD, timeout=60, _selection=Tuning(CHUNK_BYTES)) as comm:
        assert (comm.mpi, comm.rank, comm.size) == (WORLD, RANK, SIZE)
        assert [{hosts[r] for r in node} for node in comm.nodes] == [
            {h} for h in dict.fromkeys(hosts)
        ]
        digest = check_against_numpy(comm)
        if SIZE == 2:  # Two ranks have an algorithm of their own.
            table = np.random.default_rng(0).integers(256, size=(2, 2, 2**22 + 37), dtype="u1")
            assert np.array_equal(comm.alltoall(table[RANK]), table[:, RANK])
            assert np.array_equal(comm.allgather(table[RANK, 0]), table[:, 0])
        assert len(segments()) == (hosts.count(hosts[RANK]) > 1)
        for slow in range(SIZE):
            time.sleep(0.01 if slow == RANK else 0)
            arrived = time.monotonic()
            comm.barrier()
            left = time.monotonic()
            assert left >= max(WORLD.allgather(arrived))
    assert not segments()
    if RANK == 0:
        print(digest, "native" if acceleration.available else "numpy", *hosts)


def subcommunicators():
    halves = WORLD.Split(RANK % 2, -RANK)
    with Communicator(halves, timeout=60) as half, Communicator(WORLD, timeout=60) as whole:
        assert half.rank == halves.rank
        for comm in (half, whole, half):
            check_against_numpy(comm, CASES[:3])


def through_the_library():
    always = Tuning(CHUNK_BYTES, {name: [(0, 2**62)] for name in COLLECTIVES})
    with Communicator(WORLD, timeout=60, _selection=always) as comm:
        assert comm._plan("allreduce", np.dtype("f4"), (9,), "mean").algorithm is Algorithm.LIBRARY
        check_against_numpy(comm, CASES[:12])


def awkward_sequences():
    always = Tuning(CHUNK_BYTES, {"allreduce": [(0, 2**62)]})
    with Communicator(WORLD, timeout=60, _selection=always) as comm:
        for dtype in INTEGERS[:4]:
            assert (
                comm._plan("allreduce", np.dtype(dtype), (9,), "sum").algorithm
                is not Algorithm.LIBRARY
            )
    with Communicator(WORLD, timeout=60) as comm:
        comm.allreduce(np.ones(8), compress="bf16")
        assert (comm.allreduce(np.ones(8) if RANK else np.ones(16)[::2]) == SIZE).all()
        strided = np.ones(16)[::2]
        if RANK:
            WORLD.Barrier()
        handles = [comm.iallreduce(strided), comm.iallreduce(strided)]
        if not RANK:
            WORLD.Barrier()
        assert (handles[1].wait() == SIZE**2).all()
    with pytest.raises(RuntimeError, match="is closed"):
        comm.iallreduce(strided)


def built_in_library_routes():
    table = np.random.default_rng(0).integers(256, size=(SIZE, SIZE, 2**23 + 3), dtype="u1")
    with Communicator(WORLD, timeout=60) as comm:
        for name in ("alltoall", "allgather" if len(comm.nodes) == 1 else "broadcast"):
            assert comm._plan(name, table.dtype, table[0].shape).algorithm is Algorithm.LIBRARY
            assert comm._plan(name, table.dtype, (SIZE, 8)).algorithm is not Algorithm.LIBRARY
            with pytest.raises(CollectiveMismatch):
                getattr(comm, name)(table[RANK, :, RANK:].copy())
        assert np.array_equal(comm.alltoall(table[RANK]), table[:, RANK])
        assert np.array_equal(comm.allgather(table[RANK]), table)
        assert np.array_equal(comm.broadcast(table[RANK].copy(), 1), table[1])


def routes():
    """Print the sizes of allgather that go to the library."""
    with Communicator(WORLD, timeout=60) as comm:
        calls = {size: comm._plan("allgather", np.dtype("u1"), (size,)) for size in (8, 512, 4096)}
    if RANK == 0:
        print([size for size, call in calls.items() if call.algorithm is Algorithm.LIBRARY])


def numa_level():
    """Adding within domains first gives 2 here, and adding in the order of the ranks gives 1."""
    x = np.full(100_000, [1e8, 1, -1e8, 1][RANK], "f4")
    with Communicator(WORLD, timeout=60) as comm:
        assert set(comm.allreduce(x)) == {2}


def shared_arrays():
    with Communicator(WORLD, timeout=60) as comm:
        before, total = len(segments()), SIZE * (SIZE + 1) // 2
        first, second = comm.empty((3, 40_001), "f4"), comm.empty(120_003, np.float32)
        shared = len(comm.nodes) == 1 and SIZE > 1 and acceleration.available
        assert len(segments()) == before + 2 * shared
        assert comm.empty((0, 2), "bfloat16").shape == (0, 2)
        ramp = np.arange(40_001, dtype="f4")
        for mine, others in [
            (first[1], first[1]),
            (first[0], first[2]),
            (first[0], second[:40_001]),
            (np.empty(40_001, "f4"), first[0]),
            (first[0], np.empty(40_001, "f4")),
        ]:
            for _ in range(2):
                first[...] = second[...] = -1
                x = others if RANK else mine
                x[...] = ramp * (RANK + 1)
                assert np.array_equal(comm.allreduce(x), ramp * total)
                x[...] = -1
                assert (first == -1).all() and (second == -1).all()
        if shared:
            barriers = comm._hierarchy.native_board.barriers
            comm.allreduce(second)
            assert comm._hierarchy.native_board.barriers == barriers + 2, "it was staged"
    assert (first == -1).all()
    del first, second, mine, others, x
    assert not segments()


def compression():
    rng = np.random.default_rng(3)
    everyone = rng.standard_normal((SIZE, 300_001)).astype("f4")
    special = [5, 70_000, 200_000, 250_000]
    everyone[-1, special] = np.nan, np.inf, -np.inf, np.inf
    everyone[0, special[-1]] = -np.inf
    with np.errstate(invalid="ignore"):
        exact = everyone.mean(axis=0, dtype="f8")
    finite = np.isfinite(exact)

    def error_of(x):
        return np.linalg.norm(x[finite] - exact[finite]) / np.linalg.norm(exact[finite])

    with Communicator(WORLD, timeout=60, _selection=Tuning(CHUNK_BYTES)) as comm:
        for compress, most in (("bf16", 0.004), ("int8", 0.015)):
            for dtype in ("f2", "f8", "f4"):
                x = comm.allreduce(everyone[RANK].astype(dtype), "mean", compress)
                assert most / 10 < error_of(x) < most, error_of(x)
                np.testing.assert_array_equal(x[special], [np.nan, np.inf, -np.inf, np.nan])
                assert np.array_equal(np.isfinite(x), finite) and same_everywhere(x.tobytes())
            # With feedback the errors of successive calls cancel, and without it they repeat.
            residual = np.zeros(len(x), "f4")
            mine = np.where(finite, everyone[RANK], 0)
            results = [
                comm.allreduce(mine.copy(), "mean", compress, residual=residual) for _ in range(10)
            ]
            assert error_of(np.mean(results, axis=0)) < error_of(x) / 5
            assert residual.any()
            comm.allreduce(everyone[RANK].copy(), "mean", compress, residual=residual)
            assert not residual.any(), "an overflowed step was carried forward"
            comm.allreduce(mine * 1e30, "mean", compress, residual=residual)
            after_spike = comm.allreduce(mine.copy(), "mean", compress, residual=residual)
            assert error_of(after_spike) < most


def in_flight():
    usual_s = sys.getswitchinterval()
    with Communicator(WORLD, timeout=60) as comm:
        lengths = (3, 400_000, 0, 5000, 300_000)
        comm.allreduce(np.ones(3))
        if RANK == 0:
            xs = [np.full(length, RANK + index, "f8") for index, length in enumerate(lengths)]
            handles = [comm.iallreduce(x) for x in xs]
            assert not any(handle.done() for handle in handles), "the others have not begun"
        WORLD.Barrier()
        if RANK != 0:
            xs = [np.full(length, RANK + index, "f8") for index, length in enumerate(lengths)]
            handles = [comm.iallreduce(x) for x in xs]
        if RANK % 2 == 0:
            deadline = time.monotonic() + 60
            while not handles[-1].done():  # Pure Python, which makes no call that could help.
                assert time.monotonic() < deadline
        assert comm.allreduce(np.ones(3)).tolist() == [SIZE] * 3
        for index in reversed(range(len(xs))):
            assert handles[index].wait() is xs[index]
            assert (xs[index] == sum(range(SIZE)) + SIZE * index).all()
        comm.iallreduce(last := np.ones((500, 400))[:, ::2])
    assert (last == SIZE).all(), "closing did not finish it"
    assert sys.getswitchinterval() == pytest.approx(usual_s)


def above_2_gib():
    length = 2**31 + 4099
    with Communicator(WORLD, timeout=150) as comm:
        x, marks = np.ones(length, "u1"), [0, 2**31 - 1, 2**31, length - 1]
        x[marks] = RANK + 2
        assert comm.allreduce(x)[marks].tolist() == [5] * 4
        assert np.count_nonzero(x[:-1] != 2) == 3
        x[marks] = RANK + 7
        assert comm.broadcast(x, root=1)[marks].tolist() == [8] * 4
        rows = x[:-1].reshape(2, -1)
        rows[:, -1] = 10 * RANK + np.arange(2)
        out = comm.alltoall(rows)
        assert out[:, -1].tolist() == [RANK, 10 + RANK]
        assert comm.reduce_scatter(rows, out=out[0])[-1] == 10 + 2 * RANK
        assert comm.allgather(rows[0], out=out)[:, -1].tolist() == [0, 10]


def many_small_operations():
    """Every value depends on the step and the rank, so stale or early data shows."""
    steps = int(os.environ["STEPS"])
    rng, delays = np.random.default_rng(1), np.random.default_rng([2, RANK]).random(steps)
    lengths = rng.choice([0, 1, 2, 4, 5, 8, 9, 33, 600, 3000], steps, p=[0.12] * 8 + [0.03, 0.01])
    kinds, ranks = rng.integers(8, size=steps).tolist(), np.arange(SIZE)[:, None]
    ramps = {
        (length, wide): np.arange(length, dtype="i8" if wide else "f4")
        for length in set(lengths.tolist())
        for wide in (0, 1)
    }
    with Communicator(WORLD, timeout=60) as comm:
        for step, (kind, length, delay) in enumerate(
            zip(kinds, lengths.tolist(), delays, strict=True)
        ):
            if delay < 0.002:
                time.sleep(delay / 2)
            elif delay < 0.1:
                sum(range(int(delay * 5000)))
            base = ramps[length, step % 2] + step % 4096
            x = base + RANK
            if kind < 2:
                result, expected = comm.allreduce(x), base * SIZE + SIZE * (SIZE - 1) // 2
            elif kind == 2:
                result, expected = comm.allreduce(x, "max"), base + (SIZE - 1)
            elif kind == 3:
                result, expected = comm.broadcast(x, step % SIZE), base + step % SIZE
            elif kind == 4:
                result, expected = comm.allgather(x), base + ranks
            elif kind == 5:
                result, expected = comm.reduce_scatter(x + ranks, "min"), x
            elif kind == 6:
                result, expected = comm.alltoall(x + 10 * ranks), base + ranks + 10 * RANK
            else:
                comm.barrier()
                continue
            assert (result == expected).all(), (step, kind, length)


if __name__ == "__main__":
    main(globals())
