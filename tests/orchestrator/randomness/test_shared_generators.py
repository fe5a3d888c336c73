"""A generator that several calls would copy is refused by name, however it reaches them."""

import copy
import functools
import importlib
import random
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.stats
from scipy.stats import qmc

from ranktide.orchestrator import task
from ranktide.workers import context

RNG = np.random.default_rng(0)


class Model:
    def __init__(self, rng):
        self.parts = {"noise": [rng]}

    def step(self, i):
        return self.parts["noise"][0].random()


class Noisy:
    source = random.Random(1)


@dataclass(slots=True)
class Settings:
    scale: float
    rng: object


class Estimator:
    """Like scikit-learn's, which keep a generator that only `fit` makes and uses."""

    def __init__(self):
        self.random_state = 0
        self._rng = np.random.RandomState(0)

    def get_params(self):
        return {"random_state": self.random_state}


def draw(i, source):
    return source.random()


def draw_from_item(source):
    return source.random()


def from_global(i):
    return RNG.normal()


def makes_the_global_anew(i):
    global RNG
    RNG = np.random.default_rng(context().seed)
    return RNG.normal()


def makes_the_global_if_need_be(i):
    global RNG
    RNG = RNG or np.random.default_rng(context().seed)
    return RNG.normal()


def from_class(i):
    return Noisy.source.random()


def from_default(i, scale=1, noise=random.Random(2)):  # noqa: B008
    return noise.random()


def call(i, function):
    return function()


def closure():
    enclosed = np.random.RandomState(3)
    return lambda i: enclosed.rand()


def hands_on(i, rng):
    settings = Settings(1, None)
    settings.rng = rng
    return settings.rng.random()


def copies_over(i, given):
    settings = Settings(1, None)
    settings.rng = given.rng
    return settings.rng.random()


def seeds_the_global(i, model):
    np.random.seed(i)
    random.seed(i)
    return model.random.random()


def own_distribution():
    frozen = scipy.stats.norm()
    frozen.random_state = 4
    return frozen


@pytest.mark.parametrize(
    ("function", "shared", "name"),
    [
        (draw, {"source": random.Random(0)}, "the shared argument source (a random Random)"),
        (draw, {"source": np.random.default_rng()}, "argument source (a numpy Generator)"),
        (draw, {"source": np.random.RandomState(0)}, "argument source (a numpy RandomState)"),
        (draw, {"source": np.random.PCG64(0)}, "argument source (a numpy PCG64)"),
        (draw, {"source": np.random.SeedSequence(0)}, "argument source (a numpy SeedSequence)"),
        (draw, {"source": qmc.Halton(2)}, "argument source.rng"),
        (draw, {"source": own_distribution()}, "argument source.dist._random_state"),
        (draw, {"source": Model(random.Random())}, "argument source.parts['noise'][0]"),
        (draw, {"source": Settings(1, random.Random())}, "argument source.rng"),
        (draw, {"source": np.array([None, random.Random()])}, "argument source.flat[1]"),
        (draw, {"source": {random.Random()}}, "argument source (a random Random)"),
        (call, {"function": random.Random(0).random}, "argument function.__self__"),
        (call, {"function": np.random.default_rng(0).normal}, "argument function.__self__"),
        (call, {"function": functools.partial(from_global, 0)}, "the global RNG"),
        (hands_on, {"rng": random.Random(0)}, "the shared argument rng"),
        (copies_over, {"given": Settings(1, random.Random(0))}, "argument given.rng"),
        (seeds_the_global, {"model": SimpleNamespace(random=random.Random(0))}, "model.random"),
        (from_global, {}, "the global RNG"),
        (makes_the_global_if_need_be, {}, "the global RNG"),
        (from_class, {}, "the attribute Noisy.source"),
        (from_default, {}, "the default argument noise"),
        (closure(), {}, "the variable enclosed"),
        (Model(random.Random()).step, {}, "the task.__self__.parts['noise'][0]"),
        (functools.partial(draw, source=random.Random()), {}, "the task.keywords['source']"),
    ],
)
def test_a_map_is_refused_before_any_member_runs(run, function, shared, name):
    for items in (range(2), iter(range(2))):
        with pytest.raises(ValueError, match=r"default_rng\(context\(\).seed\)") as refusal:
            run.map(function, items, **shared)
        assert name in str(refusal.value)


def test_one_call_may_have_a_generator_and_a_second_may_not(run):
    rng = np.random.default_rng(5)
    assert run.submit(draw, 0, rng).result() == rng.random()  # which moves the workflow's copy on
    with pytest.raises(ValueError, match="the argument source"):
        run.submit(draw, 1, rng)
    with pytest.raises(ValueError, match="the argument source"):
        run.submit(draw_from_item, np.random.Generator(rng.bit_generator))
    assert list(run.map(draw, [0], source=random.Random(5))) == [random.Random(5).random()]


def test_items_may_not_share_one(run):
    rng = random.Random(6)
    [(_, error)] = run.map(lambda item: item["rng"].random(), [{"rng": rng}] * 2).failures()
    assert "the item['rng']" in str(error)


def test_generators_for_each_item_stay_as_they_are(run):
    children = np.random.default_rng(7).spawn(3)
    children.append(copy.deepcopy(children[0]))  # common random numbers, on purpose
    assert list(run.map(draw_from_item, children)) == [child.random() for child in children]


