"""Run as a script on several ranks, this file saves their bands of one solution."""

import sys

import numpy as np
import pytest

from ranktide.collectives import Communicator
from ranktide.orchestrator.demo.solver import DT, POINTS, STEPS, analytic, solve

from support import ROOT, mpi_run

PARAMS = {"initial": 420.0, "left": 100.0, "right": 260.0, "bottom": 500.0, "top": 180.0}


class Alone:
    """A communicator of one rank that leaves MPI uninitialised in pytest's process."""

    rank, size = 0, 1

    def allreduce(self, x):
        return x


def test_each_step_satisfies_the_implicit_equation():
    after = solve(PARAMS, Alone())
    before = np.concatenate([np.full_like(after[:1], PARAMS["initial"]), after[:-1]])
    walls = ((0, 0), (PARAMS["bottom"], PARAMS["top"]), (PARAMS["left"], PARAMS["right"]))
    u = np.pad(after, ((0, 0), (1, 1), (1, 1)), constant_values=walls)
    neighbours = u[:, :-2, 1:-1] + u[:, 2:, 1:-1] + u[:, 1:-1, :-2] + u[:, 1:-1, 2:]
    laplacian = (neighbours - 4 * after) * (POINTS + 1) ** 2
    np.testing.assert_allclose(after - DT * laplacian, before, rtol=1e-10)


def test_the_solver_converges_to_the_analytic_solution():
    def error_k(points, steps):
        last = solve(PARAMS, Alone(), points, steps, dt=0.1 / steps)[-1]
        return np.sqrt(np.mean((last - analytic(PARAMS, 0.1, points)) ** 2))

    assert error_k(POINTS, STEPS) < 1
    # Half the spacing and a quarter of the time step should leave about a quarter of the error.
    assert error_k(2 * POINTS + 1, 4 * STEPS) < error_k(POINTS, STEPS) / 2


def test_the_analytic_solution_starts_and_ends_as_it_must():
    assert analytic(PARAMS, 1e-4)[4:-4, 4:-4] == pytest.approx(PARAMS["initial"])
    # By symmetry the centre of the steady state is at the mean of the walls.
    assert analytic(PARAMS, 10, points=33)[16, 16] == pytest.approx(260)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_share_the_rows_and_get_the_serial_result(ranks, tmp_path):
    done = mpi_run(ranks, __file__, tmp_path, env={"PYTHONPATH": str(ROOT / "tests")})
    assert done.returncode == 0, done.stderr
    bands = [np.load(tmp_path / f"{rank}.npy") for rank in range(ranks)]
    assert min(band.shape[1] for band in bands) == POINTS // ranks
    np.testing.assert_allclose(np.concatenate(bands, axis=1), solve(PARAMS, Alone()), rtol=1e-12)


if __name__ == "__main__":
    from mpi4py import MPI

    with Communicator(MPI.COMM_WORLD, timeout=60) as comm:
        np.save(f"{sys.argv[1]}/{comm.rank}.npy", solve(PARAMS, comm))
