"""What `submit` writes, and what it refuses, before Slurm is involved."""

import sys

import pytest
from cli_rig import STUDY, Desk

DRY = ("submit", "study.py", "--dry-run")


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


def test_a_dry_run_prints_the_script_and_neither_runs_nor_writes_anything(desk):
    (desk.home / "north.toml").write_text('directives = ["-A site"]\nsetup = "module load x"')
    options = ["--profile", "north", "-A", "mine", "--nodes", "4", "--time", "2:00:00"]
    lines = desk.ranktide(*DRY, *options, "--", "--count", "9").stdout.splitlines()
    wanted = ["account=mine", "nodes=4", "time=2:00:00", f"output={desk.run}/job.log"]
    assert {f"#SBATCH --{option}" for option in wanted} <= set(lines)
    assert lines[-2:] == [
        "module load x",
        f"exec {sys.executable} -u {desk.home}/study.py --count 9",
    ]
    assert sorted(path.name for path in desk.home.iterdir()) == ["north.toml", "study.py"]


def test_pools_become_components(desk):
    pools = ["--pool", "cpu:nodes=2, partition=a,b", "--pool", "gpu:gpus_per_node=4,mem=8G"]
    first, second = desk.ranktide(*DRY, *pools).stdout.split("#SBATCH hetjob")
    assert "--nodes=2" in first and "--partition=a,b" in first
    assert "--gres=gpu:4" in second and "--mem=8G" in second and "POOLS=cpu,gpu" in second


@pytest.mark.parametrize(
    ("source", "words", "folder", "ending"),
    [
        (STUDY, ["--run-dir", "a"], "a", "study.py --run-dir={home}/a"),
        (STUDY, ["--", "--run-dir=b"], "b", "study.py --run-dir=b"),
        ("\ufeff" + STUDY.replace("\n", "\r\n"), [], "runs/study", "study.py"),
        (STUDY + "@workflow\ndef unused(run): pass", [], "runs/study", "study.py"),
        ("from x import workflow as w\n@w\ndef s(r): pass\ns.main()", [], "runs/s", "study.py"),
        ("with Run('here') as run: pass", [], "here", "study.py"),
        ("with Run(folder) as run: pass", ["--run-dir", "c"], "c", "study.py"),
        (STUDY.replace("count: int", "count: Own"), ["--", "-x"], "runs/study", "study.py -x"),
    ],
    ids=["before", "after", "windows", "unused", "alias", "literal", "computed", "own-type"],
)
def test_the_run_folder_is_found(desk, source, words, folder, ending):
    (desk.home / "study.py").write_bytes(source.encode())
    script = desk.ranktide(*DRY, *words).stdout
    assert f"--output={desk.home / folder}/job.log\n" in script
    assert script.endswith(ending.format(home=desk.home) + "\n")


@pytest.mark.parametrize(
    ("source", "words", "complaint"),
    [
        ("from elsewhere import study\nstudy.main()", [], "with --run-dir"),
        (STUDY.replace("study.main()", "pass"), [], "never starts its workflow"),
        (STUDY + "def (", [], "not valid Python"),
        (STUDY.replace("run: Run,", "run: Run, size: int,"), [], "needs --size"),
        (STUDY, ["--run-dir", "a", "--", "--run-dir", "b"], "given twice"),
        (STUDY, ["--", "--cuont", "3"], "Did you mean --count?"),
        (STUDY, ["--", "--count", "1e3"], "a whole number, not '1e3'"),
        (STUDY, ["--time", "2h"], "not a Slurm time"),
        (STUDY, ["--pool", "a:gpus=1"], "Did you mean gpus-per-node?"),
        (STUDY, ["--job-name", "a\nb"], "--job-name cannot hold a line break"),
        (STUDY, ["--python", "/no/\x1b[2Jpython"], r"/no/\x1b[2Jpython is no program"),
        (STUDY, ["--profile", "broken"], "The setup of"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_mistakes_are_refused_in_one_line(desk, source, words, complaint):
    (desk.home / "study.py").write_text(source)
    (desk.home / "broken.toml").write_text('setup = "if true; then"')
    assert complaint in desk.refusal("submit", "study.py", *words)
    assert not (desk.home / "runs").exists()


def test_options_that_exclude_each_other_are_a_usage_error(desk):
    assert "exclude each other" in desk.refusal("doctor", "--json", "--print-profile", expect=2)


def test_a_workflows_flag_before_the_dashes_is_explained(desk):
    assert "go after --" in desk.refusal(*DRY, "--members", "3", expect=2)
