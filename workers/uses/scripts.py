"""Reads shell and Python scripts without running them, for the files and variables they name."""

import ast
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from .arguments import LONGEST_PATH
from .files import Stamp

_COMMENT = re.compile(r"(^|\s)#(?!!).*")
_READ = re.compile(r"\$\{?([A-Za-z_]\w*)")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?:\[0\])?(?::?[-=]([^{}]*))?\})")
_PATH_COMMAND = re.compile(
    r"""(?:\$\(|`)\s*(dirname|realpath|readlink|cd)\s+(?:-\S+\s+)*"?([^\s"$`();&]+)"?"""
    r"(?:[^$`()]*pwd(?: -P)?)?\s*[)`]"
)
_VALUE = r"""("[^"]*"|'[^']*'|[^\s"';&|()`]+)"""
_ASSIGNMENT = re.compile(rf"(?<![^\s;])(\w+)={_VALUE}")
_CD = re.compile(rf"\b(?:cd|pushd)\s+{_VALUE}")
_QUOTED = r"""(?<![^\s=>])("[^"$`\n]*"|'[^'\n]*')"""
_WORD = re.compile(rf"""(?P<output>>\s*)?(?P<word>{_QUOTED}|[^\s"'`;|&<>()=!]+)""")
_COMPUTED_PREFIX = re.compile(r"^.*[$}][^/]*")
_PYTHON_READ = re.compile(rb"""(?:environ(?:\[|\.get\()|getenv\()\s*["'](\w+)["']""")
_DEEPEST_NESTING = 3


def shell_variables(text: str) -> list[str]:
    return _READ.findall(_COMMENT.sub("", text))


def shell_words(
    text: str, script: str, cwd: str, values: dict[str, str]
) -> Iterator[tuple[str, ...]]:
    """Each word, and then the folders that it may start at. `values` follow the assignments."""
    folders: tuple[str, ...] = (cwd,)
    home = os.path.dirname(script) or cwd
    own = {"0": script, "BASH_SOURCE": script, "PWD": cwd}
    for line in _COMMENT.sub("", text).splitlines():
        line = _expand(line, values | own) if "$" in line else line
        for name, value in _ASSIGNMENT.findall(line):
            if len(value) < 8 * LONGEST_PATH:  # a list may double with each line
                values[name] = value.strip("\"'")
        for target in _CD.findall(line):
            if os.path.isdir(entered := os.path.join(folders[0], target.strip("\"'"))):
                folders = entered, cwd  # it may have been in a subshell
        for match in _WORD.finditer(line):
            if match["output"] or len(word := match["word"].strip("\"'")) >= LONGEST_PATH:
                continue
            yield (word, *folders, home) if "/" in word else (word, *folders)
            # What follows a part that could not be worked out is most likely beside the script.
            rest = _COMPUTED_PREFIX.sub("", word).lstrip("/")
            if "/" in word and rest != word and not os.path.exists(word):
                yield f"./{rest}", home


def _expand(line: str, values: dict[str, str]) -> str:
    """Substitute variables and path commands in a line. What is not known stays as it is."""
    for _ in range(_DEEPEST_NESTING):
        line = _VARIABLE.sub(lambda m: values.get(m[1] or m[2]) or m[3] or m[0], line)
        line = _PATH_COMMAND.sub(
            lambda m: os.path.dirname(m[2]) if m[1] == "dirname" else m[2], line
        )
    return line


class PythonScript(NamedTuple):
    modules: list[str]  # the files that its imports could mean
    texts: list[str]
    variables: list[str]


@lru_cache(maxsize=256)
def read_python(path: str, _stamp: Stamp) -> PythonScript:
    source = Path(path).read_bytes()
    modules: list[str] = []
    texts: list[str] = []
    with suppress(SyntaxError, ValueError, RecursionError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                texts.append(node.value)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                package = getattr(node, "module", None) or ""
                up = "../" * (getattr(node, "level", 0) - 1)
                for alias in node.names:
                    modules += (up + file for file in module_files(f"{package}.{alias.name}"))
    variables = list(map(os.fsdecode, _PYTHON_READ.findall(source)))
    return PythonScript(list(dict.fromkeys(modules)), list(dict.fromkeys(texts)), variables)


def module_files(module: str) -> Iterator[str]:
    """The files, relative to a search folder, that importing `module` may load."""
    parts = module.strip(".").split(".")
    for count in range(1, len(parts) + 1):
        stem = "/".join(parts[:count])
        yield from (f"{stem}.py", f"{stem}/__init__.py")
