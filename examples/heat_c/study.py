"""An ensemble of a C solver, read as it runs.

mpicc -O2 heat.c $(ranktide flags --c) -o heat
python study.py --members 8 --ranks 2
"""

from pathlib import Path

from ranktide.orchestrator import Run, command, task, workflow
from ranktide.streams import Fifo, Reader, Writer
from ranktide.workers import context

SOLVER = Path(__file__).resolve().with_name("heat")


@command(timeout="10m")
def simulate(amplitude: float, steps: int, out: Writer) -> None:
    context().execute([SOLVER, amplitude, steps])


@task
def last_peaks(samples: Reader, steps: int) -> dict[int, float]:
    return {
        sample.member: float(sample["u"].max()) for sample in samples if sample["step"] == steps
    }


@workflow
def study(run: Run, members: int = 8, ranks: int = 2, steps: int = 100) -> None:
    """Find how hot each plate is at the end, with no field stored."""
    with run.stream("plates", Fifo(256)) as plates:
        peaks = run.submit(last_peaks, plates.reader, steps)
        amplitudes = range(1, members + 1)
        run.map(simulate.options(ranks=ranks), amplitudes, steps=steps, out=plates.writer)
    for member, peak in sorted(peaks.result().items()):
        print(f"Member {member} peaks at {peak:.6f}")


if __name__ == "__main__":
    study.main()
