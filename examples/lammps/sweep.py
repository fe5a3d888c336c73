"""A temperature sweep of a Lennard-Jones melt, on an unchanged LAMMPS.

apt-get install lammps
python sweep.py --members 8 --ranks 2
"""

import csv
from pathlib import Path
from string import Template

import numpy as np

from ranktide.orchestrator import Run, command, workflow
from ranktide.workers import context

TEMPLATE = Path(__file__).resolve().with_name("melt.template")


def read_thermo(output: Path) -> dict[str, np.ndarray]:
    """The columns of the table that LAMMPS prints during a run."""
    lines = [line.split() for line in output.read_text().splitlines()]
    header = next(n for n, words in enumerate(lines) if words[:1] == ["Step"])
    end = next(n for n, words in enumerate(lines) if words[:2] == ["Loop", "time"])
    rows = [words for words in lines[header + 1 : end] if words and words[0].isdigit()]
    return dict(zip(lines[header], np.array(rows, float).T, strict=True))


@command(timeout="10m")
def melt(temperature: float, cells: int, steps: int, setup: str) -> dict[str, float]:
    deck = Template(TEMPLATE.read_text())
    Path("in.melt").write_text(deck.substitute(temperature=temperature, cells=cells, steps=steps))
    done = context().execute(["lmp", "-in", "in.melt"], setup=setup)
    return {name: float(column[-1]) for name, column in read_thermo(done.stdout).items()}


@workflow
def sweep(
    run: Run,
    members: int = 8,
    coldest: float = 0.5,
    hottest: float = 4.0,
    ranks: int = 2,
    cells: int = 6,
    steps: int = 500,
    setup: str = "",
) -> None:
    """Melt a crystal from several temperatures. On a cluster, add --setup "module load lammps"."""
    temperatures = np.linspace(coldest, hottest, members).tolist()
    ends = run.map(melt.options(ranks=ranks), temperatures, cells=cells, steps=steps, setup=setup)
    rows = [{"Start": start} | end for start, end in zip(temperatures, ends, strict=True)]

    table = run.directory / "energies.csv"
    with table.open("w", newline="") as file:
        writer = csv.DictWriter(
            file, ["Start", "Step", "Temp", "PotEng", "KinEng", "TotEng", "Press"]
        )
        writer.writeheader()
        writer.writerows(rows)
    for row in rows:
        print("From T = {Start:.2f} to T = {Temp:.3f}, potential energy {PotEng:.4f}".format(**row))
    print(f"The table is in {table}")


if __name__ == "__main__":
    sweep.main()
