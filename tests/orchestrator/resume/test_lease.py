"""A lease that is held on another machine, as NFS and Lustre would show it."""

import os
import threading
import time
from pathlib import Path

import msgspec
import pytest

from ranktide.common.run_folder import RunFolder
from ranktide.orchestrator import RunError
from ranktide.orchestrator.resume import lease


@pytest.fixture
def remote(tmp_path):
    folder = RunFolder(tmp_path, 1)
    folder.journal.mkdir()
    folder.lease.write_bytes(msgspec.json.encode(lease.LeaseHolder(host="elsewhere", pid=1)))
    return folder


def stamp(folder, age_s):
    os.utime(folder.lease, (time.time() - age_s,) * 2)


def test_a_holder_whose_clock_is_behind_keeps_its_folder(remote, monkeypatch):
    monkeypatch.setattr(lease, "SHORTEST_WATCH_S", 60)
    ended = threading.Event()

    def renew():
        while not ended.wait(0.01):
            stamp(remote, 4 * lease.EXPIRY_S)

    stamp(remote, 4 * lease.EXPIRY_S)
    (holder := threading.Thread(target=renew)).start()
    try:
        with pytest.raises(RunError, match="process 1 on elsewhere"):
            lease.acquire(remote.root, None)
    finally:
        ended.set()
        holder.join()


def test_a_silent_holder_is_succeeded_and_learns_it_past_a_stale_cache(remote, monkeypatch):
    monkeypatch.setattr(lease, "SHORTEST_WATCH_S", 0.1)
    stamp(remote, lease.EXPIRY_S)
    assert lease.acquire(remote.root, None).start == 2
    monkeypatch.setattr(Path, "exists", lambda _: False)
    with pytest.raises(RunError, match="taken over"):
        lease.renew(remote)
