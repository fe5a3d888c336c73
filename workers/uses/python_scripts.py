"""Reads a Python script without running it, for the modules, files and variables that it names."""

import ast
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from .files import Stamp

_READ = re.compile(rb"""(?:environ(?:\[|\.get\()|getenv\()\s*["'](\w+)["']""")


class Names(NamedTuple):
    modules: list[str]  # the files that its imports could mean
    texts: list[str]
    variables: list[str]


@lru_cache(maxsize=256)
def names_in(path: str, _stamp: Stamp) -> Names:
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
                    modules += (up + file for file in files_of(f"{package}.{alias.name}"))
    variables = list(map(os.fsdecode, _READ.findall(source)))
    return Names(list(dict.fromkeys(modules)), list(dict.fromkeys(texts)), variables)


def files_of(module: str) -> Iterator[str]:
    """Those that importing it may load."""
    parts = module.strip(".").split(".")
    for count in range(1, len(parts) + 1):
        stem = "/".join(parts[:count])
        yield from (f"{stem}.py", f"{stem}/__init__.py")
