"""Files that appear whole or not at all."""

import os
import stat

import pytest

from ranktide.common.files import DRAFT_SUFFIX, replacing, write_file


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path):
    path = tmp_path / "file"
    write_file(path, b"old", durable=False)
    with pytest.raises(KeyboardInterrupt), replacing(path, durable=True) as file:
        file.write(b"new")
        assert len(list(tmp_path.glob(f"*{DRAFT_SUFFIX}"))) == 1
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_two_writers_at_once_do_not_mix(tmp_path):
    path = tmp_path / "file"
    with replacing(path, durable=False) as file:
        file.write(b"slow")
        write_file(path, b"a quick one", durable=False)
        assert path.read_bytes() == b"a quick one"
    assert path.read_bytes() == b"slow"


def test_a_named_draft_replaces_one_that_a_kill_left(tmp_path):
    path, draft = tmp_path / "file", tmp_path / "draft"
    draft.write_bytes(b"half of a long")
    write_file(path, b"short", durable=False, draft=draft)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"short"


@pytest.mark.parametrize("durable", [False, True])
def test_durable_syncs_the_data_before_the_rename_and_the_folder_after(
    tmp_path, monkeypatch, durable
):
    path, synced = tmp_path / "file", []

    def note(descriptor):
        status = os.fstat(descriptor)
        synced.append(("folder" if stat.S_ISDIR(status.st_mode) else status.st_size, path.exists()))

    monkeypatch.setattr(os, "fsync", note)
    write_file(path, b"12345", durable=durable)
    assert synced == ([(5, False), ("folder", True)] if durable else [])
