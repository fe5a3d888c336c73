"""A task gets the workflow's settings of libraries, and not those of the task before it."""

import decimal
import json
import textwrap

import mpmath
import numpy as np
import pytest
from studies import Study

from ranktide.orchestrator import Run, task


def additions(run, function):
    found = run._builder.definitions.of(task(function), []).additions
    return {label: one.alters_results for label, one in found.items()}


def third():
    import mpmath

    return str(mpmath.mpf(1) / 3), str(decimal.Decimal(1) / 3), np.geterr()["divide"]


def third_at_own_precision():
    mpmath.mp.dps = 5
    decimal.getcontext().prec = 5
    np.seterr(divide="ignore")
    return third()


def apply(function):
    return function()


def test_settings_arrive_and_no_call_changes_them_for_the_next(tmp_path):
    with Run(tmp_path, cpus=1, quiet=True) as run:
        for digits in (40, 20):
            with (
                mpmath.workdps(digits),
                decimal.localcontext(prec=digits),
                np.errstate(all="raise"),
            ):
                assert run.submit(third).result() == third()
                assert run.submit(third_at_own_precision).result()[0] == "0.33333"
                assert run.submit(third).result() == third()
        assert run.submit(third).result() == third()
        assert list(run.map(apply, [third_at_own_precision, third]))[1] == third()


def test_only_settings_that_differ_are_in_the_key_and_few_alter_old_results(run):
    assert additions(run, third) == {}
    with mpmath.workdps(50), np.errstate(divide="raise"):
        assert additions(run, third) == {
            "mpmath's precision": True,
            "numpy's error handling": False,
        }
        assert not any(additions(run, third_at_own_precision).values())
        assert not any(additions(run, lambda: 1).values())


@pytest.mark.slow
def test_assignments_to_a_library_and_what_imports_set(tmp_path):
    library = tmp_path / "site-packages" / "solver"
    library.mkdir(parents=True)
    (library / "__init__.py").write_text("from . import config\ndef step(): return 'stock'")
    (library / "config.py").write_text("TOL, ORDER, LIMITS = 1e-3, 2, {'steps': 1}")
    (tmp_path / "precise.py").write_text("import mpmath\nmpmath.mp.dps = 30")
    study = Study(
        tmp_path,
        """
        import solver, solver.config as options
        solver.config.TOL = 1e-9
        options.LIMITS["steps"] = 7
        solver.step = lambda: "patched"
        def seen(_):
            mark("seen")
            import solver
            config = solver.config
            found = config.TOL, config.LIMITS["steps"], solver.step()
            config.TOL = config.LIMITS["steps"] = None
            return found
        def loaded():
            return {"solver", "mpmath"} & set(sys.modules)
        def digits(_):
            import mpmath
            found, mpmath.mp.dps = mpmath.mp.dps, 5
            return found
        def precise_digits(_):
            import precise
            return digits(0)
        @workflow
        def study(run: Run):
            assert not run.submit(loaded).result()
            print(*run.map(seen, range(2)))
            for function, count in ((digits, 2), (precise_digits, 2), (digits, 3)):
                print(*run.map(function, range(count)))
        """,
    )
    study.env["PYTHONPATH"] = str(library.parent)
    assert study.run("--cpus", "1").stdout.splitlines() == [
        "(1e-09, 7, 'patched') (1e-09, 7, 'patched')",
        *("15 15", "30 30", "15 15 15"),
    ]
    study.edit("solver.step =", "options.ORDER = 2\nsolver.step =")
    assert study.run("--cpus", "1").ran == []
    study.edit("1e-9", "1e-6")
    assert "1e-06" in study.run("--cpus", "1").stdout


@pytest.mark.slow
def test_torch_and_jax(tmp_path):
    study = Study(tmp_path, "")
    source = """
        import collections, json, jax, torch
        jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_debug_key_reuse", True)
        from ranktide.orchestrator import Run, task
        from mpmath import mp, mpf
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision("highest")

        def seen():
            import jax, torch
            backends, one = torch.backends, torch.ones(1)
            return (
                str(jax.numpy.ones(1).dtype), jax.config.jax_default_matmul_precision,
                jax.config.jax_debug_key_reuse, jax.config.jax_check_tracer_leaks,
                str(one.dtype), str(one.device), torch.is_grad_enabled(),
                backends.cudnn.benchmark, backends.cudnn.allow_tf32,
                backends.cuda.matmul.allow_tf32,
                torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled(),
                str(mpf(1) / 3), mp.dps,
            )
        def change(mixed=False):
            jax.config.update("jax_enable_x64", False)
            jax.config.update("jax_default_matmul_precision", "float32")
            jax.config.update("jax_check_tracer_leaks", True)
            torch.set_default_dtype(torch.float64)
            torch.set_default_device("meta")
            torch.set_grad_enabled(False)
            torch.use_deterministic_algorithms(True)
            torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = False
            torch.set_float32_matmul_precision("medium")
            mp.dps = 40
            if mixed:
                torch.backends.fp32_precision = torch.backends.cudnn.conv.fp32_precision = "tf32"

        with Run("run", cpus=1) as run:
            found = run._builder.definitions.of(task(seen), []).additions
            print(json.dumps({label: one.alters_results for label, one in found.items()}))
            assert run.submit(seen).result() == seen()
            run.submit(change, mixed=True).result()
            assert run.submit(seen).result() == seen()
            before = seen()
            change()
            assert run.submit(seen).result() == seen() != before
            make = lambda: collections.namedtuple("Made", "dtype")(str(torch.ones(1).dtype))
            assert str(run.submit(make).result()) == "Made(dtype='torch.float64')"
    """
    study.path.write_text(textwrap.dedent(source))
    found = json.loads(study.run().stdout)
    assert found.pop("jax's jax_enable_x64") is True
    assert found["torch's backends.cudnn.benchmark"] is False
    assert not any(found.values()) and not any("fp32" in label for label in found)
