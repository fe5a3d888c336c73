"""A task gets the values that the workflow gave the globals of its own modules."""

import importlib
import itertools
import os
import sys
import textwrap
import threading

import numpy as np
import pytest
from studies import Study

from ranktide.orchestrator import Run, task
from ranktide.orchestrator.workflow_state.modules.snapshots import ModuleSnapshot, snapshot_of

CONFIG = """
    import os, threading, types
    import numpy as np
    def build(n): return np.arange(n)
    MESH, OPTIONS, FAST, EXACT = build(4), types.SimpleNamespace(dt=1.0), object(), object()
    MODE, GONE, PID, LOCK, CACHE, LOG = FAST, str(1), os.getpid(), threading.Lock(), {}, None
    STEPS = 10
    class Solver:
        table = build(2)
        def order(self): return 1
        def size(self): return len(MESH)
    def flux(): return "upwind"
    def stepper(options):
        return lambda: options["dt"]
    LIMITS = {"dt": len(MESH)}
    step = stepper(LIMITS)
    def by_default(options=OPTIONS): return options.dt
    def seen():
        solver = Solver()
        return {
            "mesh": MESH.tolist(), "dt": (OPTIONS.dt, by_default(), step()), "flux": flux(),
            "table": Solver.table.tolist(), "order": solver.order(), "exact": MODE is EXACT,
            "tolerance": getattr(solver, "tolerance", None),
        }
    def names():
        found = []
        for look_up in (lambda: GONE, lambda: NEW):
            try: found.append(look_up())
            except NameError: found.append(None)
        return found
    def spoil(_):
        global MESH
        before = len(MESH), OPTIONS.dt
        MESH, OPTIONS.dt = None, -1
        return before
    def cached(item):
        with LOCK:
            CACHE[item] = len(MESH)
        return PID == os.getpid(), len(CACHE)
    def log(): return LOG
    def steps(): return STEPS
"""
_numbers = itertools.count()


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Imports source under a new name, since the shared workers keep what they have imported."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def load(source):
        names.append(name := f"users_module_{next(_numbers)}")
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield load
    for name in names:
        del sys.modules[name]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with Run(tmp_path_factory.mktemp("run"), cpus=1, quiet=True) as one_worker:
        yield one_worker


def additions(run, function):
    found = run._builder.definitions.of(task(function), []).additions
    return {label.rpartition(".")[2]: one.alters_results for label, one in found.items()}


def test_changes_of_every_kind_arrive_and_can_be_taken_back(run, module):
    config = module(CONFIG)
    initial, mesh = config.seen(), config.MESH
    changes = [
        lambda: setattr(config, "MESH", config.build(6)),
        lambda: config.MESH.fill(7),
        lambda: setattr(config.OPTIONS, "dt", 0.01),
        lambda: config.LIMITS.update(dt=0.5),
        lambda: setattr(config, "flux", lambda: "central"),
        lambda: setattr(config.Solver, "table", np.ones(3)),
        lambda: setattr(config.Solver, "order", lambda self: 4),
        lambda: setattr(config.Solver, "tolerance", 1e-9),
        lambda: setattr(config.Solver, "tolerance", 1e-6),
        lambda: setattr(config, "MODE", config.EXACT),
    ]
    assert run.submit(config.seen).result() == initial
    for change in changes:
        before = config.seen()
        change()
        assert run.submit(config.seen).result() == config.seen() != before
    config.MESH = mesh
    assert run.submit(config.seen).result()["mesh"] == initial["mesh"]
    del config.GONE
    config.NEW = {"a"}
    assert run.submit(config.names).result() == [None, {"a"}]


def test_one_calls_changes_do_not_reach_the_next_but_caches_last(run, module):
    config = module(CONFIG)
    config.MESH, config.OPTIONS.dt = config.build(8), 0.5
    assert list(run.map(config.spoil, range(3))) == [(8, 0.5)] * 3
    assert sorted(run.map(config.cached, range(3))) == [(True, n) for n in (1, 2, 3)]


def test_a_changed_global_that_cannot_be_sent_is_refused_by_name(run, module):
    config = module(CONFIG)
    config.LOG = threading.Lock()
    with pytest.raises(TypeError, match=rf"{config.__name__}\.LOG, which the workflow has changed"):
        run.submit(config.log)
    assert run.submit(config.steps).result() == 10


