import dataclasses
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
from dataset_rig import make, ramp, ramps, write

from ranktide.streams import DatasetDamaged, Keep, StreamError, open_dataset
from ranktide.streams.datasets.writing.folder import finish, scan, set_aside
from ranktide.streams.schema import DTYPES

LENGTHS = {0: 3, 1: 0, 2: 5, 5: 1, 6: 4}


@pytest.fixture
def uneven(tmp_path):
    members = [(n, ramp(n, LENGTHS[n])) for n in (5, 0, 6, 1, 2)]
    return open_dataset(make(tmp_path / "data", members, shard_bytes=100))


def expected(name, members=LENGTHS):
    return np.concatenate([ramp(n, LENGTHS[n])[name] for n in members])


def test_a_field_is_indexed_as_numpy_does(uneven):
    assert len(uneven) == 13 and uneven.fields["u"].shape == (2, 3)
    np.testing.assert_array_equal(uneven.member * 1000 + uneven.index, expected("t"))
    s = np.s_
    for key in [
        *(0, -1, s[:], s[2:9], s[::-3], s[5:5], [7, 0, 7, -2], [], expected("t") % 2 == 0),
        *(s[3, 1], s[1:4, :, 2], s[..., 0], s[[1, 2], [0, 1]], s[4, :, [0, 2]], (), [[1], [2]]),
    ]:
        np.testing.assert_array_equal(uneven["u"][key], expected("u")[key], strict=True)
    for key in (13, [-14], 1.5, [True, False]):
        with pytest.raises(IndexError):
            uneven["u"][key]
    with pytest.raises(KeyError, match="Its fields are 't', 'u'"):
        uneven["v"]


def test_select_takes_numbers_or_a_mask(uneven):
    for members in ([6, 2, 2], {2, 6}, np.isin(uneven.parameters["n"], [2, 6])):
        chosen = uneven.select(members=members)
        assert chosen.parameters["n"].tolist() == [2, 6]
        np.testing.assert_array_equal(
            chosen.to_dask("u", samples_per_chunk=2), expected("u", [2, 6])
        )
    assert len(uneven.select(5)) == 1
    assert uneven.select([]).to_dask("u").compute().shape == (0, 2, 3)
    with pytest.raises(KeyError, match="no member 3"):
        uneven.select(range(4))
    with pytest.raises(TypeError, match="mask of 5"):
        uneven.select([True, False])
    assert [piece["t"].tolist() for piece in uneven.pieces(5)] == [[5000]]
    assert not list(uneven.pieces(1))


def test_small_members_are_read_whole_across_cached_windows(tmp_path):
    members = [(n, {"u": np.full((n % 7, 5000), n) + np.arange(n % 7)[:, None]}) for n in range(30)]
    dataset = open_dataset(make(tmp_path, members))
    for member, fields in members[::-1] + members:
        pieces = [piece["u"] for piece in dataset.pieces(member)]
        np.testing.assert_array_equal(np.concatenate([fields["u"][:0], *pieces]), fields["u"])
        for piece in pieces:
            piece[:] = -1  # the caller's own


def test_xarray_has_a_sample_axis_for_unequal_members(uneven):
    view = uneven.to_xarray()
    assert view.u.dims == ("sample", "u_0", "u_1") and view.u.chunks
    np.testing.assert_array_equal(view.t, view.n * 1000 + view["index"])