@pytest.mark.parametrize("kind", [random.Random, np.random.RandomState])
def test_the_workflow_may_seed_one_object_anew_for_each_call(run, kind):
    rng = kind()
    for seed in range(3):
        rng.seed(seed)
        assert run.submit(draw, 0, rng).result() == kind(seed).random()
    with pytest.raises(ValueError, match="shares a random generator"):
        run.submit(draw, 1, rng)


SEQUENCES = np.random.SeedSequence(12).spawn(3)


def test_each_call_may_take_its_own_from_a_shared_list(run):
    def from_argument(i, rngs):
        return rngs[i].random()

    def from_a_global(member):
        return np.random.default_rng(SEQUENCES[member]).random()

    def from_a_neighbour_too(i, rngs):
        return rngs[i].random() + rngs[i - 1].random()

    def from_the_first(i, rngs):
        i = 0
        return rngs[i].random()

    rngs = np.random.default_rng(13).spawn(3)
    assert list(run.map(from_argument, range(3), rngs=rngs)) == [one.random() for one in rngs]
    submitted = [run.submit(from_a_global, member) for member in range(3)]
    assert [future.result() for future in submitted] == list(map(from_a_global, range(3)))
    with pytest.raises(ValueError, match=r"the global SEQUENCES\[1\]"):
        run.submit(from_a_global, 1)
    named = {"a": random.Random(1), "b": random.Random(2)}
    [(_, error)] = run.map(from_argument, ["a", "b", "a"], rngs=named).failures()
    assert "the argument rngs['a']" in str(error)
    for function in (from_a_neighbour_too, from_the_first):
        with pytest.raises(ValueError, match="the shared argument rngs"):
            run.map(function, range(3), rngs=np.random.default_rng(14).spawn(3))


def test_batches_share_as_members_do(run):
    @task(batch=4)
    def noisy(items, rng):
        return [rng.random() for _ in items]

    assert len(set(run.map(noisy, range(4), rng=random.Random(8)))) == 4
    with pytest.raises(ValueError, match="the shared argument rng"):
        run.map(noisy, range(5), rng=random.Random(8))


def test_what_cannot_repeat_is_allowed(run):
    def reseeds(i, rng):
        rng.seed(context().seed)
        return rng.random()

    def replaces(i, settings):
        settings.rng = np.random.default_rng(context().seed)
        return settings.rng.random()

    def replaces_in_two_steps(i, settings):
        rng = np.random.default_rng(context().seed)
        settings.rng = rng
        return settings.rng.random()

    def never_draws(i, settings):
        return float(np.sqrt(settings.scale * i))

    def predicts(i, model):
        return model.random_state + random.random()

    settings = Settings(2.0, np.random.default_rng(9))
    for ensemble in (
        run.map(reseeds, range(4), rng=random.Random(9)),
        run.map(replaces, range(4), settings=settings),
        run.map(replaces_in_two_steps, range(4), settings=settings),
        run.map(makes_the_global_anew, range(4)),
        run.map(never_draws, range(4), settings=settings),
        run.map(predicts, range(4), model=Estimator()),
    ):
        assert len(set(ensemble)) == 4


def test_a_generator_in_a_result_goes_to_one_call_that_draws(run):
    made = run.submit(lambda: {"rng": np.random.default_rng(10), "size": 3})
    sizes = run.map(lambda i, state: state["size"], range(2), state=made)
    draws = run.map(lambda i, state: state["rng"].random(), range(3), state=made)
    assert list(sizes) == [3, 3]
    assert [value for _, value in draws.successes()] == [np.random.default_rng(10).random()]
    assert ["['rng']" in str(error) for _, error in draws.failures()] == [True, True]


def test_a_module_that_only_workers_import(run, tmp_path, monkeypatch):
    (tmp_path / "only_on_workers.py").write_text(
        "import random\n"
        "SEEDED = random.Random(0)\n"
        "UNSEEDED = random.Random()\n"
        "TABLE = random.Random(0).random()\n"
        "class Weather:\n"
        "    def __init__(self): self.rng = random.Random(1)\n"
        "WEATHER = Weather()\n"
        "def _inner(): return SEEDED.random()\n"
        "def noise(): return _inner()\n"
        "def rain(): return WEATHER.rng.random()\n"
        "def fine(): return TABLE + UNSEEDED.random()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)

    def noise(i):
        from only_on_workers import noise

        return noise()

    def rain(i):
        import only_on_workers

        return only_on_workers.rain()

    def fine(i):
        import only_on_workers

        return only_on_workers.fine()

    for function, name in ((noise, "SEEDED"), (rain, "WEATHER")):
        with pytest.raises(ValueError, match=f"the global only_on_workers.{name} "):
            run.map(function, range(2))
    assert len(set(run.map(fine, range(4)))) == 4
    assert "only_on_workers" not in sys.modules


@pytest.mark.slow
def test_torch_generators(run):
    torch = pytest.importorskip("torch")
    with pytest.raises(ValueError, match=r"argument source \(a torch Generator\)"):
        run.map(lambda i, source: torch.rand(1, generator=source), [0, 1], source=torch.Generator())


def test_a_generator_that_the_workflow_gives_a_module(run, tmp_path, monkeypatch):
    (tmp_path / "given_a_source.py").write_text(
        "import random\nSOURCE = random.Random()\ndef noise(): return SOURCE.random()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("given_a_source").SOURCE = random.Random(11)

    def member(i):
        import given_a_source

        return given_a_source.noise()

    with pytest.raises(ValueError, match=r"the global given_a_source\.SOURCE "):
        run.map(member, range(2))