def test_modules_that_are_imported_in_the_task_or_build_on_a_changed_one(run, module):
    config = module(CONFIG)
    early = module(f"from {config.__name__} import MESH\ndef size(): return len(MESH)")
    config.MESH, config.LOG = config.build(5), threading.Lock()
    late = module(f"""
        import os
        from {config.__name__} import MESH, PID
        SIZE = len(MESH)
        PID = int(PID)
        def size(n=len(MESH)): return SIZE, n, PID == os.getpid()
    """)
    assert run.submit(early.size).result() == 4
    assert run.submit(late.size).result() == (5, 5, True)

    plain = module("GRID = list(range(2))\nOTHER = None")
    inner = module(f"def size():\n import {plain.__name__} as m\n return len(m.GRID)")
    plain.OTHER = threading.Lock()
    for size in (2, 3, 4):
        assert run.submit(inner.size).result() == size
        plain.GRID.append(0)


def test_the_code_of_arguments_and_items_sees_the_changes_too(run, module):
    config, calls = module(CONFIG), module("def size(solver): return solver.size()")
    config.MESH = config.build(9)
    assert run.submit(calls.size, config.Solver()).result() == 9
    assert list(run.map(calls.size, [config.Solver()] * 2)) == [9, 9]


def test_the_code_of_a_futures_result_sees_the_changes_too(run, module):
    config = module(CONFIG)
    calls = module("def size(solver): return solver.size()\ndef same(x): return x")
    made = run.submit(calls.same, run.submit(config.Solver))
    keys = set()
    for size in (4, 9, 12):
        config.MESH = config.build(size) if size != 4 else config.MESH
        keys.add(run._builder.submission(calls.size, (made,), {})[1].key)
        run._builder._seed_groups.clear()  # or each repeat would have another seed, and so key
        assert run.submit(calls.size, made).result() == size
        assert list(run.map(calls.size, [made] * 2)) == [size] * 2
        assert list(run.map(lambda _, solver: solver.size(), [0], solver=made)) == [size]
        run._builder._seed_groups.clear()
    assert len(keys) == 3


def test_a_member_of_an_enum_and_a_threads_own_values(run, module):
    config = module("""
        import enum, threading
        class Scheme(enum.Enum): UPWIND, CENTRAL = 1, 2
        SCHEME, LOCAL = Scheme.UPWIND, threading.local()
        def seen(): return SCHEME is Scheme.CENTRAL, LOCAL.order
    """)
    config.SCHEME, digests = config.Scheme.CENTRAL, set()
    for config.LOCAL.order in (2, 4):
        assert run.submit(config.seen).result() == (True, config.LOCAL.order)
        digests.add(str(run._builder.definitions.of(task(config.seen), []).additions))
    assert len(digests) == 2
    assert run.submit(abs, -1).result() == 1


def test_an_imported_function_is_sent_only_if_a_change_chose_it(run, module):
    config = module("FAST = False")
    name = config.__name__
    exact = module(f"import {name}\ndef flux(): return 'exact', {name}.FAST")
    fast = module("def flux(): return 'fast'")
    config.FAST = True
    plain = module(f"from {exact.__name__} import flux\ndef seen(): return flux()")
    choosing = module(f"""
        import {name}
        if {name}.FAST: from {fast.__name__} import flux
        else: from {exact.__name__} import flux
        def seen(): return flux()
    """)
    assert run.submit(choosing.seen).result() == "fast"
    assert run.submit(plain.seen).result() == ("exact", True)
    assert additions(run, plain.seen) == {}


def test_only_what_format_1_never_delivered_is_added_to_the_key(run, module):
    config = module(CONFIG)
    assert additions(run, config.seen) == additions(run, config.cached) == {}
    config.STEPS, config.MESH = 20, config.build(5)
    assert additions(run, config.steps) == {}
    assert additions(run, config.seen) == {"MESH": True}


def test_watching_does_not_break_an_import(module):
    config = module("""
        class Unbound:
            def __call__(self): pass
            def __getattribute__(self, name): raise RuntimeError("outside of a request")
        PROXY, NESTED, x = Unbound(), [], 1
        for _ in range(5000): NESTED = [NESTED]
    """)
    config.x = 2
    formula = module(f"from {config.__name__} import x\nSUM = x{' + x' * 1200}")
    assert snapshot_of(formula.__name__).uncertain == {"x", "SUM"}


def test_importing_a_large_package_reads_each_global_a_few_times(module, tmp_path, monkeypatch):
    config = module("N = 1")
    config.N = 2
    (package := tmp_path / "large_package").mkdir()
    (package / "__init__.py").write_text("".join(f"from . import m{n}\n" for n in range(1, 60)))
    (package / "m0.py").write_text(f"from {config.__name__} import N\nX = [N]")
    for n in range(1, 60):
        (package / f"m{n}.py").write_text(f"from . import m{n - 1}\nX, Y = m{n - 1}.X, 0\nZ = 0")
    looks = []
    monkeypatch.setattr(ModuleSnapshot, "changed_names", spy(ModuleSnapshot.changed_names, looks))
    module("import large_package")
    assert 0 < looks.count(config.__name__) <= 3
    assert snapshot_of("large_package.m59").uncertain == {"X", "Y"}


