"""What a library's object computes is in its key, and its process and its history are not."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from ranktide.orchestrator import Run

pytestmark = pytest.mark.slow

PRINT_KEYS = """
import json
from key_cases import CASES, key
print(json.dumps({name: key(make(False)) for name, (make, _) in reversed(CASES.items())}))
"""


@pytest.fixture(scope="module")
def cases():
    import key_cases  # not while tests are collected, since it loads every large library

    return key_cases


def test_keys_follow_meaning_and_not_the_process_or_use(cases):
    other_start = subprocess.Popen(
        [sys.executable, "-c", PRINT_KEYS],
        cwd=Path(__file__).parent,
        env=os.environ | {"PYTHONHASHSEED": "12345"},
        stdout=subprocess.PIPE,
    )
    with other_start:
        keys, faults = {}, []
        for name, (make, use) in cases.CASES.items():
            keys[name] = cases.key(thing := make(False))
            if cases.key(make(True)) == keys[name]:
                faults.append(f"{name} has one key for two meanings")
            if use:
                use(thing)
                if cases.key(thing) != keys[name]:
                    faults.append(f"{name} has another key after use")
        elsewhere = json.loads(other_start.communicate(timeout=400)[0])
    assert not faults
    assert keys == elsewhere


def test_a_wrapper_without_options_adds_nothing_to_its_key_of_format_1(cases):
    plain = cases.numba.njit(nogil=True)(cases.double), cases.jax.jit(cases.double)
    own = cases.np.sum, cases.jnp.sum, cases.jax.nn.relu, cases.torch.nn.functional.relu
    assert not cases.Fingerprint((plain, own)).additions


@pytest.mark.parametrize("name", ["njit", "jax jit", "jax grad of its own", "custom_derivative"])
def test_options_leave_the_key_of_format_1_alone(cases, name):
    one, other = (cases.Fingerprint(cases.CASES[name][0](flag)) for flag in (False, True))
    assert one.digest == other.digest and one.additions != other.additions
    assert not any(addition.alters_results for addition in other.additions.values())


def test_a_later_rule_outdates_a_fingerprint_and_a_call_does_not(cases):
    function = cases.CASES["custom_derivative"][0](False)
    fingerprint = cases.Fingerprint(function)
    function(1.0)
    assert fingerprint.holds()
    function.defjvp(lambda primals, tangents: (primals[0], tangents[0]))
    assert not fingerprint.holds()


def scaled(tensor):
    return tensor.rule(tensor.scale)


def times(factor):
    return lambda x: factor * x


def test_a_resume_sees_the_options_of_an_argument_and_the_code_in_them(cases, tmp_path):
    for start in ([(1, 2), (1, 2)], [(2, 2), (1, 3)]):
        with Run(tmp_path / "run", cpus=1, quiet=True) as run:
            for scale, factor in start:
                tensor = cases.torch.ones(1)
                tensor.scale, tensor.rule = scale, times(factor)
                assert run.submit(scaled, tensor).result() == scale * factor
