import signal
import sys
from pathlib import Path

import pytest
from command_tasks import AWKWARD, execute, files_of_tasks, report

from ranktide.orchestrator import CommandFailed, Run, command, task
from ranktide.workers import context


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with Run(tmp_path_factory.mktemp("serial") / "it's a run", cpus=2, quiet=True) as run:
        yield run


@pytest.fixture(autouse=True)
def private_temporary_folder(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def script(folder, data, mode=0o755):
    path = folder / "solver"
    path.write_bytes(data)
    path.chmod(mode)
    return path


@pytest.mark.parametrize("setup", [None, "true"])
def test_arguments_and_variables_arrive_as_typed(run, setup):
    env = {f"MY_{n}": word for n, word in enumerate(AWKWARD)}
    [seen] = run.submit(report, *AWKWARD, 0.5, Path("p"), env=env, setup=setup).result()
    assert seen["argv"] == [*AWKWARD, "0.5", "p"]
    assert seen["env"].items() >= (env | {"OMP_NUM_THREADS": "1"}).items()


def test_a_result_has_paths_that_exist(run):
    done = run.submit(execute, ["sh", "-c", "echo out; exit 3"], check=False).result()
    assert (done.returncode, done.stdout.read_text(), done.stderr.read_text()) == (3, "out\n", "")
    assert done.stdout.parent == done.directory


@command
def silent(attribute):
    return getattr(context().execute(["true"]), attribute)


def test_silent_programs_leave_nothing_unless_asked_for_a_path(tmp_path):
    with Run(tmp_path / "run", cpus=2, quiet=True) as run:
        assert list(run.map(silent, ["returncode"] * 20)) == [0] * 20
        assert files_of_tasks(run) == []
        paths = list(run.map(silent, ["directory", "stdout", "stderr"]))
    assert [path.exists() for path in paths] == [True] * 3


@task
def twice():
    outputs = [context().execute(["echo", word]).stdout for word in ("first", "second")]
    return [output.read_text() for output in outputs]


def test_a_one_rank_task_runs_programs_too(run):
    assert run.submit(twice).result() == twice() == ["first\n", "second\n"]
    with pytest.raises(RuntimeError, match="Use @command"):
        run.submit(twice.options(ranks=2)).result()


def test_a_failure_quotes_stderr_and_names_the_folder(run):
    lines = "echo fine; seq 1000 >&2; printf 'diverged \\377' >&2; exit 4"
    error = run.submit(execute, ["sh", "-c", lines]).exception()
    assert isinstance(error, CommandFailed)
    assert error.returncode == 4
    assert str(error).endswith("999\n1000\ndiverged \ufffd")
    assert "fine" not in str(error)
    folder = Path(str(error).split("Its files are in ")[1].splitlines()[0])
    assert (folder / "stdout-1.txt").read_text() == "fine\n"
    with pytest.raises(CommandFailed, match="stdout:\nbad input"):
        execute(["sh", "-c", "echo bad input; exit 1"])


@pytest.mark.parametrize("setup", [None, "true"])
def test_death_by_signal_is_named(setup):
    with pytest.raises(CommandFailed, match="Segmentation fault") as caught:
        execute(["sh", "-c", "kill -SEGV $$"], setup=setup)
    assert caught.value.returncode == -signal.SIGSEGV


@pytest.mark.parametrize("setup", [None, "true"])
def test_a_program_that_cannot_start_says_why(tmp_path, setup):
    def complaint(program):
        with pytest.raises(CommandFailed) as caught:
            execute([program], setup=setup, check=False)
        return str(caught.value)

    assert "no program 'no-such-solver' on PATH" in complaint("no-such-solver")
    assert "an item of argv" in complaint("echo hello")
    assert "chmod +x" in complaint(script(tmp_path, b"#!/bin/sh\n", 0o644))
    assert "Windows line ends" in complaint(script(tmp_path, b"#!/bin/sh\r\ntrue\r\n"))
    assert "needs /no/python" in complaint(script(tmp_path, b"#!/no/python\n"))


def test_a_path_relative_to_the_workflow_gets_its_remedy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    solver = script(tmp_path, b"#!/bin/sh\n")
    with Run("run", cpus=1, quiet=True) as run:
        assert f"absolute path, {solver}" in str(run.submit(execute, ["./solver"]).exception())


@pytest.mark.parametrize(
    ("argv", "options", "message"),
    [
        ("echo hello", {}, "takes a list"),
        (Path("/bin/true"), {}, "takes a list"),
        ([], {}, "needs a program"),
        (["echo", None], {}, r"argv\[1\] must be text"),
        (["echo", "a\0b"], {}, "NUL"),
        (["true"], {"env": {"A=B": "1"}}, "name of a variable"),
        (["true"], {"env": {"A": None}}, r"env\['A'\]"),
        (["true"], {"setup": Path("env.sh")}, "source FILE"),
    ],
)
def test_bad_calls_are_refused(argv, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        execute(argv, **options)


def test_setup_runs_once_in_the_shell_that_becomes_the_program(tmp_path):
    # As vendors' scripts do, this one takes arguments and outlives a failing command.
    (tmp_path / "env.sh").write_text('false\nexport MY_ARGUMENTS="$#"\n')
    setup = f"""
        echo ran >>{tmp_path}/count
        source {tmp_path}/env.sh
        ulimit -n 99
        mkdir case && cd case
        set -euo pipefail
        exec 3>kept 4>&3 5>&3 6>&3 7>&3 8>&3 9>&3
        export MY_PID=$$ MY_SEEN=$MY_GIVEN
        echo loaded
    """
    code = 'echo $MY_ARGUMENTS $(ulimit -n) $(basename "$PWD") $((MY_PID - $$)) $MY_SEEN'
    done = execute(["sh", "-c", code], env={"MY_GIVEN": 7}, setup=setup.replace("\n", "\r\n"))
    assert done.stdout.read_text() == "0 99 case 0 7\n"
    assert done.stderr.read_text() == "loaded\n"
    assert (tmp_path / "count").read_text() == "ran\n"


def test_module_is_defined_and_its_programs_are_found(tmp_path):
    script(tmp_path, b"#!/bin/sh\necho solved\n")
    (tmp_path / "init").mkdir()
    (tmp_path / "init/bash").write_text(f'module() {{ [ "$2" = solver ] && PATH={tmp_path}; }}')
    env = {"MODULESHOME": tmp_path}
    assert execute(["solver"], env=env, setup="module load solver").stdout.read_text() == "solved\n"
    with pytest.raises(CommandFailed, match="setup for solver exited with status 1"):
        execute(["solver"], env=env, setup=["module load slover", "true"])


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        (["true", "ls /no/such/folder", "true"], "failed in setup: ls /no/such/folder"),
        ("source /no/env.sh\ntrue", "/no/env.sh: No such file"),
        ("true\nif then", "syntax error"),
        ("exit 0", "ended its shell"),
        ("(sleep 2; :) &\nfalse", "failed in setup: false"),
    ],
)
def test_a_failing_setup_line_fails_the_call(tmp_path, setup, message):
    with pytest.raises(CommandFailed, match=message):
        execute(["touch", tmp_path / "started"], setup=setup, check=False)
    assert not (tmp_path / "started").exists()


def test_a_direct_call_is_serial_and_reads_no_input():
    code = "import sys; print(repr(sys.stdin.read()))"
    done = execute.options(ranks=4)([sys.executable, "-c", code], mpi="pmix")
    assert done.stdout.read_text() == "''\n"
