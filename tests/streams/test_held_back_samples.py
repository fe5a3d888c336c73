"""The samples of an atomic member, through its checkpoints.

For a new format, run this file as a script with a new folder's name, and keep the old folders.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from stream_rig import (
    LARGE,
    SMALL,
    RecordingHost,
    open_writer,
    put_blocks,
    put_range,
    read_all,
    route,
    run_ranks,
    stream,
)

from ranktide.streams import Fifo

FIXTURES = Path(__file__).parent / "fixtures"


class Killed(Exception):
    pass


def member_0(count):
    return [(0, index) for index in range(count)]


def put(out, indices, rank, size, width, in_blocks):
    if in_blocks:
        put_blocks(out, 0, indices, rank, size, width)
    elif rank == 0:
        put_range(out, 0, indices, width)


def save_and_die(rig, folder, parts, indices, size=1, width=SMALL, in_blocks=False):
    """An attempt that goes on from `parts`, and puts two more samples after its own save."""
    saved = [None] * size

    def work(out, rank):
        out.restore_parts(parts)
        put(out, indices, rank, size, width, in_blocks)
        saved[rank] = out.checkpoint_part()
        put(out, [98, 99], rank, size, width, in_blocks)
        out.checkpoint_part()  # a save that the kill keeps from being committed
        raise Killed

    errors = run_ranks(size, [route(rig, attempt=2)], work, spool_folder=folder)
    assert all(isinstance(error, Killed) for error in errors), errors
    return saved


def finish(rig, folder, parts, indices, size=1, width=SMALL, in_blocks=False):
    def work(out, rank):
        out.restore_parts(parts)
        put(out, indices, rank, size, width, in_blocks)

    routes = [route(rig, attempt=3)]
    return rig.feed(lambda: run_ranks(size, routes, work, rig.host, spool_folder=folder))


@pytest.mark.parametrize("width", [SMALL, LARGE * 8])
@pytest.mark.parametrize(
    ("sizes", "in_blocks"),
    [
        ((1, 1, 1), False),
        ((2, 3, 2), False),
        ((2, 2, 2), True),
        ((5, 1, 2), True),
        ((1, 3, 1), True),
    ],
)
def test_a_member_goes_on_from_its_saves_on_any_ranks(sizes, in_blocks, width, tmp_path):
    with stream(Fifo(4)) as rig:
        parts = save_and_die(rig, tmp_path, [], range(3), sizes[0], width, in_blocks)
        parts = save_and_die(rig, tmp_path, parts, range(3, 7), sizes[1], width, in_blocks)
        parts = save_and_die(rig, tmp_path, parts, [], sizes[1], width, in_blocks)
        assert not rig.reader._buffer.ledger.entries
        fed = finish(rig, tmp_path, parts, range(7, 9), sizes[2], width, in_blocks)
        assert read_all(rig) == member_0(9)
        assert fed.result() == [None] * sizes[2]
        assert rig.reader._buffer.ledger.complete_samples == 9
    assert not list(tmp_path.iterdir())


def test_a_member_that_was_lost_while_sending_sends_the_rest(tmp_path):
    def attempts():
        with open_writer(rig.addresses) as out:
            put_range(out, 0, range(4))
        return run_ranks(1, [route(rig, attempt=3)], go_on, rig.host, spool_folder=tmp_path)

    def go_on(out, rank):
        out.restore_parts(parts)
        put_range(out, 0, [3, 4, 5])

    with stream(Fifo(4)) as rig:
        parts = save_and_die(rig, tmp_path, [], range(3))
        fed = rig.feed(attempts)
        assert read_all(rig) == member_0(6)
        assert (fed.result(), rig.host.notices) == ([None], [])


def test_a_checkpoint_from_before_the_stream_was_atomic_is_used(tmp_path):
    def attempts():
        with pytest.raises(Killed), open_writer(rig.addresses) as out:
            put_range(out, 0, range(3))
            parts = [out.checkpoint_part()]
            raise Killed
        parts = save_and_die(rig, tmp_path, parts, range(3, 5))
        return finish(rig, tmp_path, parts, range(5, 7)).result()

    with stream(Fifo(4)) as rig:
        fed = rig.feed(attempts)
        assert read_all(rig) == member_0(7)
        assert (fed.result(), rig.host.notices) == ([None], [])


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("harm", "reason"),
    [
        (Path.unlink, "is gone"),
        (lambda path: path.write_bytes(path.read_bytes()[:100]), "is damaged: it is cut short"),
        (flip_a_bit, "is damaged: its checksum is wrong"),
    ],
)
def test_harmed_samples_outdate_the_checkpoint(harm, reason, tmp_path):
    with stream(Fifo(4)) as rig:
        parts = save_and_die(rig, tmp_path, [], range(20))
        [path] = (tmp_path / "saved").iterdir()
        harm(path)
        fed = finish(rig, tmp_path, parts, [])
        assert read_all(rig) == []
        assert f"{path} {reason}" in str(fed.result()[0])


def test_a_later_sample_is_held_to_the_saved_ones_before_any_is_sent(tmp_path):
    with stream(Fifo(4)) as rig:
        parts = save_and_die(rig, tmp_path, [], range(3))
        fed = finish(rig, tmp_path, parts, [3], width=5)
        assert read_all(rig) == []
        assert "of shape (4,) in the checkpoint" in str(fed.result()[0])


def test_a_stream_that_is_not_atomic_cannot_skip_held_back_samples(tmp_path):
    with stream(Fifo(4)) as rig:
        parts = save_and_die(rig, tmp_path, [], range(3))
        with open_writer(rig.addresses, host=RecordingHost()) as out:
            assert "sent its first 3 samples to no reader" in out.accepts_parts(parts)


def test_a_member_that_is_cut_short_keeps_its_saved_samples(tmp_path):
    with stream(Fifo(4)) as rig:
        parts = save_and_die(rig, tmp_path, [], range(3))
        options = {"spool_folder": tmp_path, "cut_short": True}
        assert run_ranks(1, [route(rig)], lambda out, _: out.restore_parts(parts), **options) == [
            None
        ]
        finish(rig, tmp_path, parts, [])
        assert read_all(rig) == member_0(3)


def test_stored_samples_of_format_1_go_on(tmp_path):
    def as_array(entry):
        return np.array(entry["values"], entry["dtype"]) if "dtype" in entry else entry

    shutil.copytree(FIXTURES / "held-back-1", tmp_path, dirs_exist_ok=True)
    parts = json.loads((tmp_path / "parts.json").read_text(), object_hook=as_array)
    with stream(Fifo(4)) as rig:
        finish(rig, tmp_path, parts, [5])
        assert read_all(rig) == member_0(6)


def store(folder):
    def as_entry(array):
        return {"dtype": array.dtype.name, "values": array.tolist()}

    folder.mkdir()
    with stream(Fifo(4)) as rig:
        parts = save_and_die(rig, folder, [], range(3))
        parts = save_and_die(rig, folder, parts, range(3, 5), size=2, in_blocks=True)
    (folder / "parts.json").write_text(json.dumps(parts, default=as_entry))


if __name__ == "__main__":
    store(FIXTURES / sys.argv[1])
