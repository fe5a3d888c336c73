import re
import runpy
import subprocess
import sys

import numpy as np
import pytest

from ranktide.orchestrator import Space
from ranktide.streams import open_dataset

from support import ROOT

EXAMPLE = ROOT / "examples" / "surrogate"


def test_the_fin_solver_matches_the_formula_when_it_barely_radiates():
    fin = runpy.run_path(str(EXAMPLE / "fin.py"))
    air, length, cooling, conductivity = fin["AIR_K"], fin["LENGTH_M"], 40, 200
    linear = cooling + 4 * fin["STEFAN_BOLTZMANN"] * air**3
    rate = np.sqrt(2 * linear / fin["THICKNESS_M"] / conductivity)
    to_tip = length * (1 - np.arange(1, fin["PROBES"] + 1) / fin["PROBES"])
    excess = fin["solve"](air + 0.1, conductivity, cooling, heating=0) - air
    assert np.allclose(excess, 0.1 * np.cosh(rate * to_tip) / np.cosh(rate * length), rtol=1e-3)


@pytest.mark.slow(seconds=30)
def test_the_study_trains_predicts_analyses_and_checks(tmp_path):
    flags = "--solved=512", "--members=10000", "--checked=16", "--no-gpus", "--cpus=2"
    argv = [sys.executable, EXAMPLE / "study.py", *flags]
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    dataset = open_dataset(tmp_path / "runs/surrogate/datasets/predictions")
    design = Space(base=(350, 700), b=(0, 1), c=(0, 1), d=(0, 1)).sobol(10000, seed=1)
    assert dataset.parameters["base"].tolist() == [point["base"] for point in design]
    share = np.mean(dataset["kelvins"][:].max(axis=1) > 750)
    assert f"Share of 10,000 designs above 750 K: {share:.4f}" in done.stdout
    # Guessing the mean would be out by more than 100 K.
    assert float(re.search(r"against the solver, in K: (\S+)", done.stdout)[1]) < 25
