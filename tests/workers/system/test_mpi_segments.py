import mmap
import os
import signal
import uuid
from pathlib import Path

from ranktide.orchestrator import Run, task
from ranktide.workers import context
from ranktide.workers.system import mpich_shm

from support import wait_until


def test_only_segments_that_nobody_has_or_is_about_to_map_are_freed(tmp_path, monkeypatch):
    monkeypatch.setattr(mpich_shm, "FOLDER", tmp_path)
    monkeypatch.setattr(mpich_shm, "UNMAPPED_FOR_S", 3600)
    names = ["mpich_shm_a_1", "mpich_vci_a_1", "mpich_shm_a_10", "mpich_shm_new_0", "other"]
    for name in names:
        (tmp_path / name).write_bytes(b"x")
        if "new" not in name:
            os.utime(tmp_path / name, (0, 0))
    with open(tmp_path / "mpich_shm_a_10", "r+b") as file, mmap.mmap(file.fileno(), 0):
        mpich_shm.free_abandoned_segments()
    assert sorted(path.name for path in tmp_path.iterdir()) == names[2:]


def test_an_agent_frees_what_a_killed_gang_has_left(tmp_path):
    segment = Path(f"/dev/shm/mpich_vci_{uuid.uuid4().hex}_0")

    @task
    def die_once():
        if context().attempt == 1:
            segment.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return context().attempt

    with Run(tmp_path, quiet=True) as run:
        assert run.submit(die_once).result() == 2
        wait_until(lambda: not segment.exists(), "the segment's removal")
