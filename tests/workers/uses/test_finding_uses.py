import dataclasses
import functools
import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ranktide.common.run_folder import RunFolder
from ranktide.orchestrator.keys.inputs import InputLog, Inputs
from ranktide.orchestrator.resume.change_policy import ChangePolicy
from ranktide.orchestrator.resume.journal import Journal
from ranktide.orchestrator.resume.journal_reader import JournalReader
from ranktide.orchestrator.resume.uses import large_files
from ranktide.workers.uses.arguments import data_files_named_by, existing, texts_in
from ranktide.workers.uses.caches import CacheDetector
from ranktide.workers.uses.exclusions import Exclusions
from ranktide.workers.uses.files import LARGE_BYTES
from ranktide.workers.uses.programs import CommandScanner


@dataclasses.dataclass(slots=True)
class Case:
    mesh: object


@dataclasses.dataclass
class Remote:
    cached_as: str

    def __fspath__(self):
        raise NotImplementedError


def cyclic():
    value = ["mesh"]
    value.append(value)
    return value


@pytest.mark.parametrize(
    "value",
    [
        Path("mesh"),
        {"a": [(1.0, {"b": "mesh"})]},
        {Path("mesh"): 1},
        frozenset({"mesh"}),
        Case(Case(Path("mesh"))),
        np.array(["mesh"]),
        np.array([Path("mesh")], dtype=object),
        pd.DataFrame({"x": [1.0], "file": ["mesh"]}),
        functools.partial(open, file="mesh"),
        np.array([(1.0, "mesh")], dtype=[("x", float), ("file", "U8")]),
        Remote("mesh"),
        cyclic(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_name_is_found_at_any_depth(value):
    assert "mesh" in texts_in(value)


@pytest.mark.parametrize("others", [0, 1000])
def test_texts_that_cannot_be_paths_are_passed_over(tmp_path, others):
    (tmp_path / "mesh").touch()
    texts = {"mesh", str(tmp_path / "mesh"), "", "a\0b", "x" * 5000, "y" * 300, "\ud800"}
    found = existing(texts | set(map(str, range(others))), str(tmp_path))
    assert sorted(found) == [str(tmp_path / "mesh"), "mesh"]


FORCING = Path("forcing.nc")


def helper():
    return FORCING, "notes.txt"


def test_files_that_compiled_code_opens_are_found_by_their_names_in_the_code():
    found = data_files_named_by(lambda: (helper(), "grid.msh"))
    assert found == {"forcing.nc", "grid.msh"}


@pytest.mark.parametrize(
    "line",
    [
        "{tools}/solver -v",
        'exec "{tools}/solver" "$@"',
        "$TOOLS/solver",
        'HOME_OF="{tools}"\nsrun ${{HOME_OF}}/solver',
        'DIR=$(dirname "$0")\n"$DIR/solver"',
        '"$(dirname "$0")/solver"',
        'cd "$(dirname "$0")" && ./solver',
        "time solver | tee log",
        "cd {tools}\ncd ..\ncd tools; ./solver",
        'PATH="$(cd "$(dirname "${{BASH_SOURCE[0]}}")" && pwd):$PATH"\nsolver',
        '"${{SOLVER:-{tools}/solver}}"',
        'export PATH=`dirname $(readlink -f "$0")`; solver',
    ],
)
def test_a_script_leads_to_the_programs_that_it_names(tmp_path, line):
    (tools := tmp_path / "tools").mkdir()
    for name in ("solver", "unused", "output"):
        (tools / name).write_text("#!/bin/sh\n")
        (tools / name).chmod(0o755)
    text = f"#!/bin/sh\n# not {tools}/unused\n{line.format(tools=tools)} > {tools}/output\n"
    (tools / "run.sh").write_text(text)
    path = f"{tools}:/usr/bin" if "time" in line else "/usr/bin"
    command = CommandScanner(str(tmp_path), {"TOOLS": str(tools), "PATH": path})
    named = command.files(["/bin/sh", "tools/run.sh"])
    found = {os.path.normpath(name) for kind, name, _ in named if kind != "variable"}
    assert found == {str(tools / "run.sh"), str(tools / "solver")}


@pytest.mark.parametrize(
    ("script", "text"),
    [
        ("run.sh", "echo $FIRST ${SECOND:-1} $GIVEN $1; PATH=$PATH:/opt # $THIRD"),
        ("run.py", "os.environ['FIRST'], os.getenv('SECOND', 1), os.environ.get('GIVEN')"),
    ],
)
def test_a_script_reads_variables_by_name_too(tmp_path, script, text):
    (tmp_path / script).write_text(text)
    named = CommandScanner(str(tmp_path), os.environ | {"GIVEN": "1"}).files(
        ["/usr/bin/env", script]
    )
    assert [name for kind, name, _ in named if kind == "variable"] == ["FIRST", "SECOND"]


@pytest.mark.parametrize("arguments", [["-m", "model.main"], ["bin/run.py"]])
def test_a_python_program_leads_to_the_modules_of_its_packages(tmp_path, arguments):
    sources = {
        "bin/run.py": "import model.main",
        "model/__init__.py": "",
        "model/main.py": "from model.physics import heat",
        "model/physics/heat.py": "from ..constants import K",
        "model/constants.py": "K = float(open('k.txt').read())",
        "model/unused.py": "",
        "k.txt": "1",
    }
    for name, text in sources.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    named = CommandScanner(str(tmp_path), {"PYTHONPATH": "."}).files([sys.executable, *arguments])
    found = {os.path.relpath(name, tmp_path) for _, name, _ in named}
    assert found | {"bin/run.py"} == sources.keys() - {"model/unused.py"}


def test_a_program_is_found_once_it_has_been_installed(tmp_path):
    def found():
        command = CommandScanner("/", {"PATH": str(tmp_path)})
        return [named.name for named in command.files(["/bin/bash", "-ec", "cd /; solver"])]

    os.utime(tmp_path, (0, 0))
    assert found() == []
    (tmp_path / "solver").touch(0o755)
    assert found() == [str(tmp_path / "solver")]


def test_looking_for_caches_runs_none_of_the_users_code():
    class Proxy:
        __slots__ = ()

        def __getattr__(self, name):
            raise RuntimeError("nothing is bound yet")

    proxy, loaded, caches = Proxy(), {}, CacheDetector()

    def load():
        caches.watch([sys._getframe()])
        loaded["mesh"] = proxy

    load()
    assert list(caches.end_call()) == [load.__code__]


def test_what_differs_in_each_job_is_left_out(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "481516")
    monkeypatch.setenv("TMPDIR", "/local/own")
    monkeypatch.setenv("MPLCONFIGDIR", "/home/me/study/mpl")
    exclusions = Exclusions("/home/me/study", Path("/home/me/study/runs/a"))
    left_out = ["/usr/lib/libm.so.6", "/etc/hosts", "/home/me/study/runs/a/status.json"]
    left_out += ["/home/me/study/mpl/fontlist.json", "/scratch/numba/f-1.py311.nbi"]
    counted = ["/usr/local/bin/solver", "/usr/workspace/mesh", "/home/me/study/runs/a/tasks/t/1/u"]
    assert list(filter(exclusions.leaves_out_file, left_out + counted)) == left_out
    staged = ["/local/own/mesh", "/tmp/mesh", "/scratch/481516/mesh", "/nvme/me.481516/mesh"]
    lasting = ["/local/mesh", "/scratch/14815162/mesh", "/home/me/study/mesh"]
    assert list(filter(exclusions.is_staged, staged + lasting)) == staged
    per_job = {"SLURM_NNODES": "2", "RANK": "0", "STAGE": "/local/own/x", "NAME": "run-481516"}
    meant = {"VISCOSITY": "0.1", "DATA": "/tmp/data", "RANKS": "4", "UNSET": None}
    found = [
        name for name, v in (per_job | meant).items() if exclusions.leaves_out_variable(name, v)
    ]
    assert found == list(per_job)


class Starts:
    """Gives the digests of one declared input, in a new start each time."""

    def __init__(self, root):
        self.root, self.count = root, 0
        (root / "run" / "journal").mkdir(parents=True)

    def __call__(self, name):
        self.count += 1
        history = JournalReader(self.root / "run")
        journal = Journal(RunFolder(self.root / "run", self.count))
        log = InputLog(history, journal, ChangePolicy(), large_files.LargeFiles(history, journal))
        inputs = Inputs("solve", [name], self.root, log)
        journal.flush(), journal.close(), history.close()
        return inputs.parts, inputs.additions


def test_inputs_follow_linked_folders_but_not_in_circles(tmp_path):
    digests = Starts(tmp_path)
    for folder in ("case", "meshes", "fine"):
        (tmp_path / folder).mkdir()
    (tmp_path / "case" / "constant").symlink_to("../meshes")
    (tmp_path / "meshes" / "fine").symlink_to("../fine")
    (tmp_path / "fine" / "back").symlink_to("../meshes")
    (tmp_path / "case" / "project").symlink_to("..")
    (tmp_path / "fine" / "points").write_text("1")
    first = digests("case")
    assert digests("case") == first
    (tmp_path / "fine" / "points").write_text("2")
    assert digests("case") != first


def test_a_large_input_is_read_once_for_each_change(tmp_path, monkeypatch):
    reads, whole = [], large_files.file_digest
    monkeypatch.setattr(large_files, "file_digest", lambda path: reads.append(path) or whole(path))
    digests = Starts(tmp_path)
    with open(tmp_path / "large", "wb") as file:
        file.truncate(LARGE_BYTES + 1)
    first = digests("large")
    assert (digests("large"), len(reads)) == (first, 1)
    before = os.stat(tmp_path / "large")
    with open(tmp_path / "large", "r+b") as file:
        file.seek(12345)
        file.write(b"x")
    os.utime(tmp_path / "large", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert digests("large") != first
    assert len(reads) == 2
