"""Draws from the global generators: repeatable, distinct, and led by the workflow's seed."""

import copy
import enum
import json
import math
import random
import sys
import time
from pathlib import Path
from random import gauss
from types import SimpleNamespace

import numpy as np
import pytest
from studies import Study

from ranktide.orchestrator import task
from ranktide.orchestrator.keys.fingerprint import Fingerprint
from ranktide.orchestrator.keys.value_digest import digest_of
from ranktide.orchestrator.randomness import mersenne_twister
from ranktide.orchestrator.randomness.workflow_seed import (
    UNSEEDED,
    _first_seen,
    note_torchs_own_seed,
    workflow_seed,
)
from ranktide.workers import context
from ranktide.workers.calls.randomness import Seeder


@pytest.fixture(autouse=True)
def unseeded(monkeypatch):
    """As in a new process, whatever other tests have seeded."""
    monkeypatch.setattr(sys, "meta_path", sys.meta_path[:])

    def forget_seeds():
        random.seed()
        np.random.seed()
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(_first_seen["torch"])

    forget_seeds()
    yield
    forget_seeds()


def test_the_twister_runs_backwards():
    generator = random.Random(0)
    blocks = []
    for _ in range(3):
        generator.getrandbits(32 * mersenne_twister.WORDS)
        blocks.append(mersenne_twister.block_of(generator.getstate()[1][:-1]))
    assert [mersenne_twister.previous(block) for block in blocks[1:]] == blocks[:-1]
    assert not any(map(mersenne_twister.comes_from_seed, blocks))


@pytest.mark.parametrize(
    ("library", "seeds"),
    [
        (random, [0, 1, 2**70, 0.5, "replicate a", b"b", "a" * 1001, "a" * 1000 + "b", "a" * 9000]),
        (np.random, [0, 1, [1, 2], [1, 2, 3], range(299), range(300)]),
    ],
)
def test_the_workflows_seed_is_found_whatever_it_has_drawn(library, seeds):
    found = set()
    for seed in seeds:
        after = set()
        for draws in (5000, 0, 1, 312):
            library.seed(seed)
            for _ in range(draws):
                library.random()
            after.add(workflow_seed())
            library.seed()
            assert workflow_seed() == UNSEEDED
        [only] = after
        found.add(only)
    assert len(found - {UNSEEDED}) == len(seeds)


@pytest.mark.parametrize("as_seed", [int, lambda seed: range(seed, 1000)])
def test_numpys_seed_counts_even_where_the_search_does_not_find_it(monkeypatch, as_seed):
    monkeypatch.setattr(mersenne_twister, "MOST_BLOCKS", 4)

    def after_many_draws(seed):
        np.random.seed(as_seed(seed))
        np.random.rand(10_000)
        return workflow_seed()

    found = [after_many_draws(seed) for seed in (1, 2, 1)]
    assert found[0] == found[2]
    assert len({*found, UNSEEDED}) == 3
    np.random.seed()
    np.random.rand(500)
    assert workflow_seed() == UNSEEDED


def test_a_seed_of_random_outlasts_any_number_of_draws(monkeypatch):
    monkeypatch.setattr(mersenne_twister, "MOST_BLOCKS", 4)

    def after(draws, seed):
        random.seed(seed)
        random.Random(7).gauss(), random.gauss(), random.randbytes(draws)
        return workflow_seed()

    assert after(100_000, 1) == after(0, 1) != after(200_000, 2) != UNSEEDED
    assert after(100_000, None) == UNSEEDED


def test_a_seed_that_a_library_takes_back_is_not_the_workflows():
    random.seed(None)
    random.random()
    assert workflow_seed() == UNSEEDED
    state = random.getstate()
    random.seed(42)
    random.setstate(state)
    assert workflow_seed() == UNSEEDED


def test_draws_without_a_seed_are_no_seed():
    before = workflow_seed(), digest_of(gauss)
    random.randbytes(10_000), np.random.rand(10_000)
    assert (workflow_seed(), digest_of(gauss)) == before
    assert before[0] == UNSEEDED


def arithmetic(x):
    time.sleep(0)
    return math.sqrt(x) + np.linalg.norm(np.ones(3)) + context().seed + len(Path.cwd().name)


def test_a_seeded_workflows_draws_stay_out_of_the_key_of_a_copy():
    random.seed(1)
    before = digest_of(gauss)
    random.random()
    assert digest_of(gauss) == before


class Mode(enum.IntFlag):
    FAST = 1


def through_a_helper():
    return np.random.rand()


def imports_inside():
    import scipy.sparse

    return scipy.sparse


@pytest.mark.parametrize(
    ("function", "draws"),
    [
        (lambda x: x, False),
        (arithmetic, False),
        (lambda: Mode.FAST, False),
        (lambda: through_a_helper(), True),
        (lambda: gauss(), True),
        (imports_inside, True),
        (lambda frame: frame.sample(3), True),
        (lambda: pytest.approx(1), True),  # any library that is not known to be quiet
        (lambda name: getattr(np, name), True),
    ],
)
def test_which_code_can_draw(function, draws):
    assert Fingerprint(function).rng_use.draws is draws


def test_members_ranks_libraries_and_replicates_all_differ():
    def draws(seed, rank, replicate):
        Seeder(rank, "cpu").seed(seed, replicate)
        return random.random(), np.random.random()

    cases = [
        (seed, rank, given) for seed in range(4) for rank in range(4) for given in (b"a", b"b")
    ]
    first = [draws(*case) for case in cases]
    assert len({value for pair in first for value in pair}) == 2 * len(cases)
    assert [draws(*case) for case in cases] == first


