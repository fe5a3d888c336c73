"""Reads shell text without running it, far enough to tell which files it names."""

import os
import re
from collections.abc import Iterator

from .arguments import LONGEST_PATH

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
_DEEPEST_NESTING = 3


def variables_read(text: str) -> list[str]:
    return _READ.findall(_COMMENT.sub("", text))


def words(text: str, script: str, cwd: str, values: dict[str, str]) -> Iterator[tuple[str, ...]]:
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
    """What is not known stays as it is."""
    for _ in range(_DEEPEST_NESTING):
        line = _VARIABLE.sub(lambda m: values.get(m[1] or m[2]) or m[3] or m[0], line)
        line = _PATH_COMMAND.sub(
            lambda m: os.path.dirname(m[2]) if m[1] == "dirname" else m[2], line
        )
    return line
