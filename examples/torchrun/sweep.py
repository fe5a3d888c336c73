"""Runs train.py, a script written for torchrun, unchanged, for several learning rates.

python sweep.py --ranks 2 --no-gpus
"""

import json
import runpy
import sys
from pathlib import Path

from ranktide.orchestrator import Run, command, task, workflow
from ranktide.workers import context

SCRIPT = Path(__file__).resolve().with_name("train.py")


# The script expects a process to itself.
@task(gpus_per_rank=1, fresh_process=True)
def train_in_task(lr: float) -> dict | None:
    ctx = context()
    out = ctx.directory / "result.json"
    sys.argv = [str(SCRIPT), f"--lr={lr}", f"--out={out}"]
    runpy.run_path(str(SCRIPT), run_name="__main__")
    return json.loads(out.read_text()) if ctx.rank == 0 else None


@command(gpus_per_rank=1)
def train_as_program(lr: float, python: str) -> dict:
    context().execute([python, SCRIPT, f"--lr={lr}", "--out=result.json"])
    return json.loads(Path("result.json").read_text())


@workflow
def sweep(run: Run, members: int = 3, ranks: int = 2, python: str = "") -> None:
    """With --python, the script runs as a program under that interpreter, with its own torch."""
    rates = [0.01 / 3**member for member in range(members)]
    if python:
        results = run.map(train_as_program.options(ranks=ranks), rates, python=python)
    else:
        results = run.map(train_in_task.options(ranks=ranks), rates)
    for lr, result in zip(rates, results, strict=True):
        print(f"lr {lr:.4f} on {result['ranks']} ranks: loss {result['loss']:.8f}")


if __name__ == "__main__":
    sweep.main()
