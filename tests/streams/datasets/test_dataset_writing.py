import errno
import os
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
from dataset_rig import add, make, ramp, ramps, write

from ranktide.streams import DatasetUnwritable, Keep, StreamError, open_dataset
from ranktide.streams.datasets.reading import read_member
from ranktide.streams.datasets.writing import virtual_file
from ranktide.streams.datasets.writing.folder import finish, reopen, scan, set_aside
from ranktide.streams.datasets.writing.shard_writer import ShardWriter
from ranktide.streams.samples import Batch, concatenate


def mappings(folder, field):
    with h5py.File(folder / "dataset.h5") as file:
        column = file["fields"][field]
        return len(column.virtual_sources()) if column.is_virtual else 0, column[...]


@pytest.mark.parametrize("seed", range(8))
def test_interleaved_deliveries_give_each_accepted_member_once(tmp_path, seed):
    rng = np.random.default_rng(seed)
    writers = [ShardWriter(tmp_path, Keep(), 600, rng.choice([0, 3000, 10**6])) for _ in range(2)]
    lengths = rng.integers(0, 12, 30)
    # Deliveries from 100 on are attempts that fail, with other values.
    sent = dict.fromkeys([*range(30), *range(100, 115)], 0)
    while sent:
        writer = writers[side := rng.integers(2)]
        ours, rows = [delivery for delivery in sent if delivery % 2 == side], []
        for delivery in rng.choice(ours, 5).tolist() if ours else ():
            first = sent[delivery]
            stop = sent[delivery] = min(first + rng.integers(1, 4), lengths[delivery % 100])
            fields = {name: array[first:] for name, array in ramp(delivery, stop).items()}
            rows.append(Batch.of(fields, np.full(stop - first, delivery), np.arange(first, stop)))
        if rows:
            writer.add(concatenate(rows))
        for delivery in [d for d in ours if sent[d] == lengths[d % 100]]:
            del sent[delivery]
            writer.accept(delivery, delivery, "k") if delivery < 100 else writer.drop(delivery)
        if writer.full:
            writer.seal()
    for writer in writers:
        writer.seal()
        writer.close()
    finish(tmp_path, dict.fromkeys(range(30), "k"))
    dataset = open_dataset(tmp_path)
    assert dataset.lengths.tolist() == lengths.tolist()
    for name in "tu":
        expected = np.concatenate([ramp(n, length)[name] for n, length in enumerate(lengths)])
        np.testing.assert_array_equal(dataset[name][:], expected)
        np.testing.assert_array_equal(mappings(tmp_path, name)[1], expected)


