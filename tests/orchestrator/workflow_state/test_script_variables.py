"""What a call does to the script's variables does not reach the next call."""

import ast
import dataclasses
import functools
import pickle
import threading
from types import SimpleNamespace

import cloudpickle
import numpy as np
import pytest

from ranktide.orchestrator import Permanent, Run
from ranktide.orchestrator.keys.value_digest import describe
from ranktide.orchestrator.workflow_state import task_state
from ranktide.workers.workflow_state import script_variables
from ranktide.workers.workflow_state.script_variables import ScriptVariables

DESCRIBER = pickle.dumps(describe)
PREAMBLE = """
TABLE, GRID, STEPS, FAST = {"dt": [1]}, np.zeros((2, 20_000), order="F"), 8, object()
ALIAS, CACHE, CALLS, HELD = TABLE["dt"], {}, 0, {"model": None}

@dataclasses.dataclass
class Solver:
    dt: float = 1.0
    seen: list = dataclasses.field(default_factory=list)
    options, order = {"cfl": 1}, 1
    def refine(self): self.dt /= 2

SOLVER = Solver()

def grown(values):
    values += [0]
    return len(values)
"""


def script(source):
    """The function `member` of a script with that source."""
    namespace = {"__name__": "__main__", "np": np, "dataclasses": dataclasses}
    exec(PREAMBLE + source, namespace)
    return namespace["member"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with Run(tmp_path_factory.mktemp("run"), cpus=1, quiet=True) as one_worker:
        yield one_worker


@pytest.mark.parametrize(
    "source",
    [
        "def member(_): d = TABLE; d[len(d)] = 0; return len(d)",
        "def member(_): return grown(TABLE['dt']), len(ALIAS)",
        "def member(_): SOLVER.refine(); return SOLVER.dt, Solver().seen, type(SOLVER) is Solver",
        "def member(_): np.add(GRID, 1, out=GRID); return GRID.sum()",
        "def member(_):\n global STEPS\n STEPS *= 2\n return STEPS",
        "def member(_): s = Solver; s.options['cfl'] /= 2; s.order += 1; return s.options, s.order",
        "def member(_, given=[1], *, named=[1]): return grown(given), grown(named)",
        "def member(_, mode=FAST): return grown(ALIAS), mode is FAST",
        "def member(_): member.count += 1; return member.count\nmember.count = 1",
        "M = [FAST]\ndef member(_): was = M[0] is FAST; M[0] = object(); return was",
        "M = [SOLVER]\ndef member(_): was = M[0] is SOLVER; M[0] = Solver(); return was",
        "member = (lambda held: lambda _: grown(held))([1])",
    ],
)
def test_each_call_gives_what_a_first_direct_call_would(run, source):
    assert list(run.map(script(source), range(4))) == [script(source)(0)] * 4


def test_empty_variables_last_as_caches(run):
    member = script("""
def member(i):
    global CALLS
    CALLS += 1
    CACHE[i], HELD["model"] = i, HELD["model"] or f"model {i}"
    return CALLS, len(CACHE), HELD["model"], grown(ALIAS)
""")
    assert list(run.map(member, range(3)))[-1] == (3, 3, "model 0", 2)


def on_a_worker(source, written=()):
    member = cloudpickle.loads(cloudpickle.dumps(script(source)))
    return member.__globals__, ScriptVariables("member", [member], set(written), DESCRIBER)


def test_unchanged_values_and_compiled_functions_stay_the_same_objects():
    member = cloudpickle.loads(cloudpickle.dumps(script("def member(): return TABLE")))
    table = member.__globals__["TABLE"]
    table["flux"] = flux = functools.cache(abs)
    variables = ScriptVariables("member", [member], set(), DESCRIBER)
    variables.reset()
    assert member() is table
    table["lock"] = threading.Lock()  # which cannot be compared
    variables.reset()
    assert member() == {"dt": [1], "flux": flux}


def test_a_change_to_a_small_value_is_never_late_and_has_no_large_array_copied():
    namespace, variables = on_a_worker("def member(): return TABLE, GRID")
    grid = namespace["GRID"]
    for _ in range(5):
        variables.reset()
    namespace["TABLE"]["dt"].append(2)
    variables.reset()
    assert namespace["TABLE"] == {"dt": [1]} and namespace["GRID"] is grid


def test_caches_that_mere_use_fills_stay_and_fail_no_call():
    namespace, variables = on_a_worker("""
import scipy.sparse, scipy.spatial
MESH = scipy.spatial.Delaunay(np.random.default_rng(0).random((3000, 2)))
MATRIX = scipy.sparse.csr_array(([1.0, 2.0], [0, 1], [0, 1, 2]))
def member(): return MESH, MATRIX
""")
    for _ in range(5):
        variables.reset()
    transform = namespace["MESH"].transform
    assert namespace["MATRIX"].has_canonical_format
    for _ in range(20):
        variables.reset()
    assert namespace["MESH"].transform is transform


def test_a_models_mode_and_gradients_are_reset_without_copying_its_weights():
    torch = pytest.importorskip("torch")
    source = "import torch\nNET = torch.nn.Linear(200, 200)\ndef member(): return NET"
    namespace, variables = on_a_worker(source, ["NET"])
    address, weight = namespace["NET"].weight.data_ptr(), namespace["NET"].weight.clone()
    for _ in range(3):
        namespace["NET"].eval()(torch.ones(200)).sum().backward()
        variables.reset()
        net = namespace["NET"]
        assert net.training and net.weight.grad is None and net.weight.data_ptr() == address
    net.weight.data.zero_()
    variables.reset()
    assert namespace["NET"].weight.equal(weight)


def test_only_the_tasks_own_writes_have_a_large_value_compared_before_each_call(monkeypatch):
    source = """
def member(i): NET.eval(); GRID[i] = 0; TABLE.clear()
def main(): NET.load_state_dict({}); ALIAS[0] = 1
"""
    monkeypatch.setattr(task_state, "script", lambda: SimpleNamespace(trees=[ast.parse(source)]))
    assert task_state.written_in_script([script(source)]) == {"GRID", "TABLE"}


@pytest.mark.parametrize("written", [(), ["GRID"]])
def test_a_large_value_is_compared_seldom_and_a_late_find_is_an_error(monkeypatch, written):
    clock = SimpleNamespace(monotonic=iter(range(10**6)).__next__)  # comparing takes one tick
    monkeypatch.setattr(script_variables, "time", clock)
    namespace, variables = on_a_worker("def member(): return GRID", written)
    for _ in range(5):
        variables.reset()
    namespace["GRID"][0, 0] = 1
    if not written:
        variables.reset(), variables.reset()
        with pytest.raises(Permanent, match=r"one of GRID\), and up to 3 later.*--rerun member"):
            variables.reset()
    for _ in range(3):
        variables.reset()
        assert not namespace["GRID"].any()
        namespace["GRID"][0, 0] = 1
