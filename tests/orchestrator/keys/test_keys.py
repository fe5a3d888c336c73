import collections
import enum
import functools
import importlib
import os
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.stats

from ranktide.orchestrator import Run, task
from ranktide.orchestrator.keys.fingerprint import Fingerprint
from ranktide.orchestrator.keys.value_digest import Walker


@dataclass
class Point:
    x: float
    y: float


class Scheme(enum.Enum):
    EXPLICIT = 1
    IMPLICIT = 2


def digest(value):
    return Walker().digest(value)


def test_values_that_a_task_could_tell_apart_differ():
    cycle = []
    cycle.append(cycle)
    values = [
        *(None, 0, 1, 1.0, True, 0.0, -0.0, 1j, "1", b"1", "", 10**5000, ("a", "b"), ("a\0s1:b",)),
        *([1], (1,), {1}, frozenset({1}), [[1], 2], [1, [2]], [[]], cycle, range(3), range(4)),
        *({"a": 1, "b": 2}, {"b": 2, "a": 1}, collections.OrderedDict(a=1, b=2)),
        *(np.zeros(4), np.zeros((2, 2)), np.zeros(4, "i8"), np.zeros(4, ">f8"), np.zeros(0)),
        *(np.float32(1), np.float64(1), np.array(1.0), np.array([Point(1, 2)])),
        *(np.ma.array([1, 2], mask=[0, 1]), np.ma.array([1, 2], mask=[1, 0])),
        *(np.array(["2020"], "M8[D]"), np.array([(1, 2)], "i1,f8"), np.array([(1, 3)], "i1,f8")),
        *(Point(1, 2), Point(2, 1), Scheme.EXPLICIT, Scheme.IMPLICIT, Path("a"), Path("b")),
        *(pd.DataFrame({"a": [1]}), pd.DataFrame({"a": [2]}), pd.DataFrame({"b": [1]})),
        *(np.sin, np.cos, abs, len, functools.partial(max, 1), functools.partial(max, 2)),
        *(np.random.default_rng(0), np.random.default_rng(1), "a".upper, "b".upper),
    ]
    assert len({digest(value) for value in values}) == len(values)


def test_equal_values_agree_however_they_lie_in_memory():
    point, grid = Point(1, 2), np.arange(12.0).reshape(3, 4)
    assert digest([point, point]) == digest([Point(1, 2), Point(1, 2)])
    assert digest(grid[:, ::2]) == digest(np.asfortranarray(grid[:, ::2]))


MODULES = {
    "entry": """
        import functools, tools, pkg.deep
        from tools import direct, Model
        SCALE = {"value": 101}

        def decorated(function):
            @functools.wraps(function)
            def wrapper(x):
                return function(x) + 102
            return wrapper

        def maker(offset):
            return lambda x: x + offset

        shifted = maker(103)

        @decorated
        def work(x, default=104):
            import lazy  # 901
            parts = [direct(y) for y in x], tools.by_attribute(), pkg.deep.inner(), Model().run
            return SCALE, shifted, parts, 105

        def unrelated():
            return 902
    """,
    "tools": """
        import functools
        LIMIT = 106

        def direct(x):
            return cached(x) + LIMIT

        @functools.lru_cache
        def cached(x):
            return 107 if x else direct(x)

        def by_attribute():
            return 108

        class Base:
            @property
            def inherited(self):
                return 109

        class Model(Base):
            size = 110

            @staticmethod
            def run():
                return 111

        def unused():
            return 903
    """,
    "pkg/deep": "def inner(): return 112",
    "lazy": "import lazier; VALUE = 113",
    "lazier": "VALUE = 114",
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Writes modules, and imports the first afresh."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name in ("entry", "tools", "pkg", "pkg.deep", "lazy", "lazier"):
            sys.modules.pop(name, None)

    def write_and_import(sources, old="", new=""):
        forget()
        for name, source in sources.items():
            path = tmp_path / f"{name}.py"
            path.parent.mkdir(exist_ok=True)
            path.write_text(textwrap.dedent(source).replace(old, new))
        importlib.invalidate_caches()
        return importlib.import_module(next(iter(sources)))

    yield write_and_import
    forget()


@pytest.mark.parametrize("number", [*range(101, 115), 901, 902, 903])
def test_an_edit_counts_if_and_only_if_the_task_can_reach_it(load, number):
    before = Fingerprint(load(MODULES).work).digest
    after = Fingerprint(load(MODULES, str(number), "555").work).digest
    assert (after != before) is (number < 900)


def test_workers_run_the_code_that_was_imported_though_the_file_changes(load, tmp_path):
    source = {"entry": "SCALE = 2\ndef work(x):\n    return SCALE * x + 10\n"}
    entry = load(source)
    with Run(tmp_path / "run", cpus=2, quiet=True) as run:
        assert run.submit(entry.work, 1).result() == 12
        (tmp_path / "entry.py").write_text(source["entry"].replace("10", "20"))
        assert run.submit(task(entry.work, fresh_process=True), 2).result() == 14
        entry.SCALE = 3
        assert run.submit(entry.work, 2).result() == 16
        importlib.reload(entry)
        assert run.submit(entry.work, 2).result() == 24


def test_a_module_that_was_edited_and_not_reloaded_is_refused(load, tmp_path):
    entry = load({"entry": "def work(): return 1"})
    (tmp_path / "entry.py").write_text("def work(): return 2")
    with (
        Run(tmp_path / "run", quiet=True) as run,
        pytest.raises(RuntimeError, match="Reload entry"),
    ):
        run.submit(entry.work)


def test_settings_of_a_module_follow_the_workflow_and_other_globals_do_not(load, tmp_path, capsys):
    tools = """
        import dataclasses, os
        @dataclasses.dataclass
        class Options:
            order: int = 1
        class Limits:
            steps = 10
        DT = 0.1
        HALF = DT / 2
        OPTIONS = Options()
        PID = os.getpid()
    """
    entry = """
        import tools
        def work():
            return tools.HALF, tools.OPTIONS.order, tools.Limits.steps, tools.PID
        def inner():
            import tools
            return tools.DT
    """
    entry = load({"entry": entry, "tools": tools})
    tools = entry.tools
    with Run(tmp_path / "run", cpus=1, quiet=True) as run:
        for n in np.linspace(2, 3, 2):
            tools.DT = tools.HALF = tools.OPTIONS.order = tools.Limits.steps = n
            *settings, pid = run.submit(entry.work).result()
            assert (settings, run.submit(entry.inner).result()) == ([n] * 3, n)
    assert pid != os.getpid() and "tools.PID has another value" in capsys.readouterr().err


def test_a_partial_that_looks_like_its_function_keeps_its_arguments():
    def named(value):
        return functools.update_wrapper(functools.partial(digest, value), digest)

    assert Fingerprint(named(1)).digest != Fingerprint(named(2)).digest


def test_a_distribution_does_not_depend_on_numpys_global_generator():
    before = digest(scipy.stats.norm(0, 1))
    np.random.random()
    assert digest(scipy.stats.norm(0, 1)) == before != digest(scipy.stats.norm(0, 2))