def test_long_members_in_flight_take_bounded_memory(tmp_path):
    writer = ShardWriter(tmp_path, Keep(), memory_bytes=2 << 20)
    tracemalloc.start()
    try:
        for step in range(100):
            for member in range(4):
                add(writer, member, {"u": np.full((2, 1 << 14), member * 100.0 + step)}, 2 * step)
        for member in range(4):
            writer.accept(member, member, "k")
        kept = writer.seal()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        writer.close()
    assert peak < 20 << 20  # of 100 MiB
    pieces = [piece["u"][:, -1] for piece in read_member(tmp_path, kept[3])]
    assert len(pieces) > 1
    np.testing.assert_array_equal(np.concatenate(pieces), 300 + np.arange(200) // 2)


def test_a_gap_or_a_change_of_fields_is_refused(tmp_path):
    writer = ShardWriter(tmp_path, Keep())
    add(writer, 0, ramp(0))
    with pytest.raises(StreamError, match="sample 5 of delivery 0 where sample 4"):
        add(writer, 0, ramp(0), first=5)
    with pytest.raises(StreamError, match="'u' is missing"):
        add(writer, 1, {"t": np.arange(2)})
    keys = write(tmp_path, ramps([0])) | write(tmp_path, [(1, {"t": np.arange(2)})])
    with pytest.raises(StreamError, match=r"Member 1 does not fit.*'u' is missing"):
        finish(tmp_path, keys)


def test_many_small_members_in_any_order_make_one_file_and_one_mapping(tmp_path):
    order = np.random.default_rng(0).permutation(20_000)
    writer = ShardWriter(tmp_path, Keep())
    writer.add(Batch.of({"y": order * 2.0}, order, np.zeros_like(order)))
    for member in order.tolist():
        writer.accept(member, member, "k", {"x": member / 2})
    writer.seal()
    finish(tmp_path, dict.fromkeys(range(20_000), "k"))
    assert len(list(tmp_path.glob("shards/*"))) == 1
    count, values = mappings(tmp_path, "y")
    assert count == 1
    np.testing.assert_array_equal(values, 4 * open_dataset(tmp_path).parameters["x"])


def test_tiny_runs_from_several_keepers_are_copied_and_not_mapped(tmp_path, monkeypatch):
    monkeypatch.setattr(virtual_file, "MOST_MAPPINGS", 10)
    keys = write(tmp_path, ramps(range(0, 40, 2), 1)) | write(tmp_path, ramps(range(1, 40, 2), 1))
    finish(tmp_path, keys)
    count, values = mappings(tmp_path, "t")
    assert count == 0 and values.tolist() == list(range(0, 40_000, 1000))


def test_outdated_members_are_set_aside_and_nothing_is_deleted(tmp_path):
    make(tmp_path, ramps(range(4)), shard_bytes=200)
    shards = {path.name for path in tmp_path.glob("shards/*")}
    assert len(shards) == 2 and (tmp_path / "dataset.h5").exists()
    set_aside(tmp_path, [0, 1, 2])
    found = scan(tmp_path)
    assert list(found.kept) == [3] and not (tmp_path / "dataset.h5").exists()
    assert {path.name for path in tmp_path.glob("*/*.h5")} == shards

    write(tmp_path, [(2, ramp(7, 2))], key="new")
    write(tmp_path, ramps([2, 9]), key="stale")
    with pytest.raises(StreamError, match="lacks 1 of its members, from member 0"):
        finish(tmp_path, {0: "key", 2: "new", 3: "key"})
    finish(tmp_path, {2: "new", 3: "key"})
    assert open_dataset(tmp_path)["t"][:].tolist() == [7000, 7001, 3000, 3001, 3002, 3003]
    assert {n: kept.key for n, kept in scan(tmp_path).kept.items()} == {2: "new", 3: "key"}


def test_identity_follows_content_and_not_layout(tmp_path):
    def identity(name, members, *arguments, **options):
        return open_dataset(make(tmp_path / name, members, *arguments, **options)).identity

    plain = identity("a", ramps(range(3)))
    assert plain == identity("b", ramps([2, 0, 1]), Keep(compress=True), key="x", shard_bytes=1)
    others = [
        identity("c", [*ramps(range(2)), (2, ramp(5))]),
        identity("d", ramps(range(3)), parameters=lambda member: {"n": -member}),
        identity("e", ramps(range(3)), Keep(error={"u": 0.5})),
        open_dataset(tmp_path / "a").select([0, 1]).identity,
    ]
    assert len({plain, *others}) == 5


def test_finishing_again_leaves_the_file_alone(tmp_path):
    keys = write(tmp_path, ramps(range(3)))
    finish(tmp_path, keys)
    identity = open_dataset(tmp_path).identity
    os.link(tmp_path / "dataset.h5", tmp_path / "first")
    finish(tmp_path, keys)
    assert identity == open_dataset(tmp_path).identity
    assert (tmp_path / "dataset.h5").samefile(tmp_path / "first")


@pytest.mark.parametrize("keep", [Keep(), Keep(error={"u": 0.01})], ids=["plain", "lossy"])
def test_a_disk_that_fills_at_any_write_gives_a_clear_error(tmp_path, monkeypatch, keep):
    pwrite, left = os.pwrite, 0

    def fill_up(*arguments):
        nonlocal left
        if (left := left - 1) < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return pwrite(*arguments)

    keys = write(tmp_path, ramps([0], 40), keep)
    monkeypatch.setattr(os, "pwrite", fill_up)
    for allowed in range(0, 1000, 4):
        left = allowed
        try:
            if 1 not in scan(tmp_path).kept:
                write(tmp_path, ramps([1], 40), keep, memory_bytes=0)
            finish(tmp_path, keys | {1: "key"})
            break
        except DatasetUnwritable as error:
            assert str(tmp_path) in str(error) and "Free some space" in str(error)
        assert not scan(tmp_path).damaged and not list(tmp_path.rglob("*.unfinished"))
    assert allowed > 10 and len(open_dataset(tmp_path)["u"][:]) == 80


KILLED = """
import os, signal, sys
from pathlib import Path
from dataset_rig import ramps, write
os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
write(Path(sys.argv[1]), ramps([1]))
"""


def test_a_killed_keeper_leaves_no_shard(tmp_path):
    make(tmp_path, ramps([0]))
    reopen(tmp_path)
    done = subprocess.run([sys.executable, "-c", KILLED, tmp_path], cwd=Path(__file__).parent)
    assert done.returncode == -signal.SIGKILL and list(tmp_path.rglob("*.unfinished"))
    assert list(scan(tmp_path).kept) == [0] and not scan(tmp_path).damaged
    finish(tmp_path, {0: "key"})
    assert not list(tmp_path.rglob("*.unfinished"))


def smooth(shape, dtype=np.float32):
    axes = np.meshgrid(*(np.linspace(0, 2, n) for n in shape), indexing="ij")
    return np.sin(sum(axes)).astype(dtype)


def size(folder):
    return sum(path.stat().st_size for path in folder.glob("shards/*"))


def test_compression_is_exact_or_within_its_bound(tmp_path):
    fields = {"u": smooth((80, 64, 64)), "t": np.arange(80) / 7}
    settings = {"plain": Keep(), "exact": Keep(compress=True), "lossy": Keep(error={"u": 0.01})}
    plain, exact, lossy = (make(tmp_path / n, [(0, fields)], keep) for n, keep in settings.items())
    assert size(plain) > 1.2 * size(exact) and size(plain) > 20 * size(lossy)
    np.testing.assert_array_equal(open_dataset(exact)["u"], fields["u"])
    dataset = open_dataset(lossy)
    assert 0 < np.abs(dataset["u"][:] - fields["u"]).max() <= 0.01
    assert dataset.error == {"u": 0.01}
    np.testing.assert_array_equal(dataset["t"], fields["t"])
    np.testing.assert_array_equal(mappings(lossy, "u")[1], dataset["u"])


def spoiled(value):
    field = smooth((4, 20, 20))
    field[1, 2, 3] = value
    return field


@pytest.mark.parametrize("bound", [1e-320, 1e-9, 0.01, 1e14, 1e300])
def test_the_bound_holds_on_data_that_defeats_codecs(tmp_path, bound):
    noise = np.random.default_rng(0).normal(size=(4, 300))
    fields = {
        **{str(value): spoiled(value) for value in (np.nan, np.inf, 3e38, 1e-44)},
        "offset": (noise + 1e6).astype(np.float32),
        "noise": noise,
        "huge": smooth((4, 17, 5, 16)) * np.float32(1e29),
        "faint": ((smooth((4, 16, 17), np.float64) + 1e6) * 1e-40).astype(np.float32),
        "vast": noise * 4e307,
        "constant": np.zeros((4, 100)),
        "scalar": noise[:, 0],
        "thin": smooth((4, 1, 70, 1)),
        "narrow": smooth((4, 2, 2, 9)),
        "six axes": smooth((4, 2, 3, 2, 3, 2), np.float64),
    }
    dataset = open_dataset(make(tmp_path, [(0, fields)], Keep(error=dict.fromkeys(fields, bound))))
    for name, field in fields.items():
        found = dataset[name][:].astype(float)
        np.testing.assert_allclose(found, field.astype(float), rtol=0, atol=bound, err_msg=name)


def test_bounds_that_cannot_apply_are_refused(tmp_path):
    for bound in (0, -1, np.nan, np.inf, "0.1", True):
        with pytest.raises(ValueError, match="bound of field 'u' must be a positive number"):
            Keep(error={"u": bound})
    with pytest.raises(TypeError, match="a bound for each field"):
        Keep(error=0.01)
    with pytest.raises(StreamError, match="bound for 'U', but the stream's fields are 't', 'u'"):
        write(tmp_path, ramps([0]), Keep(error={"U": 1}))
    with pytest.raises(StreamError, match="bound for 't', which is int64"):
        write(tmp_path, ramps([0]), Keep(error={"t": 1}))


def test_a_keeper_that_was_given_up_cannot_displace_its_successors_members(tmp_path):
    write(tmp_path, [(0, ramp(7))], key="old")
    found_by_both = scan(tmp_path).shards
    set_aside(tmp_path, [0], found_by_both)
    keys = write(tmp_path, ramps([0]))
    successors = scan(tmp_path).shards

    set_aside(tmp_path, [0], found_by_both)
    write(tmp_path, [(0, ramp(9))])

    finish(tmp_path, keys, known=successors)
    assert open_dataset(tmp_path)["t"][:].tolist() == [0, 1, 2, 3]
    assert scan(tmp_path).shards == successors
