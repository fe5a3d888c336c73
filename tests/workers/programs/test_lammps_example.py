import csv
import os
import re
import shutil
import subprocess
import sys
from string import Template

import pytest

from support import ROOT

EXAMPLE = ROOT / "examples/lammps"
CELLS, STEPS = 4, 100
SWEEP = [str(EXAMPLE / "sweep.py"), "--members=2", f"--cells={CELLS}", f"--steps={STEPS}"]
COLUMNS = ["Step", "Temp", "PotEng", "KinEng", "TotEng", "Press"]

pytestmark = pytest.mark.skipif(
    not shutil.which("lmp") and os.environ.get("RANKTIDE_TESTBED") != "1",
    reason="needs LAMMPS: apt-get install lammps",
)


def by_mpirun(folder, temperature, ranks):
    deck = Template((EXAMPLE / "melt.template").read_text())
    (folder / "in").write_text(deck.substitute(temperature=temperature, cells=CELLS, steps=STEPS))
    mpirun = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", str(ranks)]
    output = subprocess.check_output(
        [*mpirun, "lmp", "-in", "in"],
        cwd=folder,
        env=os.environ | {"OMPI_MCA_mpi_yield_when_idle": "1"},
        stdin=subprocess.DEVNULL,
        text=True,
        timeout=60,
    )
    return [float(word) for word in re.search(r"(.*)\nLoop time", output)[1].split()]


def check_sweep(folder, ranks):
    with (folder / "runs/sweep/energies.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["Start"] for row in rows] == ["0.5", "4.0"]
    for row in rows:
        direct = by_mpirun(folder, row["Start"], ranks)
        assert [float(row[name]) for name in COLUMNS] == pytest.approx(direct, rel=1e-9)
    # Lone copies of rank 0 would reach nearly the same energies.
    logs = [path.read_text() for path in folder.glob("runs/sweep/tasks/melt/*/log.lammps")]
    assert [re.search(r"on (\d+) procs", log)[1] for log in logs] == [str(ranks)] * 2


@pytest.mark.slow
@pytest.mark.every_mpi
def test_energies_match_mpirun(tmp_path):
    subprocess.run([sys.executable, *SWEEP], cwd=tmp_path, check=True, timeout=120)
    check_sweep(tmp_path, ranks=2)


def test_energies_match_mpirun_across_nodes(testbed, tmp_path):
    # No node has the CPUs for a whole member.
    line = " ".join(["python", *SWEEP, "--ranks=2", "--setup='ulimit -c 0'"])
    job = testbed.sbatch("-N2", "-n2", "--output=log", f"--wrap={line}", cwd=tmp_path)
    assert testbed.wait_for_end(job) == "COMPLETED", (tmp_path / "log").read_text()
    check_sweep(tmp_path, ranks=2)
