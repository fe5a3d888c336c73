import json
import os
import signal
import ssl
import time

import dask.array
import distributed
import numpy as np
import psutil
import pytest
from cryptography import x509
from dataset_rig import make, ramps
from studies import Study, await_file, is_alive

from ranktide.orchestrator import Run, task
from ranktide.orchestrator.analysis import dask_client, worker_slots
from ranktide.orchestrator.errors import RunError
from ranktide.streams import Keep, open_dataset

from support import wait_until


@pytest.fixture
def run(tmp_path):
    with Run(tmp_path / "run", cpus=2, quiet=True) as run:
        yield run


def worker_pids(client):
    return sorted(client.run(os.getpid).values())


def whole_machine(run):
    return run.submit(task(os.getpid, cpus_per_rank=2))


@pytest.mark.slow
def test_dask_computes_on_slots_outlives_a_worker_and_gives_them_back(run, tmp_path):
    dataset = open_dataset(make(tmp_path / "data", ramps(range(20))))
    with pytest.raises(ZeroDivisionError), run.dask() as client:
        assert distributed.default_client() is client
        client.wait_for_workers(2, timeout=120)
        field = dataset.to_dask("t", samples_per_chunk=7).persist()
        assert field.sum().compute() == dataset["t"][:].sum()
        first = worker_pids(client)
        os.kill(first[0], signal.SIGKILL)
        wait_until(lambda: not is_alive(first[0]), "the worker's death")

        def replaced():
            names = [worker["name"] for worker in client.scheduler_info()["workers"].values()]
            return len(names) == 2 and not any(name.endswith(f"-{first[0]}") for name in names)

        wait_until(replaced, "a new worker", timeout_s=120)
        assert field.max().compute() == 19_003
        pids = worker_pids(client)
        raise ZeroDivisionError
    wait_until(lambda: not any(map(is_alive, pids)), "the workers' end")
    assert whole_machine(run).result(timeout=120)
    assert list(run.status().tasks) == ["getpid"]
    assert dask.array.ones(3).sum().compute() == 3  # on Dask's own threads again
    assert not list(run.directory.glob("scratch/*/dask-*"))


@pytest.mark.slow
def test_only_tls_on_loopback_listens_and_a_stranger_is_refused(run):
    before = {c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}
    limits = {
        "distributed.worker.lifetime.duration": "1h",
        "distributed.scheduler.idle-timeout": "1h",
    }
    with dask.config.set(limits), run.dask(cpus=1) as client:
        assert client.cluster.scheduler.idle_timeout is None
        assert list(client.run(lambda dask_worker: dask_worker.lifetime).values()) == [None]
        addresses = [client.scheduler.address, *client.scheduler_info()["workers"]]
        listening = {
            f"tls://{connection.laddr.ip}:{connection.laddr.port}"
            for pid in (os.getpid(), *worker_pids(client))
            for connection in psutil.Process(pid).net_connections()
            if connection.status == "LISTEN" and connection.laddr not in before
        }
        assert listening == set(addresses)
        assert all(address.startswith("tls://127.0.0.1:") for address in addresses)

        certificate = x509.load_pem_x509_certificate(client.security.tls_ca_file.encode())
        on_a_slow_clock = time.time() - 3600
        assert certificate.not_valid_before_utc.timestamp() < on_a_slow_clock

        # It trusts the scheduler, so the refusal is the scheduler's.
        stranger = distributed.Security.temporary()
        stranger.tls_ca_file = client.security.tls_ca_file
        with pytest.raises((OSError, ssl.SSLError)):
            distributed.Client(addresses[0], security=stranger, timeout=1, set_as_default=False)
        assert client.submit(abs, -1).result() == 1


def test_busy_slots_give_a_clear_error_in_bounded_time(run, tmp_path):
    holder = run.submit(task(await_file, cpus_per_rank=2), tmp_path / "gate")
    wait_until(holder.running, "the task's start")
    with pytest.raises(RunError, match=r"no slot within 0\.5 s"), run.dask(timeout=0.5):
        pass
    (tmp_path / "gate").touch()
    with pytest.raises(ValueError, match="cannot borrow 3 CPUs"), run.dask(cpus=3):
        pass


@pytest.mark.slow
def test_dask_gives_way_to_a_task_that_the_block_waits_for(run, monkeypatch):
    monkeypatch.setattr(worker_slots, "PATIENCE_S", 0)
    with run.dask(cpus=1) as client:
        assert whole_machine(run).result(timeout=120)
        assert client.submit(abs, -1).result(timeout=120) == 1


@pytest.mark.slow
def test_a_computation_ends_when_no_worker_is_left(run, monkeypatch):
    monkeypatch.setattr(worker_slots, "INTERNAL_RESTARTS", 0)
    with pytest.raises(RunError, match="workers keep dying"), run.dask(cpus=1):
        dask.delayed(os._exit)(1).compute()


