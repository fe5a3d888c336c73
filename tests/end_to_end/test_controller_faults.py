import json
import os
import pickle
import signal
import socket
from contextlib import suppress

import msgspec
import psutil
import pytest
import zmq
from studies import Study, is_alive

from ranktide.workers.protocol import messages

from support import wait_until

SOURCE = """
    import subprocess

    def quick(n):
        mark(f"quick {n}")
        return n

    @task(ranks=2)
    def member(n, out):
        if context().rank == 0:
            mark(f"member {n}")
            out.put(n=n)
        if n == 2:
            subprocess.Popen(["sleep", "600"], start_new_session=True)
            mark("held", "held")
            await_file("gate")

    def reader(samples):
        mark("reader")
        return sorted(int(sample["n"]) for sample in samples)

    @workflow
    def study(run: Run):
        first = list(run.map(quick, range(3)))
        with run.stream("samples") as samples:
            read = run.submit(reader, samples.reader)
            run.map(member, range(4), out=samples.writer)
        print(first, read.result())
"""
ANSWER = "[0, 1, 2] [0, 1, 2, 3]\n"
STREAMED = ["member 0", "member 1", "member 2", "member 3", "reader"]


@pytest.fixture
def live(tmp_path):
    """A study that is held in mid-stream, its controller, and every process under that."""
    study = Study(tmp_path, SOURCE)
    process = study.start("--cpus", "4", start_new_session=True)
    try:
        wait_until(lambda: len(study.marks("held")) == 2, "the held member", timeout_s=60)
        yield study, process, psutil.Process(process.pid).children(recursive=True)
    finally:
        process.kill()
        process.communicate()


def assert_all_end(processes):
    assert len(processes) >= 6
    wait_until(lambda: not any(is_alive(p.pid) for p in processes), "their end", timeout_s=5)


@pytest.mark.slow
@pytest.mark.every_mpi
def test_a_killed_controller_leaves_nothing_alive_and_resumes_at_once(live):
    study, process, descendants = live
    process.kill()
    assert_all_end(descendants)
    study.touch("gate")
    # Counted from after its imports, which take long on a busy machine.
    study.edit("    study.main()", "    mark(time.time(), 'imported'), study.main()")
    again = study.run("--cpus", "4")
    began = float(study.marks("imported")[0])
    assert (again.stdout, again.ran) == (ANSWER, STREAMED)
    assert json.loads((study.run_folder / "status.json").read_text())["began"] - began < 5
    assert study.run().ran == []


@pytest.mark.slow
@pytest.mark.every_mpi
def test_ctrl_c_ends_cleanly(live):
    study, process, descendants = live
    os.killpg(process.pid, signal.SIGINT)
    stderr = process.communicate(timeout=20)[1]
    assert process.returncode == 130
    assert "Traceback" not in stderr and "resumes" in stderr
    assert_all_end(descendants)
    study.touch("gate")
    assert study.run().ran == STREAMED


@pytest.mark.slow
def test_a_second_controller_is_refused(live):
    study, process, _ = live
    for flags in ([], ["--fresh"]):
        second = study.run(*flags, check=False)
        assert second.returncode == 1 and f"process {process.pid}" in second.stderr
    study.touch("gate")
    assert process.communicate(timeout=60)[0] == ANSWER


def listeners(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for connection in process.net_connections("all"):
                if connection.status == psutil.CONN_LISTEN:
                    found.append((connection.family, tuple(connection.laddr)))
                elif connection.family == socket.AF_UNIX and "ranktide" in connection.laddr:
                    found.append((connection.family, connection.laddr.replace("@", "\0", 1)))
    return set(found)


@pytest.mark.slow
def test_a_client_without_the_secret_gets_nothing_and_the_run_goes_on(live):
    study, process, descendants = live
    [secret] = study.run_folder.glob("scratch/*/secret")
    assert secret.stat().st_mode & 0o777 == 0o600
    orders = json.loads(secret.with_name("agents.json").read_text())
    ours = listeners([psutil.Process(process.pid), *descendants])
    assert len(ours) == 5  # the controller, the agent's two, and the reader's two
    assert {address[0] for family, address in ours if family != socket.AF_UNIX} == {"127.0.0.1"}

    class Canary:
        def __reduce__(self):
            return os.mkdir, (str(study.folder / "unpickled"),)

    silent = []
    for family, address in ours:
        for payload in (pickle.dumps(Canary()) * 20, b"\xff" * 4096, bytes(4096)):
            with socket.socket(family) as client, suppress(ConnectionError):
                client.settimeout(20)
                client.connect(address)
                client.sendall(payload)
                with suppress(OSError):  # it may have hung up already
                    client.shutdown(socket.SHUT_WR)
                assert len(client.makefile("rb").read()) <= 64  # a greeting or a challenge
        silent.append(socket.socket(family))
        silent[-1].connect(address)

    hello = msgspec.msgpack.encode([messages.Hello(orders["controller_node"], [0], [], 1, 0)])
    with zmq.Context() as context:
        for curve in (False, True):
            with context.socket(zmq.DEALER) as client:
                client.linger = 0
                if curve:
                    client.curve_publickey, client.curve_secretkey = zmq.curve_keypair()
                    client.curve_serverkey = zmq.curve_keypair()[0]
                with client.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
                    client.connect(f"tcp://127.0.0.1:{orders['port']}")
                    with suppress(zmq.Again):
                        client.send(hello, zmq.NOBLOCK)
                    assert monitor.poll(20_000) and not client.poll(0)
                    client.disable_monitor()

    study.touch("gate")
    assert process.communicate(timeout=60)[0] == ANSWER
    assert sorted(study.marks()) == sorted([*STREAMED, "quick 0", "quick 1", "quick 2"])
    assert not (study.folder / "unpickled").exists()
    for client in silent:
        client.close()


def test_sigterm_lets_tasks_stop_and_discards_what_they_cut_short(tmp_path):
    study = Study(
        tmp_path,
        """
        def patient():
            mark("started")
            while not os.path.exists("gate"):
                if context().stopping:
                    return "cut short"
                time.sleep(0.01)
            return "whole"

        @workflow
        def study(run: Run):
            try:
                print(run.submit(patient).result())
            except Exception:
                print("went on")
        """,
    )
    process = study.start()
    wait_until(study.marks, "the start")
    process.terminate()
    stdout, stderr = process.communicate(timeout=30)
    assert (process.returncode, stdout) == (75, "") and "SIGTERM" in stderr
    study.touch("gate")
    assert study.run().stdout == "whole\n"
