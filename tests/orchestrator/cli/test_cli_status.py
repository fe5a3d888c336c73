"""`ranktide status` on real runs, here and under Slurm."""

import json
import os
import pty
import subprocess
from contextlib import suppress

import msgspec
import pytest
from cli_rig import Desk, in_background
from studies import Study

from ranktide.orchestrator.status import Status

from support import BIN, wait_until

HOSTILE = "\x1b[2J\x1b]0;title\x07[bold red]x[/nothing]\r"
SHOWN = r"\x1b[2J\x1b]0;title\x07[bold red]x[/nothing]\r"
EVENTFUL = f"""
    @task(retries=1)
    def solve(n):
        if n % 2:
            raise ValueError({HOSTILE!r} + f"diverged at t={{n / 7}}")
        assert n != 4

    def train():
        ctx = context()
        ctx.checkpoints.configure(disk=False)
        ctx.checkpoints.save(10, {{"weight": 1}})
        ctx.checkpoints.flush()
        ctx.checkpoints.save(20, {{"weight": 2}})
        ctx.log(10, loss=3, score=float("nan"))
        ctx.log(20, loss=0.25, **{{{HOSTILE!r}: 1}})
        await_file("go")

    @workflow
    def study(run: Run):
        model = run.submit(train)
        run.map(solve, range(6)).failures()
        run.submit(repr, model).result()
        raise KeyError("no plot")
"""


def read_terminal(fd, shown):
    with suppress(OSError):  # that is how a terminal ends
        while data := os.read(fd, 1 << 16):
            shown += data
    os.close(fd)


@pytest.mark.slow
def test_a_run_is_watched_to_its_end_and_users_text_stays_text(tmp_path):
    desk, study = Desk(tmp_path), Study(tmp_path, EVENTFUL)
    processes = [study.start("--cpus=2")]
    try:
        wait_until((desk.run / "status.json").exists, "a status", 60)
        main, terminal = pty.openpty()
        watch = [BIN / "ranktide", "status", desk.run, "--watch"]
        env = os.environ | {"TERM": "xterm", "COLUMNS": "300", "LINES": "50"}
        processes += [subprocess.Popen(watch, stdout=terminal, env=env)]
        processes += [subprocess.Popen([*watch, "--json"], stdout=(tmp_path / "log").open("w"))]
        os.close(terminal)
        screen = in_background(read_terminal, main, shown := bytearray())
        signs = b"waiting for results of train", b"loss 0.25", b"in memory: step 20"
        wait_until(lambda: all(sign in shown for sign in signs), "all signs of life", 60)
        wait_until(lambda: study.marks("log"), "a line of JSON", 60)
        live, text = desk.status(), desk.ranktide("status", desk.run).stdout
        study.touch("go")
        notices = processes[0].communicate(timeout=60)[1]
        assert [process.wait(60) for process in processes] == [1, 0, 0]
    finally:
        for process in processes:
            process.kill()

    screen.result(60)
    for output in (text, shown.decode(), notices):
        assert f"ValueError: {SHOWN}diverged" in output and "\x1b]0" not in output
    assert f"loss 0.25, {SHOWN} 1\n" in text and "score not finite" in text
    assert "ago; survives lost processes, but not a lost node\n" in text
    assert "checkpoint on disk: step 10, " in text and "slots: train holds 1 CPU" in text
    causes = [(f["message"].split(":")[0], f["failed"], f["retried"]) for f in live["failures"]]
    assert causes == [("ValueError", 3, 3), ("AssertionError", 1, 1)]
    assert [(w["task"], w["cause"]) for w in live["waits"]] == [("repr", "dependency")]
    assert {m["name"]: m["value"] for m in live["metrics"]} == {
        "loss": 0.25,
        "score": None,
        HOSTILE: 1,
    }

    first, *_, last = map(json.loads, study.marks("log"))
    assert (first["state"], last["state"]) == ("running", "failed")
    assert last["reason"] == "KeyError: 'no plot'" and b"failed: KeyError: 'no plot'" in shown
    assert last["waits"] == last["holders"] == [] and last["checkpoints"][0]["memory"] is None


FLOWING = """
    def write(out):
        out.put(value=1.0)
        await_file("go")

    def read(samples):
        for _ in samples:
            context().log(5, loss=2)

    @workflow
    def study(run: Run):
        with run.stream("fields") as stream:
            run.submit(read, stream.reader)
            run.submit(write, stream.writer)
"""


@pytest.mark.slow
def test_a_dead_controllers_last_figures_are_not_told_as_the_present(tmp_path):
    desk, process = Desk(tmp_path), Study(tmp_path, FLOWING).start("--cpus=2")
    try:
        signs, saved = ('"loss"', '"flowing"', '"samples"'), desk.run / "status.json"
        wait_until(lambda: saved.exists() and all(s in saved.read_text() for s in signs), "it", 60)
    finally:
        process.kill()
        process.communicate(timeout=60)
    first, as_of, *rest = desk.ranktide("status", desk.run, "--watch").stdout.splitlines()
    assert ": crashed. " in first and as_of.startswith("  as of 20")
    text = "\n".join(rest)
    assert "s before the end: loss 2" in text and "stream fields: unfinished" in text
    assert not any(word in text for word in ("running", "waiting", "holds", "buffer"))


SPREAD = """
    @task(ranks=3, ranks_per_node=1, gpus_per_rank=1)
    def train():
        context().checkpoints.configure(disk=False)
        context().checkpoints.save(7, {"weight": 1})
        await_file("go")

    @workflow
    def study(run: Run):
        run.submit(train)
        run.submit(task(abs, gpus_per_rank=1), 1)
"""


@pytest.mark.testbed
def test_the_queue_gpus_parity_and_a_lost_node_are_told(new_testbed, tmp_path):
    desk = Desk(tmp_path, new_testbed(nodes=3, cpus=2, gpus=1, settings={"SlurmdTimeout": 300}))
    desk.env |= Study(tmp_path, SPREAD).env
    blocker = desk.cluster.sbatch("-N3", "--exclusive", "--wrap", "sleep 600", cwd=tmp_path)
    request = "-N3", "--gpus-per-node", "1", "--time", "20:00"
    desk.ranktide("submit", "study.py", *request, "--", "--node-timeout", "8")

    def told(words):
        wait_until(lambda: words in desk.ranktide("status", desk.run).stdout, words, 90)

    told("waiting in Slurm's queue, for nodes to come free")
    job = desk.status()["job"]["id"]
    desk.cluster.exec("scontrol", "uhold", job)
    told(f"scontrol release {job}")
    assert [wait["cause"] for wait in desk.status()["waits"]] == ["queue"]
    desk.cluster.exec("scontrol", "release", job)
    desk.cluster.exec("scancel", blocker)

    told("survives the loss of 1 node, but not the job's end")
    told("waiting for GPUs: a call needs 1, with 0 free; train holds 3")
    status = desk.status()
    assert [node["busy_gpus"] for node in status["nodes"]] == [1, 1, 1]
    assert 600 < status["deadline"] - status["updated"] <= 1200

    victim = next(n["name"] for n in status["nodes"] if n["name"] != status["controller"]["host"])
    desk.cluster.kill(victim)
    saved = desk.run / "status.json"
    # The node is awaited for only so long, so look as often as can be.
    text = wait_until(lambda: "lost node" in (t := saved.read_text()) and t, "the loss", 90)
    status = msgspec.json.decode(text, type=Status)
    assert f"waiting for {victim} to return" in str(status)
    assert "step 7" in str(status) and "but not a lost node" in str(status)