@pytest.mark.slow
def test_a_worker_that_cannot_free_memory_does_not_pause_for_ever(run, monkeypatch):
    monkeypatch.setattr(worker_slots, "INTERNAL_RESTARTS", 0)
    monkeypatch.setattr(dask_client, "LONGEST_PAUSE_S", 0.1)
    with (
        pytest.raises(RunError, match="cannot get back under its limit"),
        dask.config.set({"distributed.worker.memory.pause": 1e-9}),
        run.dask(cpus=1) as client,
    ):
        while True:
            client.submit(time.sleep, 0.01, pure=False).result()


@pytest.mark.slow
def test_workers_spill_to_the_runs_scratch(run):
    with dask.config.set({"distributed.worker.memory.target": 1e-9}), run.dask(cpus=1):
        held = dask.array.ones(10**6, chunks=10**5).cumsum(axis=0).persist()
        assert held.max().compute() == 10**6
        assert list(run.directory.glob("scratch/*/dask-*/**/storage/*"))


@pytest.mark.slow
def test_a_computation_ends_with_its_run(tmp_path):
    run = Run(tmp_path / "run", cpus=1, quiet=True)
    with pytest.raises(RunError, match="the end"), run, run.dask() as client:
        pending = client.submit(time.sleep, 600)
        run._controller.halt(RunError("the end"))
        pending.result()


@pytest.mark.slow
def test_a_script_with_no_main_guard_uses_its_own_modules_and_only_loopback(tmp_path):
    (tmp_path / "physics.py").write_text("def double(x):\n    return 2 * x\n")
    study = Study(tmp_path, "")
    study.path.write_text(
        "import sys\n"
        "def stay_home(event, args):\n"
        "    if event == 'socket.connect' and isinstance(args[1], tuple):\n"
        "        assert args[1][0] == '127.0.0.1', args[1]\n"
        "sys.addaudithook(stay_home)\n"
        "import physics\n"
        "from ranktide.orchestrator import Run\n"
        "with Run('run', cpus=1, quiet=True) as run, run.dask() as client:\n"
        "    print(client.submit(physics.double, 21).result())\n"
    )
    done = study.run()
    assert done.stdout == "42\n" and "Traceback" not in done.stderr


ANALYSIS = """
    import json
    from ranktide.streams import open_dataset

    @workflow
    def study(run: Run):
        field = open_dataset("data").to_dask("u", samples_per_chunk=8)
        with run.dask() as client:
            client.wait_for_workers(2, timeout=120)
            mean = field.mean(axis=0, dtype="float64").compute()
            workers = client.scheduler_info()["workers"].values()
            read = client.run(lambda dask_worker: dask_worker.state.executed_count)
        mark(json.dumps({
            "mean": [mean.min(), mean.max()],
            "bytes": field.nbytes,
            "limits": [worker["memory_limit"] for worker in workers],
            "hosts": [worker["host"] for worker in workers],
            "tasks": list(read.values()),
            "ranks": run.submit(task(lambda: context().size, ranks=2)).result(),
        }))
"""


def test_dask_reduces_more_than_its_workers_memory_on_two_nodes(testbed, tmp_path):
    members = ((n, {"u": np.full((25, 512, 512), n, np.float32)}) for n in range(40))
    make(tmp_path / "data", members, Keep(compress=True))
    study = Study(tmp_path, ANALYSIS)
    job = study.sbatch(testbed, "-N2", "--ntasks-per-node=1", "--mem=400M")
    assert testbed.wait_for_end(job, timeout_s=300) == "COMPLETED", study.log
    found = json.loads(study.marks()[0])
    assert found["mean"] == [19.5, 19.5]
    assert found["limits"] == [400 << 20] * 2 and found["bytes"] > sum(found["limits"])
    assert len(set(found["hosts"])) == 2 and min(found["tasks"]) > 0
    assert found["ranks"] == 2


THROUGH_A_LOSS = """
    import dask.array

    @workflow
    def study(run: Run):
        with run.dask() as client:
            client.wait_for_workers(2, timeout=120)
            held = dask.array.ones(80, chunks=10).map_blocks(lambda x: 2 * x).persist()
            held.sum().compute()
            mark(min(map(len, client.has_what().values())), "chunks")
            mark(socket.gethostname(), "controller")
            await_file("gate")
            mark(held.max().compute(), "result")
"""


def test_dask_computes_again_what_a_node_that_was_cut_off_held(new_testbed, tmp_path):
    cluster = new_testbed(nodes=2, cpus=1, settings={"SlurmdTimeout": 300})
    study = Study(tmp_path, THROUGH_A_LOSS)
    study.sbatch(cluster, "-N2", "--no-kill", line="python study.py --node-timeout 6")
    [controller] = wait_until(lambda: study.marks("controller"), "the first result", 120)
    assert int(study.marks("chunks")[0]) > 0
    [victim] = set(cluster.nodes) - {controller}
    cluster.cut(victim)
    study.touch("gate")
    wait_until(lambda: f"The node {victim} was silent" in study.log, "word of the loss", 60)
    assert wait_until(lambda: study.marks("result"), "the second result", 200) == ["2.0"], study.log