def spy(method, names):
    return lambda self: names.append(self.name) or method(self)


def test_using_a_librarys_object_is_no_change(module):
    config = module("""
        import logging, pint
        from mpmath import mp
        from random import randint
        UNITS, LOG = pint.UnitRegistry(), logging.getLogger("study")
    """)
    config.UNITS("3 km").to("mile")
    config.LOG.debug(config.randint(0, 9))
    with config.mp.workdps(50):
        assert not snapshot_of(config.__name__).changed_names()
    config.UNITS.force_ndarray = True
    assert snapshot_of(config.__name__).changed_names() == {"UNITS"}


@pytest.mark.slow
def test_changes_before_ranktide_is_imported_and_in_the_module_that_imports_it(tmp_path):
    study = Study(tmp_path, "")
    (tmp_path / "config.py").write_text(
        textwrap.dedent(CONFIG) + "def setup():\n global LOG\n LOG = 'set up'"
    )
    (tmp_path / "tasks.py").write_text(
        "from ranktide.orchestrator import task\nGRID = sorted([1])\n@task\ndef grid(): return GRID"
    )
    (tmp_path / "solver.py").write_text(
        textwrap.dedent("""
            import types
            SCHEME, LIMITS = types.SimpleNamespace(order=1), {"steps": len("a")}
            def tune(**given):
                for name, value in given.items(): setattr(SCHEME, name, value)
            FORCING, WALL = lambda: 0, (lambda level: lambda: level)(1)
            def seen(): return SCHEME.order, LIMITS, FORCING(), WALL()
        """)
    )
    (tmp_path / "helpers.py").write_text(
        textwrap.dedent("""
            import config, solver
            def configure(**given):
                for name, value in given.items(): setattr(config, name, value)
                solver.LIMITS.update(steps=5)
        """)
    )
    study.path.write_text(
        textwrap.dedent("""
            import config as c
            c.MESH = c.build(3)
            options = c.OPTIONS
            options.dt = 0.25
            c.setup()
            del c.GONE
            import helpers
            helpers.configure(NEW=1)
            helpers.solver.tune(order=4)
            import solver
            solver.FORCING, solver.WALL = lambda: 7, (lambda level: lambda: level)(2)
            import tasks
            tasks.GRID.append(2)
            from ranktide.orchestrator import Run
            with Run("run", cpus=1) as run:
                for function in (c.seen, c.log, c.names, tasks.grid, helpers.solver.seen):
                    assert run.submit(function).result() == function(), function
                print(*run.map(c.spoil, range(2)), *run.map(c.cached, [1, 2]))
        """)
    )
    assert study.run().stdout == "(3, 0.25) (3, 0.25) (True, 1) (True, 2)\n"


def test_an_advanced_generator_is_refused_by_name(run, module):
    config = module("CASES = (2 * n for n in range(9))\ndef first(): return next(CASES)")
    assert run.submit(config.first).result() == next(config.CASES) == 0
    with pytest.raises(TypeError, match=r"CASES, which the workflow has changed"):
        run.submit(config.first)


def test_changes_to_the_environment_reach_later_calls(run, monkeypatch):
    before = run.submit(os.getenv, "STUDY_MODE")
    monkeypatch.setenv("STUDY_MODE", "fine")
    monkeypatch.setenv("OMP_NUM_THREADS", "77")
    assert (before.result(), run.submit(os.getenv, "STUDY_MODE").result()) == (None, "fine")
    assert run.submit(os.getenv, "OMP_NUM_THREADS").result() == "1"
    monkeypatch.delenv("STUDY_MODE")
    assert run.submit(os.getenv, "STUDY_MODE").result() is None


@pytest.mark.slow
def test_a_notebook_that_reloads_a_module_and_then_changes_it(tmp_path):
    (tmp_path / "config.py").write_text("GRID = sorted([1])\ndef grid(): return GRID")
    cells = [
        "import config, importlib\nconfig.GRID.append(2)",
        "from ranktide.orchestrator import Run\nrun = Run('run', cpus=1)",
        "print(run.submit(config.grid).result())",
        "importlib.reload(config)\nconfig.GRID.append(3)",
        "print(run.submit(config.grid).result())",
    ]
    study = Study(tmp_path, "")
    # `_ih` is where IPython keeps the cells that have run.
    study.path.write_text(f"_ih = []\nfor cell in {cells}:\n _ih.append(cell)\n exec(cell)")
    assert study.run().stdout == "[1, 2]\n[1, 3]\n"