@pytest.mark.parametrize("chunk_bytes", [50, 200, 1 << 20])
def test_xarray_has_member_and_index_axes_for_equal_ones(tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr("ranktide.streams.datasets.dataset._DASK_CHUNK_BYTES", chunk_bytes)
    make(tmp_path, ramps([1, 4, 7], 3), parameters=lambda n: {"t": n / 2, "v": [n, 1]})
    view = open_dataset(tmp_path).to_xarray()
    np.testing.assert_array_equal(view.u.sel(member=4), ramp(4, 3)["u"])
    assert view.t_parameter.values.tolist() == [0.5, 2, 3.5] and view.v.shape == (3, 2)


@pytest.mark.parametrize("keep", [Keep(), Keep(compress=True)], ids=["plain", "compressed"])
def test_every_dtype_and_name_survives(tmp_path, keep):
    values = np.arange(6).reshape(3, 2)
    fields = {name: values.astype(getattr(ml_dtypes, name, name)) for name in DTYPES}
    links = {"a/b": "a%2Fb", "a%2Fb": "a%252Fb", ".": "%2E", "温度 é": "温度 é", "%b": "%25b"}
    fields |= {name: values + n for n, name in enumerate(links)} | {"none": np.ones((3, 0))}
    make(tmp_path, [(0, fields)], keep, parameters=lambda _: dict.fromkeys([*links, ""], 1))
    dataset = open_dataset(tmp_path)
    assert dataset.parameters.keys() == {*links, ""}
    with h5py.File(tmp_path / "dataset.h5") as file:
        for name, field in fields.items():
            np.testing.assert_array_equal(dataset[name][:], field, strict=True)
            plain = file["fields"][links.get(name, name)][...]
            np.testing.assert_array_equal(plain, field.astype(plain.dtype))


@dataclasses.dataclass
class Case:
    speed: float


def test_parameters_become_columns_across_shards(tmp_path):
    items = [
        {"x": 1, "on": True, "name": "é", "v": np.array([1.0, 2]), "mesh": Path("a/b"), "o": {}},
        {"x": np.float32(2.5), "on": np.False_, "name": "", "v": (3, 4), "o": np.ones(5000)},
    ]
    make(tmp_path / "a", ramps([1, 0]), parameters=items.__getitem__, shard_bytes=1)
    columns = open_dataset(tmp_path / "a").parameters
    assert {name: column.tolist() for name, column in columns.items()} == {
        "x": [1, 2.5],
        "on": [True, False],
        "name": ["é", ""],
        "v": [[1, 2], [3, 4]],
        "mesh": ["a/b", None],
        "o": [{}, "<ndarray>"],
    }
    assert columns["x"].dtype == columns["v"].dtype == float and columns["on"].dtype == bool
    for n, (item, name) in enumerate([(3, "item"), (Case(3), "speed")]):
        make(tmp_path / str(n), ramps([0]), parameters=lambda _, item=item: item)
        assert open_dataset(tmp_path / str(n)).parameters == {name: [3]}


def test_datasets_with_no_members_or_no_samples_open(tmp_path):
    for name, members in {"none": [], "empty": ramps([0, 1], 0)}.items():
        dataset = pickle.loads(pickle.dumps(open_dataset(make(tmp_path / name, members))))
        assert len(dataset) == 0 and len(dataset.members) == len(members)
        assert not dataset.fields and not dataset.to_xarray().data_vars


def test_plain_h5py_reads_a_moved_folder_from_anywhere(uneven, tmp_path):
    moved = shutil.copytree(uneven.path, tmp_path / "100% é" / "copy")
    shutil.rmtree(uneven.path)
    script = "import h5py, sys; print(h5py.File(sys.argv[1])['fields/t'][:].tolist())"
    command = [sys.executable, "-c", script, moved / "dataset.h5"]
    printed = subprocess.run(command, cwd="/", capture_output=True, text=True, check=True).stdout
    assert printed.strip() == str(expected("t").tolist())
    with h5py.File(moved / "dataset.h5") as file:
        np.testing.assert_array_equal(file["member"][:] * 1000 + file["index"][:], expected("t"))
    np.testing.assert_array_equal(open_dataset(moved / "dataset.h5")["t"], expected("t"))


def test_a_pickle_is_small_and_stands_for_the_same_content(tmp_path):
    keys = write(tmp_path, ramps(range(2000), 1))
    finish(tmp_path, keys)
    pickled = pickle.dumps(open_dataset(tmp_path).select(range(0, 2000, 2)))
    assert len(pickled) < 400 + len(str(tmp_path))
    finish(tmp_path, keys | write(tmp_path, ramps([2000], 1)))
    assert pickle.loads(pickled)["t"][:].tolist() == list(range(0, 2_000_000, 2000))
    finish(tmp_path, keys | write(tmp_path, [(2, ramp(3, 1))]))
    with pytest.raises(StreamError, match="has changed since it was opened"):
        len(pickle.loads(pickled))


def test_an_incomplete_folder_needs_partial(uneven, tmp_path):
    set_aside(uneven.path, [2])
    with pytest.raises(StreamError, match=r"incomplete.*partial=True"):
        open_dataset(uneven.path)
    assert open_dataset(uneven.path, partial=True).members.tolist() == [0, 1, 5, 6]
    with pytest.raises(FileNotFoundError, match="not a dataset's folder"):
        open_dataset(tmp_path / "elsewhere")


@pytest.mark.parametrize("harm", ["remove", "truncate"])
def test_a_lost_shard_is_an_error_and_never_fill_values(uneven, harm):
    shard = uneven.path / "shards" / scan(uneven.path).kept[6].shard
    shard.unlink() if harm == "remove" else shard.write_bytes(shard.read_bytes()[:-100])
    sent = pickle.loads(pickle.dumps(uneven))
    for read in (lambda: open_dataset(uneven.path), uneven.to_dask("u").compute, sent.__len__):
        with pytest.raises(DatasetDamaged, match=shard.name):
            read()
    found = scan(uneven.path)
    assert 6 not in found.kept and found.damaged == [shard.name] * (harm == "truncate")
    write(uneven.path, [(6, ramp(6))])
    finish(uneven.path, dict.fromkeys(LENGTHS, "key"))
    np.testing.assert_array_equal(open_dataset(uneven.path)["u"], expected("u"))


@pytest.mark.parametrize("keep", [Keep(), Keep(error={"u": 0.01})], ids=["plain", "lossy"])
def test_a_flipped_bit_anywhere_is_an_error_or_harmless(tmp_path, keep):
    def content():
        dataset = open_dataset(tmp_path)
        return dataset.identity, dataset["u"][:].tolist(), dataset["t"][:].tolist()

    make(tmp_path, ramps(range(3), 40), keep)
    intact, errors = content(), 0
    for path in (tmp_path / "dataset.h5", *tmp_path.glob("shards/*")):
        data = path.read_bytes()
        for at in range(0, len(data), len(data) // 50):
            path.write_bytes(data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :])
            try:
                assert content() == intact
            except DatasetDamaged:
                errors += 1
        path.write_bytes(data)
    assert errors > 10


def test_plain_h5py_and_a_dataset_may_have_the_same_files_open(tmp_path):
    whole = ramp(0, 20_000)["t"]
    pieces = open_dataset(make(tmp_path, ramps([0], 20_000))).pieces(0)
    np.testing.assert_array_equal(next(pieces)["t"], whole)
    with h5py.File(tmp_path / "dataset.h5") as file:
        column = file["fields/t"]
        np.testing.assert_array_equal(column[:], whole)
        pieces.close()
        np.testing.assert_array_equal(open_dataset(tmp_path)["t"], whole)


def test_a_program_may_end_while_a_daemon_thread_is_reading(tmp_path):
    script = """
import sys, threading
from ranktide.streams import open_dataset

def read():
    for piece in open_dataset(sys.argv[1]).pieces(0):
        begun.set()
        threading.Event().wait()

begun = threading.Event()
threading.Thread(target=read, daemon=True).start()
assert begun.wait(100)
"""
    subprocess.run([sys.executable, "-c", script, make(tmp_path, ramps([0], 20_000))], check=True)


def test_a_dataset_whose_members_were_replaced_says_to_open_it_again(tmp_path):
    held = open_dataset(make(tmp_path, ramps(range(2))))
    make(tmp_path, ramps(range(2), length=5), key="new")
    with pytest.raises(DatasetDamaged, match=r"since it was opened.*Open it again"):
        held["t"][:]
