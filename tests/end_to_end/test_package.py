import ast
import subprocess
import sys

import pytest

from support import ROOT

MAY_IMPORT = {
    "orchestrator": {"workers", "slurm", "streams", "checkpoints", "collectives", "common"},
    "workers": {"slurm", "streams", "checkpoints", "collectives", "common"},
    "streams": {"collectives", "common"},
    "checkpoints": {"collectives", "common"},
    "collectives": {"common"},
    "slurm": {"common"},
    "common": set(),
}


def python(code, **options):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_point_one_way(package):
    imported = set()
    for path in (ROOT / package).rglob("*.py"):
        depth = len(path.relative_to(ROOT).parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == depth:
                imported.add(node.module.partition(".")[0])
            elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("ranktide."):
                imported.add(node.module.split(".")[1])
    assert imported - {package} <= MAY_IMPORT[package]


def test_the_wheel_lists_every_package():
    show = "import setuptools; setuptools.setup = lambda packages, **_: print(*packages)"
    listed = python(f"{show}; import setup", cwd=ROOT).stdout.split()
    folders = [path.parent for top in MAY_IMPORT for path in (ROOT / top).rglob("*.py")]
    assert set(listed) == {".".join(["ranktide", *f.relative_to(ROOT).parts]) for f in folders}


def test_importing_loads_nothing_heavy():
    imports = "; ".join(f"from ranktide.{p} import *" for p in [*MAY_IMPORT, "workers.training"])
    heavy = "{'torch', 'dask', 'h5py', 'scipy', 'matplotlib', 'pandas', 'mpi4py.MPI'}"
    assert python(f"{imports}; import sys; print({heavy} & set(sys.modules))").stdout == "set()\n"


def test_a_missing_extra_gives_one_line(tmp_path):
    hide = "import sys; sys.modules['torch'] = None; sys.argv[1:] = ['demo', '--quiet']"
    done = python(f"{hide}; from ranktide.orchestrator.cli import main; main()", cwd=tmp_path)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and "torch" in line and "[demo]" in line
