"""The modules that a package's `__getattr__` names in strings."""

import importlib

import pytest


@pytest.mark.parametrize("name", ["checkpoints", "orchestrator", "streams"])
def test_each_exported_name_resolves_and_no_other_does(name):
    package = importlib.import_module(f"ranktide.{name}")
    for exported in package.__all__:
        assert getattr(package, exported).__name__ == exported
    with pytest.raises(AttributeError, match=f"'ranktide.{name}' has no attribute 'absent'"):
        _ = package.absent
