"""No module of the orchestrator uses the private names of another."""

import ast
from pathlib import Path

from ranktide import orchestrator

ROOT = Path(orchestrator.__file__).parent
DOCUMENTED = {"_replace", "_asdict", "_fields", "_make", "_exit"}  # of named tuples, and os
OF_OTHER_LIBRARIES = {
    "keys/value_digest.py": {"_name"},  # ctypes
    "randomness/workflow_seed.py": {"_bit_generator", "_getframe"},
    "resume/training_mode.py": {"_DropoutNd", "_NormBase"},
    "workflow_state/environment.py": {"_data"},
    "workflow_state/script.py": {"_current_frames"},
}
ADAPTERS = "keys/adapters/"  # their one job is to read the insides of other libraries


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def foreign_private_names(source):
    """Those that it imports, or takes from another object though none of its classes has them."""
    own, used, imported = set(), set(), set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(ast.Name("self" | "cls"), name, ast.Store()):
                own.add(name)
            case ast.Attribute(ast.Name("self" | "cls") | ast.Call(ast.Name("super"))):
                pass
            case ast.Attribute(_, name):
                used.add(name)
            case ast.FunctionDef(name) | ast.AnnAssign(ast.Name(name)):
                own.add(name)
            case ast.ImportFrom(module, names, level) if level or module.startswith("ranktide"):
                imported.update(alias.name for alias in names)
    return set(filter(is_private, (used - own) | imported)) - DOCUMENTED


def test_the_check_finds_reads_writes_and_imports():
    source = "from .a import _b\nself._own = x._read\nself.y._written = other._own._replace()"
    assert foreign_private_names(source) == {"_b", "_read", "_written"}


def test_no_module_uses_the_private_names_of_another():
    found = {}
    for path in ROOT.rglob("*.py"):
        name = path.relative_to(ROOT).as_posix()
        foreign = foreign_private_names(path.read_text()) - OF_OTHER_LIBRARIES.get(name, set())
        if foreign and not name.startswith(ADAPTERS):
            found[name] = foreign
    assert not found
