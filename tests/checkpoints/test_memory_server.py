"""The agent's server of checkpoint memory, and the rank's end of it."""

import os
import socket

import numpy as np
import pytest
from checkpoint_rig import alone, memory_files

from ranktide.common.net import sockets
from ranktide.common.net.handshake import CHALLENGE_BYTES, PROOF_BYTES, ClientHandshake
from ranktide.workers.checkpoint_memory import server as memory_server
from ranktide.workers.checkpoint_memory import wire
from ranktide.workers.checkpoint_memory.client import AgentHolder

SECRET = b"s" * 32


@pytest.fixture
def server(tmp_path):
    return memory_server.MemoryServer("127.0.0.1", SECRET, tmp_path / "ours")


def left_in_memory(directory):
    before = set(memory_files("*.manifest"))
    checkpoints = alone(directory, disk=False)
    checkpoints.save(1, [np.arange(1 << 20)])
    checkpoints.wait()
    checkpoints.abandon()
    [manifest] = set(memory_files("*.manifest")) - before
    return manifest.with_suffix(".data")


def until_closed(sock):
    sock.settimeout(30)
    with sock, sock.makefile("rb") as stream:
        return stream.read()


def test_ranges_are_served_and_files_removed(tmp_path, server):
    data = left_in_memory(tmp_path / "ours" / "task")
    holder, folder = AgentHolder("n", server.address, SECRET), data.parent.name
    size = holder.files(folder)[data.name]
    whole, past_the_end, missing, part = (np.zeros(n, np.uint8) for n in (size, 9, 9, 99))
    ranges = [(data.name, 0, whole), (data.name, size - 1, past_the_end)]
    holder.read(folder, [*ranges, ("7-0-0.data", 0, missing), (data.name, 4000, part)])
    assert whole.tobytes() == data.read_bytes() and np.array_equal(part, whole[4000:4099])
    assert not past_the_end.any() and not missing.any()
    holder.remove(folder, [data.name])
    assert not data.exists() and data.with_suffix(".manifest").exists()


def test_only_the_runs_own_slots_are_reached(tmp_path, server):
    own, other = (left_in_memory(tmp_path / name / "task") for name in ("ours", "theirs"))
    holder = AgentHolder("n", server.address, SECRET)
    for folder, path, name in [
        (other.parent.name, other, other.name),
        (own.parent.name, other, f"../{other.parent.name}/{other.name}"),
        (own.parent.name, own.with_name("owner.json"), "owner.json"),
    ]:
        holder.read(folder, [(name, 0, out := np.full(8, 77, np.uint8))])
        holder.remove(folder, [name])
        assert name not in holder.files(folder) and path.exists() and (out == 77).all()


def test_each_side_needs_the_secret(server):
    with pytest.raises(OSError, match=r"the agent on n did not give.*not know the run's secret"):
        AgentHolder("n", server.address, b"x" * 32).files("any")
    sock = socket.create_connection(server.address)
    sock.sendall(ClientHandshake(SECRET).greeting + os.urandom(PROOF_BYTES))
    assert len(until_closed(sock)) == CHALLENGE_BYTES


def test_silent_callers_keep_nobody_out(tmp_path, monkeypatch):
    monkeypatch.setattr(memory_server, "_MOST_PENDING", 3)
    server = memory_server.MemoryServer("127.0.0.1", SECRET, tmp_path)
    silent = [socket.create_connection(server.address) for _ in range(6)]
    assert AgentHolder("n", server.address, SECRET).files("any") == {}
    assert until_closed(silent[0]) == b""
    for sock in silent:
        sock.close()


def test_silence_has_a_deadline_on_both_sides(server, monkeypatch):
    monkeypatch.setattr(wire, "SILENCE_LIMIT_S", 0.05)
    monkeypatch.setattr(sockets, "HANDSHAKE_LIMIT_S", 0)
    assert until_closed(socket.create_connection(server.address)) == b""
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(OSError, match="timed out"):
        AgentHolder("n", mute.getsockname(), SECRET).files("any")