def test_what_a_module_does_at_import_does_not_reach_the_calls_draws(tmp_path, monkeypatch):
    (tmp_path / "seeds_at_import.py").write_text(
        "import random, numpy\nDRAWN = random.random()\nrandom.seed(0)\nnumpy.random.seed(0)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    seeder = Seeder(0, "cpu")

    def attempt():
        seeder.seed(1, UNSEEDED)
        before = random.random()
        import seeds_at_import

        return seeds_at_import, before, random.random(), np.random.random()

    first = attempt()
    assert attempt() == first
    module = sys.modules.pop("seeds_at_import")
    assert module.DRAWN not in first


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_gpus_are_seeded_only_where_the_task_has_one(monkeypatch, device):
    cpu, gpu = [], []
    torch = SimpleNamespace(
        default_generator=SimpleNamespace(manual_seed=cpu.append),
        cuda=SimpleNamespace(manual_seed_all=gpu.append),
    )
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", torch)
        Seeder(0, device).seed(1, UNSEEDED)
    assert len(cpu) == 1
    assert gpu == (cpu if device != "cpu" else [])


def test_a_retry_draws_the_same_and_copies_of_the_globals_are_the_workers(run):
    @task(retries=1)
    def member(i, uniform, state):
        drawn = [gauss(), uniform(), state.rand(), np.random.rand()]
        record = context().directory.parent.parent / f"drawn-{context().seed}"
        if context().attempt == 1:
            record.write_text(json.dumps(drawn))
            raise OSError("try again")
        return drawn, json.loads(record.read_text())

    got = list(run.map(member, range(8), uniform=random.random, state=np.random.mtrand._rand))
    assert all(second == first for second, first in got)
    assert len({value for drawn, _ in got for value in drawn}) == 32


def test_items_and_results_can_bring_the_code_that_draws(run):
    def call(function):
        return function()

    random.seed(1)
    job_of = lambda *args: run._builder.submission(call, args, {})[1]  # noqa: E731
    assert not job_of(1).seeding
    assert job_of(np.random.rand).seeding == workflow_seed()
    made = run.submit(lambda: random.random)
    assert len({*run.map(call, [made] * 3), *run.map(call, [random.random] * 3)}) == 6


def test_a_deep_copy_of_numpys_global_generator_is_the_workers_too(run):
    before = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.MT19937())  # as a new process has it
    try:
        settings = {"noise": np.random.mtrand._rand}
        items = [copy.deepcopy(settings) for _ in range(4)]
        assert len(set(run.map(lambda item: item["noise"].rand(), items))) == 4
        assert len(set(run.map(lambda _, noise: noise.rand(), range(4), **items[0]))) == 4
        own = [np.random.RandomState(0) for _ in range(2)]
        assert list(run.map(lambda one: one.rand(), own)) == [one.rand() for one in own]
    finally:
        np.random.set_bit_generator(before)


def test_batches_differ(run):
    noisy = task(lambda items: np.random.rand(len(items)), batch=4)
    assert len(set(run.map(noisy, range(16)))) == 16


REPLICATES = """
    import json, random

    def member(i):
        mark("member")
        import numpy.random
        return random.random(), numpy.random.rand()

    def plain(i):
        mark("plain")

    @task(ranks=2)
    def gang():
        return context().comm.allgather(random.random())

    @workflow
    def study(run, seed: int = -1):
        if seed >= 0:
            random.seed(seed)
        for _ in range(os.getpid() % 1000):
            random.random()
        run.submit(plain, 0)
        ranks = run.submit(gang)
        print(json.dumps([*run.map(member, range(4)), ranks.result()]))
"""


@pytest.mark.slow
def test_replicates_differ_and_each_is_repeatable(tmp_path):
    study = Study(tmp_path, REPLICATES)

    def start(*flags):
        done = study.run("--cpus", "2", *flags)
        return np.ravel(json.loads(done.stdout)).tolist(), done.ran

    unseeded, _ = start()
    seeded, ran = start("--seed", "1")
    assert len({*unseeded, *seeded}) == 20
    assert ran == ["member"] * 4
    assert start() == (unseeded, [])
    assert start("--seed", "1") == (seeded, [])
    assert start("--seed", "1", "--fresh")[0] == seeded


@pytest.mark.slow
def test_torch_is_seeded_when_a_call_imports_it_and_when_it_is_loaded(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    study = Study(
        tmp_path,
        """
        @task(retries=1)
        def member(i):
            import torch
            mark(f"{i} {torch.nn.Linear(1, 1).weight.item()}")
            assert context().attempt == 2

        @workflow
        def study(run):
            list(run.map(member, range(3)))
        """,
    )
    ran = study.run("--cpus", "1").ran
    assert ran[::2] == ran[1::2]
    assert len({line.split()[1] for line in ran}) == 3
    seeds = set()
    for seed in (0, 1, -1, 2**62, 2**62 + 1):
        torch.manual_seed(seed)
        torch.rand(seed % 5)
        seeds.add(workflow_seed())
    assert len(seeds - {UNSEEDED}) == 5
    monkeypatch.delitem(_first_seen, "torch")  # as if Ranktide were imported only now
    note_torchs_own_seed()
    assert workflow_seed() in seeds - {UNSEEDED}
    monkeypatch.undo()
