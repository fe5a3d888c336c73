"""Only a real script shows this, since a test's own functions can be imported."""

import json

import pytest
from studies import Study

SCRIPT = """
import collections, dataclasses, enum, functools, multiprocessing as mp, threading
from concurrent.futures import ProcessPoolExecutor
import physics

mark("top level")
SCALE, offset, lock = 10, None, None
Pair = collections.namedtuple("Pair", "a b")

class Phase(enum.Enum):
    GAS = 1

class Diverged(Exception):
    pass

@dataclasses.dataclass
class Point:
    x: int
    phase: Phase = Phase.GAS

    def scaled(self, _):
        return Point(self.x * SCALE)

class Child(mp.get_context("spawn").Process):
    def run(self):
        self._args[0].put(Point(physics.G))

def set_up(value):
    global offset
    offset = value

def shifted(point):
    return Pair(Point(point.x + offset), physics.gravity())

@functools.cache
def factorial(n):
    return n * factorial(n - 1) if n else 1

def diverge(_):
    raise Diverged

def remember(value):
    global kept
    kept = value

def recall(_):
    return kept

def nested(method):
    with mp.get_context(method).Pool(1) as pool:
        return pool.map(Point(2).scaled, [0])

def pools(method, initializer, function):
    global lock
    lock, context = threading.Lock(), mp.get_context(method)
    with context.Pool(1, set_up, (5,)) as pool:
        assert pool.map(shifted, [Point(1)]) == [Pair(Point(6), 9)]
        assert pool.map(lambda x: x * SCALE, [2]) == [20]
        assert pool.map(factorial, [4]) == [24]
        try:
            pool.map(diverge, [0])
        except Diverged:
            mark("diverged")
    with ProcessPoolExecutor(1, context, initializer, (method,)) as pool:
        assert pool.submit(function, 0).result() == method
        return pool.submit(nested, method).result()

def own_process():
    Child(args=(queue := mp.get_context("spawn").Queue(),)).start()
    return queue.get(timeout=60)

def with_kept_pool(function):
    return physics.pool().map(function, [Point(3)])

def first(point):
    return point.x

def second(point):
    return point.scaled(0)

@workflow
def study(run, methods: str):
    run.submit(first, Point(0)).result()
    Path("physics.py").write_text("raise ImportError('edited')")
    for method in methods.split():
        assert run.submit(task(pools, timeout=60), method, remember, recall).result() == [Point(20)]
    if "spawn" in methods:
        assert run.submit(own_process).result() == Point(9)
    kept_pool = task(with_kept_pool, timeout=60)
    assert list(run.map(kept_pool, [first, second])) == [[3], [Point(30)]]
"""
PHYSICS = """
import functools, multiprocessing
G = 9
def gravity():
    return G
@functools.cache
def pool():
    return multiprocessing.get_context("fork").Pool(1)
"""


@pytest.mark.parametrize(
    "methods", ["fork", pytest.param("spawn forkserver", marks=pytest.mark.slow)]
)
def test_children_use_the_scripts_functions_and_classes(tmp_path, methods):
    (tmp_path / "physics.py").write_text(PHYSICS)
    done = Study(tmp_path, SCRIPT).run("--cpus=1", f"--methods={methods}")
    assert done.ran == ["diverged"] * len(methods.split()) + ["top level"]


LOADER = """
import collections, json

Row = collections.namedtuple("Row", "x")

class Squares:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return Row(index**2)

def load(method):
    from torch.utils.data import DataLoader

    rows = list(DataLoader(Squares(), 2, num_workers=1, multiprocessing_context=method, timeout=90))
    assert type(rows[0]) is Row
    return [row.x.tolist() for row in rows]

@workflow
def study(run):
    print(json.dumps(list(run.map(load, ["fork", "spawn"]))))
"""


@pytest.mark.slow
def test_the_workers_of_a_data_loader_do_too(tmp_path):
    done = Study(tmp_path, LOADER).run("--cpus=1")
    assert json.loads(done.stdout) == [[[0, 1], [4, 9]]] * 2
