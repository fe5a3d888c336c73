"""Compiles programs against the client, as a user would."""

import functools
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from support import BIN, ROOT

HERE = Path(__file__).resolve().parent
EXAMPLES = ROOT / "examples"
SANITIZED = ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
STRICT = ["-Wall", "-Wextra", "-Werror"]


def tool(name):
    path = shutil.which(name, path=f"{BIN}{os.pathsep}{os.environ['PATH']}")
    if path is None:
        assert os.environ.get("RANKTIDE_TESTBED") != "1", f"the full check needs {name}"
        pytest.skip(f"needs {name}")
    if name.startswith("mpif90"):
        tool("gfortran")  # which Debian installs this wrapper without
    return path


@functools.cache
def flags(option):
    return subprocess.check_output([BIN / "ranktide", "flags", option], text=True).strip()


def build(compiler, source, folder, *options):
    client = shlex.split(flags("--fortran" if source.suffix == ".f90" else "--c"))
    program = folder / f"{source.stem}-{source.suffix[1:]}"
    subprocess.run(
        [tool(compiler), *options, *client, source, "-o", program], cwd=folder, check=True
    )
    return program
