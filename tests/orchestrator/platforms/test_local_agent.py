import os
import socket
import time

import msgspec
import psutil
import pytest

from ranktide.common.run_folder import RunFolder
from ranktide.orchestrator import Run
from ranktide.workers.protocol.messages import AgentSettings

from support import wait_until


def agent_pid(started=None):
    """On its first attempt with `started`, it waits to be killed."""
    if started and not started.exists():
        started.touch()
        time.sleep(600)
    return next(p.pid for p in psutil.Process().parents() if "agent" in " ".join(p.cmdline()[:4]))


def drop_connections(port):
    ours = psutil.Process().net_connections("tcp")
    accepted = [c for c in ours if c.laddr.port == port and c.status == psutil.CONN_ESTABLISHED]
    assert accepted
    for connection in accepted:
        with socket.socket(fileno=os.dup(connection.fd)) as sock:
            sock.shutdown(socket.SHUT_RDWR)


@pytest.mark.slow
def test_a_local_agent_that_reconnects_is_kept(tmp_path, capfd):
    with Run(tmp_path / "run", cpus=1, quiet=True) as run:
        first = run.submit(agent_pid).result()
        held = run.submit(agent_pid, tmp_path / "started")
        wait_until((tmp_path / "started").exists, "the task's start", timeout_s=60)
        written = RunFolder(run.directory, 1).agent_settings.read_bytes()
        drop_connections(msgspec.json.decode(written, type=AgentSettings).port)
        assert held.result(timeout=60) == first
    assert capfd.readouterr().err.count("lost its connection to the controller") == 1
