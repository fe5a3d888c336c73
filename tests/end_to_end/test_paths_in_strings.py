"""Modules that the source names in strings, where a move would raise no import error."""

import ast
import re

from ranktide.common.package import PACKAGES

from support import ROOT

OURS = "|".join(PACKAGES)
MODULE = re.compile(rf"ranktide\.((?:{OURS})(?:\.\w+)*)\.?")
PATH = re.compile(rf"(?:{OURS})/[\w/]*(?:\.py)?")


def strings_like(pattern, folders):
    for folder in folders:
        for path in (ROOT / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Constant) and isinstance(node.value, str):
                    if match := pattern.fullmatch(node.value):
                        yield path, match


def test_each_module_that_is_named_in_a_string_exists():
    named = {(path, match[1].replace(".", "/")) for path, match in strings_like(MODULE, PACKAGES)}
    assert "workers/rank/main" in {module for _, module in named}
    assert not {
        (path, module)
        for path, module in named
        if not (ROOT / f"{module}.py").is_file() and not (ROOT / module / "__init__.py").is_file()
    }


def test_each_file_that_is_named_in_a_string_exists():
    named = {(path, match[0]) for path, match in strings_like(PATH, PACKAGES)}
    assert "workers/rank/lockstep.py" in {file for _, file in named}
    assert not {(path, file) for path, file in named if not (ROOT / file).exists()}


def test_each_module_that_a_test_looks_for_in_a_command_line_exists():
    programs = re.compile(r"ranktide\.(workers\.\w+\.\w+)")
    named = {match[1] for _, match in strings_like(programs, ["tests/chaos", "tests/orchestrator"])}
    assert "workers.agent.main" in named
    assert all((ROOT / f"{module.replace('.', '/')}.py").is_file() for module in named)


def test_the_list_of_packages_is_whole():
    assert set(PACKAGES) == {typed.parent.name for typed in ROOT.glob("*/py.typed")}
