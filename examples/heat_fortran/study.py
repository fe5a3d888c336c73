"""An ensemble of a Fortran solver, kept as an HDF5 dataset.

cmake -B build -DRanktide_DIR="$(ranktide flags --cmake-dir)" && cmake --build build
python study.py --members 8 --ranks 2
"""

from pathlib import Path

from ranktide.orchestrator import Run, command, workflow
from ranktide.streams import Writer
from ranktide.workers import context

SOLVER = Path(__file__).resolve().with_name("build") / "heat"


@command(timeout="10m")
def simulate(amplitude: float, steps: int, out: Writer) -> None:
    context().execute([SOLVER, amplitude, steps])


@workflow
def study(run: Run, members: int = 8, ranks: int = 2, steps: int = 100) -> None:
    """Keep every step of each plate, and find how hot it is at the end."""
    with run.stream("plates", keep=True) as plates:
        amplitudes = range(1, members + 1)
        run.map(simulate.options(ranks=ranks), amplitudes, steps=steps, out=plates.writer)
    fields = plates.dataset().to_dask("u")
    for member, peak in enumerate(fields[steps - 1 :: steps].max(axis=(1, 2)).compute()):
        print(f"Member {member} peaks at {peak:.6f}")


if __name__ == "__main__":
    study.main()
