import os
import signal
import subprocess

from ranktide.workers.system.processes import MARKER_VARIABLE, kill_marked, marked_programs

from support import wait_until


def test_a_killed_launcher_leaves_no_session_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    marker = f"{tmp_path}."
    with subprocess.Popen(["sleep", "30"], env={**os.environ, MARKER_VARIABLE: marker}) as launcher:
        for pid in launcher.pid, os.getpid():
            (tmp_path / f"ompi.{pid}" / "0").mkdir(parents=True)
        wait_until(lambda: marked_programs(marker), "the launcher's environment")
        kill_marked(marker)
    assert launcher.returncode == -signal.SIGKILL
    assert os.listdir(tmp_path) == [f"ompi.{os.getpid()}"]
