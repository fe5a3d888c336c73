"""Checks what a task passes to `execute`, and finds the program that it names."""

import numbers
import os
from collections.abc import Iterable, Mapping, Sequence, Set
from pathlib import Path

from ..errors import CommandFailed

TICKET_VARIABLE = "RANKTIDE_STREAMS"
"""Names the file that tells a program how to reach its task, and so its streams."""


def argument_list(argv: object) -> list[str]:
    if isinstance(argv, str | bytes | os.PathLike | Mapping | Set) or not isinstance(
        argv, Iterable
    ):
        raise TypeError(
            f"execute takes a list of the program and its arguments, not {argv!r}. Write "
            '["solver", "-i", "input"], or for pipes and redirection ["bash", "-c", "a | b"].'
        )
    words = [_text(word, f"argv[{index}]") for index, word in enumerate(argv)]
    if not words or not words[0]:
        raise ValueError("execute needs a program as the first item of argv.")
    return words


def variables(env: Mapping[str, object] | None) -> dict[str, str]:
    if not isinstance(env, Mapping | None):
        raise TypeError(f"env maps the names of variables to their values, and {env!r} does not.")
    for name in env or ():
        if not isinstance(name, str) or not name or "=" in name or "\0" in name:
            raise ValueError(f"{name!r} in env cannot be the name of a variable.")
    return {name: _text(value, f"env[{name!r}]") for name, value in (env or {}).items()}


def shell_lines(setup: str | Sequence[str] | None) -> str:
    lines = [setup] if isinstance(setup, str) else setup or ()
    if not isinstance(lines, Sequence) or not all(isinstance(line, str) for line in lines):
        raise TypeError(
            f"setup is shell lines, as text or a list of texts, not {setup!r}. "
            'To run a file of them, write "source FILE".'
        )
    # The lines may come from a file that was saved on Windows.
    script = "".join(f"{line}\n" for line in lines).removeprefix("\ufeff").replace("\r\n", "\n")
    return _text(script, "setup") if script.strip() else ""


def _text(value: object, what: str) -> str:
    if isinstance(value, numbers.Real):
        return str(value)
    if not isinstance(value, str | bytes | os.PathLike):
        raise TypeError(f"{what} must be text, a number or a path, not {value!r}.")
    if "\0" in (text := os.fsdecode(value)):
        raise ValueError(f"{what} holds a NUL character, which no program can be given.")
    return text


def candidates(name: str, cwd: Path, env: Mapping[str, str]) -> list[str]:
    """The files that `name` could mean to a process in `cwd`, in the order of a shell's search."""
    folders = [""] if "/" in name else os.get_exec_path(env)
    paths = (os.path.join(cwd, folder, name) for folder in folders)
    return [path for path in paths if os.path.isfile(path)]


def find_program(name: str, cwd: Path, env: Mapping[str, str], workflow_cwd: Path | None) -> str:
    """Give the program's absolute path, or say why it cannot start."""
    files = candidates(name, cwd, env)
    if not files:
        raise CommandFailed(_why_missing(name, cwd, env, workflow_cwd))
    path = next((file for file in files if os.access(file, os.X_OK)), None)
    if path is None:
        raise CommandFailed(f"{files[0]} is not executable. Run `chmod +x` on it.")
    if os.access(path, os.R_OK):
        with open(path, "rb") as file:
            _check_interpreter(path, file.readline(256))
    return path


def _why_missing(name: str, cwd: Path, env: Mapping[str, str], workflow_cwd: Path | None) -> str:
    missing = f"There is no program {name!r}"
    if workflow_cwd and not os.path.isabs(name) and os.path.isfile(workflow_cwd / name):
        return (
            f"{missing} where the task runs, in {cwd}. Give its absolute path, "
            f"{os.path.normpath(workflow_cwd / name)}."
        )
    if " " in name.strip() and candidates(name.split()[0], cwd, env):
        return f"{missing}. Make the program and each of its arguments an item of argv."
    if name.startswith("~"):
        return f"{missing}. No shell expands the ~, so use Path.expanduser()."
    if "/" in name:
        return f"{missing}, as seen from {cwd} on {os.uname().nodename}. Check the path."
    return (
        f"{missing} on PATH, which is {env.get('PATH', '')} on {os.uname().nodename}. "
        "Give its absolute path, or load its module in `setup`."
    )


def _check_interpreter(path: str, first_line: bytes) -> None:
    if first_line.startswith(b"\xef\xbb\xbf#!") or (
        first_line.startswith(b"#!") and first_line.endswith(b"\r\n")
    ):
        raise CommandFailed(
            f"The script {path} has Windows line ends or a byte-order mark. Run dos2unix on it."
        )
    if first_line.startswith(b"#!") and (words := first_line[2:].split()):
        if not os.path.exists(words[0]):
            raise CommandFailed(
                f"The script {path} needs {os.fsdecode(words[0])}, which does not exist. "
                "Correct its #! line."
            )
