"""Runs or checks the code in the README and the manual. docs/contributing.md has the rules."""

import doctest
import os
import re
import shlex
import subprocess
from contextlib import suppress

import pytest
from fragment_checker import Checker
from manual_pages import PAGES, blocks, spans, tokens
from public_surface import COMMANDS

from support import BIN, ROOT

LANGUAGES = {"", "bash", "c", "console", "fortran", "json", "python", "sh", "text", "toml"}
FILE_NAME = re.compile(r"# (\w+\.py)\n")
FORMAT_NAMES = {"ranktide dataset", "ranktide journal", "ranktide shard"}
# The wheel's gforker launcher and these transports open no network port.
LOCAL_MPI = 'mpiexec() { UCX_TLS=self,sm mpiexec.gforker "$@"; }'


def each(pages):
    return pytest.mark.parametrize(
        "page", list(pages), ids=lambda page: str(page.relative_to(ROOT))
    )


def session(text):
    """The commands of a console block, each with what it prints."""
    return re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE)


def problems_of_block(code, commands):
    if name := FILE_NAME.match(code):
        is_run = any(name[1] in command.split() for command in commands)
        return [] if is_run else [f"no console block runs {name[1]}"]
    checker = Checker(code)
    return checker.problems if checker.checked else [f"nothing is run or checked in:\n{code}"]


def problems_of_command(line, in_text=False):
    found = re.search(r"(?:^|[ (/])ranktide ([a-z][^)|>]*)", line)
    if not found:
        return []
    name, *arguments = shlex.split(found[1], comments=True)
    if name not in COMMANDS:
        return [f"{line}: no such command"]
    try:
        COMMANDS[name].make_context(name, arguments)
    except Exception as error:  # typer exports no name for a usage error
        if not (in_text and type(error).__name__ == "MissingParameter"):
            return [f"{line}: {error!r}"]
    return []


@each(
    pytest.param(page, marks=() if page.name == "README.md" else pytest.mark.slow)
    for page in PAGES
    if blocks(page, "console")
)
def test_a_pages_programs_print_what_it_shows(page, tmp_path):
    env = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
    for language, text in blocks(page, "python", "console"):
        if name := FILE_NAME.match(text):
            (tmp_path / name[1]).write_text(text)
        for command, shown in session(text) if language == "console" else ():
            argv = ["bash", "-c", f"{LOCAL_MPI}; {command}"]
            done = subprocess.run(
                argv, cwd=tmp_path, env=env, input="", capture_output=True, text=True, timeout=300
            )
            assert done.returncode == 0, done.stderr
            matches = doctest.OutputChecker().check_output(shown, done.stdout, doctest.ELLIPSIS)
            assert matches, f"{command} printed:\n{done.stdout}"
            if page.name == "README.md":
                assert float(re.search(r"error: ([\d.]+)", done.stdout)[1]) < 0.05


def test_the_cluster_pages_profile_gives_the_script_that_it_shows(tmp_path):
    page = ROOT / "docs/cluster.md"
    [(_, profile)], [(_, shown)] = blocks(page, "toml"), blocks(page, "bash")
    [command] = [span for span in spans(page) if span.endswith(" --dry-run")]
    (tmp_path / "site.toml").write_text(profile)
    (tmp_path / "study.py").write_text(blocks(ROOT / "docs/first-study.md", "python")[0][1])
    argv = [BIN / "ranktide", *command.split()[1:], "--profile", "site.toml"]
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    printed = re.sub(r"exec .* -u", "exec /home/me/venv/bin/python -u", done.stdout)
    assert printed.replace(str(tmp_path), "/data") == shown, done.stderr


@each(PAGES)
def test_python_is_run_or_fits_the_real_signatures(page):
    commands = [command for _, text in blocks(page, "console") for command, _ in session(text)]
    problems = [p for _, code in blocks(page, "python") for p in problems_of_block(code, commands)]
    for span in spans(page):
        if not re.search(r"\.(h5|json|py)$", span):
            with suppress(SyntaxError):
                problems += Checker(span.removeprefix("@"), in_text=True).problems
    assert not problems


@each(PAGES)
def test_no_block_escapes_by_its_label(page):
    for block in tokens(page):
        assert block.type != "code_block", f"Fence this block:\n{block.content}"
        if block.type == "fence":
            assert block.info in LANGUAGES
            if block.info != "python":
                assert not re.search(r"^(import|from|def) |\brun\.\w+\(", block.content, re.M)


@each(PAGES)
def test_the_command_line_accepts_the_commands(page):
    scripts = [text for _, text in blocks(page, "sh", "bash")]
    lines = [line for text in scripts for line in text.replace("\\\n", "").splitlines()]
    problems = [problem for line in lines for problem in problems_of_command(line)]
    for span in spans(page):
        if re.match(r"(.*\$\()?ranktide ", span) and span not in FORMAT_NAMES:
            problems += problems_of_command(re.sub(r" \[.*", "", span), in_text=True)
    assert not problems


@pytest.mark.parametrize(
    ("code", "problem"),
    [
        ("run.sumbit(f)", "run.sumbit does not exist"),
        ("run.stream('a', kept=True)", "unexpected keyword argument 'kept'"),
        ("run.stream()", "missing a required argument"),
        ("@task(rank=2)\ndef f(): ...", "unexpected keyword argument 'rank'"),
        ("with run.stream('a') as s:\n    s.dataset().to_pandas()", "to_pandas does not exist"),
        ("def f(x: Reader):\n    x.batches(1, length=2)", "unexpected keyword argument 'length'"),
        ("context().checkpoints.store()", "store does not exist"),
        ("run.stream('a', Lifo(3))", "Lifo is not defined"),
        ("print(1)", "nothing is run or checked"),
        ("# other.py\nprint(1)", "no console block runs other.py"),
    ],
)
def test_a_wrong_block_is_found(code, problem):
    [found] = problems_of_block(code, ["python study.py"])
    assert problem in found


@pytest.mark.parametrize(
    "line", ["ranktide stats runs/a", "ranktide logs a --folow", "srun ranktide submit --nodes 2"]
)
def test_a_wrong_command_is_found(line):
    assert problems_of_command(line)
