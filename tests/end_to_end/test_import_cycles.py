"""No module is in an import cycle. Imports under TYPE_CHECKING and inside functions count."""

import ast
from graphlib import CycleError, TopologicalSorter

import pytest

from ranktide.common.package import PACKAGES

from support import ROOT


def imports_by_module(root, packages):
    files = {
        ".".join(["ranktide", *path.relative_to(root).with_suffix("").parts]): path
        for package in packages
        for path in (root / package).rglob("*.py")
    }
    modules = {name.removesuffix(".__init__") for name in files}
    return {
        name.removesuffix(".__init__"): modules.intersection(imported(name, path, modules))
        for name, path in files.items()
    }


def imported(name, path, modules):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = name.split(".")[: -node.level] if node.level else []
            source = ".".join([*package, *filter(None, [node.module])])
            for alias in node.names:
                if f"{source}.{alias.name}" in modules:
                    yield f"{source}.{alias.name}"
                elif alias.name != "_native":  # compiled, and so imports nothing of ours
                    yield source


def test_no_module_is_in_a_cycle():
    imports = imports_by_module(ROOT, PACKAGES)
    assert "ranktide.orchestrator.control.controller" in imports["ranktide.orchestrator.run"]
    TopologicalSorter(imports).prepare()


@pytest.mark.parametrize(
    "back_to_first",
    [
        "import ranktide.top.first",
        "from ranktide.top.first import thing",
        "from .. import first",
        "from .. import exported",
        "if TYPE_CHECKING:\n    from ..first import Thing",
        "def later():\n    from ..first import thing",
    ],
)
def test_each_form_of_import_can_close_a_cycle(tmp_path, back_to_first):
    (tmp_path / "top/inner").mkdir(parents=True)
    (tmp_path / "top/__init__.py").write_text("from .first import exported")
    (tmp_path / "top/first.py").write_text("from .inner import second")
    (tmp_path / "top/inner/second.py").write_text("import os")
    TopologicalSorter(imports_by_module(tmp_path, ["top"])).prepare()

    (tmp_path / "top/inner/second.py").write_text(back_to_first)
    with pytest.raises(CycleError):
        TopologicalSorter(imports_by_module(tmp_path, ["top"])).prepare()
