"""The C kernels against numpy, which defines them, and the whole extension under a sanitizer."""

import os
import shutil
import subprocess
import sys
import zipfile

import ml_dtypes
import numpy as np
import pytest
from collective_rig import passes

from ranktide.collectives.acceleration import native, why_absent
from ranktide.collectives.algorithms.compression import Codec
from ranktide.collectives.algorithms.reduction import kernel_for

from support import ROOT

UFUNCS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}


def awkward_floats(rng, count):
    """Heavy tails, with stretches of zeros, subnormal numbers and every kind of bit pattern."""
    values = rng.standard_cauchy(count).astype("f4")
    values[256:512] = 0
    values[512:768] *= np.float32(1e-43)
    values[768:2000] = rng.integers(2**32, size=len(values[768:2000]), dtype="u4").view("f4")
    special = [np.nan, np.inf, -np.inf, np.finfo("f4").max, np.finfo("f4").min]
    values[2050:2055] = special[: len(values[2050:2055])]
    return values


def test_the_extension_is_built():
    assert native is not None, why_absent


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("op", UFUNCS)
@pytest.mark.parametrize("count", [2, 3])
def test_every_16_bit_value_is_reduced_as_numpy_would(dtype, op, count):
    rng = np.random.default_rng(count)
    parts = [rng.permutation(2**16).astype("u2").view(dtype) for _ in range(count)]
    native.reduce(kernel_for(op, np.dtype(dtype)), parts, out := np.empty_like(parts[0]), 1)
    with np.errstate(all="ignore"):
        expected = UFUNCS[op].reduce([part.astype("f4") for part in parts]).astype(dtype)
        np.testing.assert_array_equal(out.astype("f4"), expected.astype("f4"))


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("count", [0, 1, 255, 257, 5003])
@pytest.mark.parametrize("feedback", [False, True])
def test_the_codecs_give_the_bytes_that_numpy_gives(int8, count, feedback):
    values, seen = awkward_floats(np.random.default_rng(count), count), []
    for codec in (Codec(int8, accelerated=True), Codec(int8, accelerated=False)):
        residual, total = np.zeros(count, "f4") if feedback else None, np.empty(count, "f4")
        for step in range(3):
            message = codec.encode(values, residual)
            codec.decode(message, total, add=step > 0)
            if step == 0:
                special = ~np.isfinite(values)
                np.testing.assert_array_equal(total[special], values[special])
                assert not int8 or np.isfinite(total[~special]).all()
        seen.append((message, total, residual))
    np.testing.assert_equal(*seen)


def test_arrays_that_do_not_fit_are_refused():
    kernel, x = kernel_for("sum", np.dtype("f4")), np.ones(8, "f4")
    for parts in ([x, x[:4]], [x, np.ones(16, "f4")[::2]], [x, b"text"], [x]):
        with pytest.raises(ValueError):
            native.reduce(kernel, parts, x, 1)
    with pytest.raises(ValueError):
        native.encode(True, x, None, np.empty(8, "u1"))


def built_wheel(folder, **env):
    """Unpacked, from a copy of the source's distribution, so that MANIFEST.in is tested too."""
    source = folder / "source"
    ignored = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build", "runs", "tests")
    shutil.copytree(ROOT, source, ignore=ignored)
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source]
    done = subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    [wheel] = folder.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(folder / "site")
    # An editable install's finder would supply the checkout's own extension.
    (folder / "site" / "sitecustomize.py").write_text(
        "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in repr(f)]"
    )
    return folder / "site"


@pytest.mark.slow(seconds=100)
def test_the_extension_is_clean_under_address_sanitizer(tmp_path):
    flags = "-fsanitize=address,undefined -fno-sanitize-recover=all"
    site = built_wheel(tmp_path, CFLAGS=flags, LDFLAGS=flags)
    libraries = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libubsan.so")
    ]
    env = {
        "PYTHONPATH": str(site),
        "PYTHONMALLOC": "malloc",
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0",
        "UCX_MEM_EVENTS": "no",  # UCX would hook the allocator too.
        "STEPS": "3000",
    }
    where = "from ranktide.collectives import _native; print(_native.__file__)"
    loaded = subprocess.check_output([sys.executable, "-c", where], env=os.environ | env, text=True)
    with open(loaded.strip(), "rb") as file:
        assert loaded.startswith(str(site)) and b"__asan_report" in file.read()
    values = "values,shared_arrays,many_small_operations"
    passes("fault_scenarios.py", f"{values},mismatches,interrupted", "aa", env=env)
    passes("value_scenarios.py", values, "aaa", "compression", "aba", env=env)


@pytest.mark.slow
def test_without_a_compiler_the_install_works_and_doctor_says_so(tmp_path):
    site = built_wheel(tmp_path, CC="/no/such/compiler")
    assert not list(site.rglob("*.so"))
    env = {"PYTHONPATH": str(site)}
    assert passes("value_scenarios.py", "values", "aa", env=env).split()[1] == "numpy"
    doctor = "from ranktide.orchestrator.cli import main; main()"
    said = subprocess.check_output([sys.executable, "-c", doctor, "doctor"], env=os.environ | env)
    assert b"Native code: not in use" in said and b"C compiler" in said
