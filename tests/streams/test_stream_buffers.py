"""Seeded properties of the buffers, the ledger's sets and the ranks' plans."""

import pickle
import subprocess
import sys
from collections import Counter
from dataclasses import FrozenInstanceError
from random import Random

import numpy as np
import pytest

from ranktide.streams import Fifo, Firo, Reservoir
from ranktide.streams.batching.planning import RankStatus, last_shares, peek_counts
from ranktide.streams.protocol.index_set import IndexSet
from ranktide.streams.receiving.policies import policy_for
from ranktide.streams.receiving.sample_buffer import SampleBuffer
from ranktide.streams.schema import Schema


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: Fifo(0), "capacity must be at least 1"),
        (lambda: Fifo(1e4), "capacity must be an integer"),
        (lambda: Fifo(True), "capacity must be an integer"),
        (lambda: Firo(10, threshold=10), "must hold its threshold"),
        (lambda: Firo(10, threshold=-1), "threshold must be at least 0"),
        (lambda: Reservoir(10, threshold=2, min_uses=0), "min_uses must be at least 1"),
        (lambda: Reservoir(10, min_uses=4, max_uses=3), "max_uses must be at least 4"),
        (lambda: Reservoir(10, seed=None), "seed must be an integer"),
    ],
)
def test_bad_settings_are_refused(make, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        make()


def test_settings_are_plain_frozen_values():
    buffer = Reservoir(np.int64(10), threshold=2, min_uses=3)
    assert pickle.loads(pickle.dumps(buffer)) == buffer
    assert repr(buffer) == repr(Reservoir(10, threshold=2, min_uses=3))
    with pytest.raises(FrozenInstanceError):
        buffer.capacity = 1


def test_imports_wait_until_they_are_needed():
    script = """
import sys
from ranktide.streams import Fifo, StreamError
from ranktide.streams.protocol import host
assert "numpy" not in sys.modules
import ranktide.streams.endpoints
assert not {"torch", "mpi4py.MPI"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def random_buffer(rng):
    size = rng.randint(1, 6)
    threshold = rng.randint(0, 12)
    capacity = threshold + size + rng.randint(0, 12)
    min_uses = rng.randint(1, 4)
    max_uses = rng.choice([None, min_uses, min_uses + 2])
    return size, rng.choice(
        [
            Fifo(capacity),
            Firo(capacity, threshold, seed=rng.randrange(9)),
            Reservoir(capacity, threshold, min_uses, max_uses, seed=rng.randrange(9)),
        ]
    )


@pytest.mark.parametrize("first_seed", range(0, 600, 100))
def test_stores_keep_their_promises_whatever_the_order_of_events(first_seed):
    for seed in range(first_seed, first_seed + 100):
        rng = Random(seed)
        size, buffer = random_buffer(rng)
        store, total = SampleBuffer(buffer, rank=0), rng.randint(0, 80)
        store.adopt(Schema.of({"id": np.array(0)}))
        drawn, landings, added = [], [], 0

        def take(count, store=store, drawn=drawn):
            batch = store.take(count)
            assert batch["id"].tolist() == batch.index.tolist()
            drawn.extend(batch["id"].tolist())
            return batch["id"].tolist()

        while added < total:
            assert len(store.policy.held()) <= buffer.capacity, seed
            assert store.room() > 0 or store.available() >= size, f"stuck with seed {seed}"
            event = rng.random()
            store.by_sample = not isinstance(buffer, Reservoir) and rng.random() < 0.5
            if event < 0.25 and (store.room() > 0 or event < 0.02):  # at times on lapsed credit
                count = min(rng.randint(1, max(store.room(), 3)), total - added)
                ids = np.arange(added, added + count)
                store.add(ids.view(np.uint8).reshape(count, 8), 0, added)
                added += count
            elif event < 0.4 and (landing := store.reserve()):
                landing[1][:] = 0xFF
                landings.append(landing)
            elif event < 0.45 and landings:
                store.abandon(landings.pop()[0])
            elif event < 0.6 and landings:
                row, record = landings.pop()
                record.view(np.int64)[0] = added
                store.land(row, record, 0, added)
                added += 1
            elif store.by_sample and (sample := next(store.one_by_one(), None)):
                assert sample["id"] == sample.index, seed
                drawn.append(sample.index)
            elif store.available() >= size:
                floor = getattr(buffer, "threshold", 0) + size * isinstance(buffer, Firo)
                assert len(store.policy.held()) >= floor, seed
                assert len(set(take(size))) == size, seed
        store.end()
        promised, before = store.available(), len(drawn)
        while store.available():
            take(min(size, store.available()))
        assert len(drawn) - before == promised, seed

        uses, least = Counter(drawn), getattr(buffer, "min_uses", 1)
        most = getattr(buffer, "max_uses", 1) or len(drawn)
        assert all(least <= uses[sample] <= most for sample in range(total)), seed
        assert store.policy.used == total * least, seed
        assert not isinstance(buffer, Fifo) or drawn == list(range(total)), seed
        assert store.stored() >= min(promised, 1), seed
        if store.stored():
            repeats = store.repeat(30)
            assert repeats["id"].tolist() == repeats.index.tolist(), seed


def draws(buffer, rank=0, count=10):
    policy = policy_for(buffer, lambda rows: None, rank)
    policy.add(list(range(buffer.capacity)))
    return policy.draw(count)


@pytest.mark.parametrize("kind", [Firo, Reservoir])
def test_draws_are_uniform_and_follow_the_seed(kind):
    counts = Counter(row for seed in range(2000) for row in draws(kind(20, seed=seed), count=5))
    assert all(420 < counts[row] < 580 for row in range(20))  # 500, within four deviations
    assert draws(kind(50)) == draws(kind(50))
    assert draws(kind(50)) not in (draws(kind(50, seed=1)), draws(kind(50), rank=1))


@pytest.mark.parametrize("seed", range(5))
def test_index_sets_match_sets(seed):
    rng = Random(seed)
    for _ in range(100):
        runs, model = IndexSet(), set()
        for _ in range(rng.randrange(12)):
            start = rng.randrange(40)
            stop = start + rng.randint(1, 6)
            assert runs.overlaps(start, stop) == bool(model & set(range(start, stop)))
            if rng.random() < 0.7:
                runs.add(start, stop)
                model.update(range(start, stop))
            else:
                runs.remove(start, stop)
                model.difference_update(range(start, stop))
        assert (len(runs), runs.stop) == (len(model), max(model, default=-1) + 1)
        assert runs.first_missing() == min(set(range(50)) - model)
        copy = IndexSet()
        copy.add_encoded(runs.encode())
        for index in range(50):
            changes = (i for i in range(index, 50) if (i in model) != (index in model))
            assert copy.run_at(index) == (index in model, next(changes, None))


def status(available, received):
    return RankStatus(available, available, received, received, 0, True, 0, 0, 0, 0, 0)


@pytest.mark.parametrize("fill", [False, True])
def test_the_last_batches_are_equal_and_repeat_only_what_they_must(fill):
    for seed in range(300):
        rng = Random(seed)
        ranks, size = rng.randint(1, 5), rng.randint(1, 6)
        received = [rng.choice([0, rng.randrange(25)]) for _ in range(ranks)]
        left, repeats = list(received), 0
        while sum(left):
            lengths = [0] * ranks
            for share in last_shares(list(map(status, left, received)), size, fill=fill):
                assert received[share.source], seed
                lengths[share.target] += share.count
                left[share.source] -= 0 if share.repeated else share.count
                repeats += share.count if share.repeated else 0
            assert min(left) >= 0 and len(set(lengths)) == 1, seed
            assert lengths[0] == size or not (fill or sum(left)), seed
        assert repeats < (ranks * size if fill else ranks), seed

        wanted = rng.randint(1, 30)
        counts = peek_counts(list(map(status, received, received)), wanted)
        assert sum(counts) == min(wanted, sum(received)), seed
        assert all(map(int.__le__, counts, received)), seed
