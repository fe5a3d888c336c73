"""Reports of real runs."""

import subprocess
import time

import psutil
import pytest
from report_rig import opened, report, starts_of, svg_of, table
from studies import Study, await_file, is_alive

from ranktide.orchestrator import Run, read_metrics, task
from ranktide.orchestrator.report.formats.metrics import read_rows
from ranktide.orchestrator.report.sections.bottleneck import stream_balances
from ranktide.orchestrator.report.sections.node_hours import add_up
from ranktide.workers import context

from support import BIN, wait_until

# The slow end stretches its work to outlast its own waits, so that a busy machine, on which the
# other end is slow to start, cannot turn the tables.
UNEVEN = """
    SAMPLES, SLOW_S = 60, 3

    def solve(out, slow):
        for n in range(SAMPLES):
            out.put(x=float(n))
            if slow:
                time.sleep(max(SLOW_S, 5 * out.blocked_seconds) / SAMPLES)

    def train(samples, slow, uses):
        for step, batch in enumerate(samples.batches(1)):
            slow_s = max(SLOW_S, 5 * samples.starved_seconds) / SAMPLES / uses
            time.sleep(slow_s if slow else 0.001)

    @workflow
    def study(run: Run, slow: str = ""):
        buffers = {"fifo": Fifo(4), "reservoir": Reservoir(4, min_uses=2)}
        if slow == "trainer":
            buffers["roomy"] = Fifo(1000)
        for name, buffer in buffers.items():
            with run.stream(name, buffer) as stream:
                run.submit(train, stream.reader, slow == "trainer", getattr(buffer, "min_uses", 1))
                run.submit(solve, stream.writer, slow == "solvers")
"""

HOSTILE = "<script>alert(1)</script>\"'&amp; $\\x$ {{7*7}} 温度"
EVENTFUL = f"""
    HOSTILE = {HOSTILE!r}

    def flaky(n):
        if context().attempt == 1:
            raise ValueError(HOSTILE + "\\x1b[2J\\u202e")
        context().log(0, **{{HOSTILE: n}})

    def doomed():
        raise KeyError(HOSTILE)

    def solve(out):
        out.put(x=0.0)
        await_file("gate")

    def train(samples):
        ctx = context()
        if ctx.attempt == 1:
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)
        for sample in samples:
            for step in range(30):
                ctx.log(step, loss=0.5**step, broken=float("nan"))

    @workflow
    def study(run: Run, note: str = ""):
        flaky.__name__ = flaky.__qualname__ = HOSTILE
        run.submit(task(flaky, retries=1), 1).result()
        run.submit(doomed).exception()
        with run.stream("samples") as stream:
            run.submit(train, stream.reader)
            run.submit(solve, stream.writer)
"""


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    studies = {
        slow: Study(tmp_path_factory.mktemp(slow), UNEVEN) for slow in ("solvers", "trainer")
    }
    processes = [study.start("--slow", slow, "--cpus", "6") for slow, study in studies.items()]
    try:
        for process in processes:
            _, stderr = process.communicate(timeout=120)
            assert process.returncode == 0, stderr
    finally:
        for process in processes:
            process.kill()
    return {slow: study.run_folder for slow, study in studies.items()}


@pytest.mark.slow
@pytest.mark.parametrize(("slow", "streams"), [("solvers", 2), ("trainer", 3)])
def test_the_slow_end_of_each_kind_of_buffer_is_named(uneven, slow, streams, capsys):
    balances = stream_balances(starts_of(uneven[slow]))
    assert [balance.verdict.limit for balance in balances] == [slow] * streams, balances
    report(uneven[slow])
    assert capsys.readouterr().out.startswith(f"The {slow} w")


@pytest.mark.slow
def test_node_hours_add_up_and_waits_are_not_called_useful(uneven):
    [start] = starts = starts_of(uneven["solvers"])
    accounts = add_up(starts)
    assert accounts.held == start.seconds and start.state == "finished"
    # Each of the two solvers sleeps for at least 3 s, on one of six CPUs.
    assert 0.6 <= accounts.by_task["solve"] <= 2 * start.seconds / 6
    assert accounts.waited > 0.2 and accounts.useful > 0.6
    assert accounts.idle > accounts.held / 3.1
    assert accounts.lost == accounts.repeated == accounts.down == 0 < accounts.launching


@pytest.fixture(scope="module")
def eventful(tmp_path_factory):
    """A run with faults, and its reports: while it runs, once it is killed, and once resumed."""
    study = Study(tmp_path_factory.mktemp("it's a <b>study"), EVENTFUL)
    root, flags = study.run_folder, ("--note", f"{HOSTILE}\n\udcff")
    process = study.start(*flags, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def has_starved():
        balances = stream_balances(starts_of(root))
        logged = sum(row.task == "train" for row in read_rows(root))
        return logged == 30 and balances and balances[0].verdict.limit == "solvers"

    try:
        wait_until(has_starved, "a wait that has not ended shows in the timeline", 90)
        pages = {"running": report(root, "running.html")}
        family = psutil.Process(process.pid).children(recursive=True)
    finally:
        process.kill()
        process.wait()
    wait_until(lambda: not any(is_alive(child.pid) for child in family), "the end of its workers")
    for path in (root / "metrics.jsonl", root / "timeline" / "000001.jsonl"):
        with path.open("a") as file:
            file.write('{"version":1,"torn')
    pages["crashed"] = report(root, "crashed.html")
    study.touch("gate")
    study.run(*flags)
    subprocess.run([BIN / "ranktide", "report", root], check=True, timeout=120)
    return study, pages | {"finished": root / "report.html"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("state", "endings"),
    [("running", ["running"]), ("crashed", ["killed"]), ("finished", ["killed", "finished"])],
)
def test_a_running_a_killed_and_a_resumed_run_have_a_page(browser, eventful, state, endings):
    with opened(browser, eventful[1][state]) as page:
        assert page.inner_text("#state") == state
        assert [row[-1] for row in table(page, "#starts")] == endings
        assert [page.locator(f"#{part} img").count() for part in ("timeline", "streams")] == [1, 1]
        faults = [
            (row[1], row[-1].split(" after")[0])
            for row in table(page, "#faults > div:first-of-type")
        ]
        assert faults[:3] == [
            ("error", "Ran again"),
            ("error", "Not tried again"),
            ("rank lost", "Ran again"),
        ]
        assert "loss of train" in page.inner_text("#metrics")
        assert "not finite" in page.inner_text("#metrics")
        if state != "finished":
            assert page.inner_text("#verdict").startswith("The solvers were the bottleneck")


@pytest.mark.slow
def test_users_text_stays_text(browser, eventful):
    with opened(browser, eventful[1]["finished"]) as page:
        assert page.locator("script, b:not(.legend b, .fault)").count() == 0
        assert "it's a <b>study" in page.inner_text("header")
        for part in ("#timeline", "#metrics", "#tasks", "#failures"):
            assert "<script>alert(1)</script>" in page.inner_text(part)
        assert f"ValueError: {HOSTILE}\\x1b[2J\\u202e" in page.inner_text("#faults")
        assert not any("alert" in svg_of(image) for image in page.locator("img").all())


@pytest.mark.slow
def test_the_command_on_the_page_is_the_one_that_ran(browser, eventful):
    study, pages = eventful
    with opened(browser, pages["finished"]) as page:
        lines = page.inner_text("#command").strip().split("\n")
        assert "mpi4py==" in page.text_content("#packages")
        assert "ranktide" in page.inner_text("#versions")
    script = f"{lines[0]}; printf '%s\\0' \"$PWD\" {lines[1]}"
    words = subprocess.run(["bash", "-c", script], capture_output=True, check=True).stdout
    folder, *_, path, flag, note, _ = words.decode(errors="surrogateescape").split("\0")
    assert (folder, path) == (str(study.folder), str(study.path))
    assert (flag, note) == ("--note", f"{HOSTILE}\n\udcff")


@pytest.mark.slow
def test_work_that_a_kill_cuts_off_is_lost_and_logs_go_on_after_a_torn_line(eventful):
    root = eventful[0].run_folder
    first, second = starts_of(root)
    [death] = [fault for fault in first.faults if fault.kind == "rank lost"]
    cpus = first.opening.nodes[0].cpus
    assert 0 < death.lost < first.seconds / cpus
    assert first.abandoned > 0 == second.abandoned
    assert add_up([first]).lost > death.lost
    assert (second.offset_s, second.samples[-1].reused) == (first.seconds, 1)
    losses = read_metrics(root).dropna(subset="loss")
    assert losses.groupby("start").size().to_dict() == {1: 30, 2: 30}


def solve(out):
    out.put(x=0.0)
    time.sleep(0.2)


@task(retries=1)
def save_and_fail(samples, solved):
    """Its checkpoint lacks the stream, so the second attempt needs the sample again."""
    ctx = context()
    assert len(list(samples)) == 1
    if ctx.attempt == 1:
        await_file(solved)
        time.sleep(0.5)
        solved.write_text(str(time.time()))
        ctx.checkpoints.save(1, {"weight": 1.0})
        ctx.checkpoints.flush()
        raise ValueError("after the checkpoint")


@pytest.mark.slow
def test_work_before_a_checkpoint_is_not_lost_and_a_second_supply_is_repeated(tmp_path):
    with Run(tmp_path / "run", cpus=2, quiet=True) as run:
        with run.stream("samples") as stream:
            run.submit(save_and_fail, stream.reader, tmp_path / "solved")
            solved = run.submit(solve, stream.writer)
        solved.result()
        (tmp_path / "solved").touch()
    [start] = starts_of(run.directory)
    [fault], accounts = start.faults, add_up([start])
    since_saving_s = start.opening.began + fault.at - float((tmp_path / "solved").read_text())
    assert accounts.lost == fault.lost < (since_saving_s + 0.1) / 2
    assert 0 < accounts.repeated < accounts.by_task["solve"]


def test_a_run_goes_on_when_its_timeline_cannot_be_written(tmp_path):
    (tmp_path / "timeline").touch()
    with Run(tmp_path, cpus=1, quiet=True) as run:
        assert run.submit(abs, -1).result() == 1
    assert '<dd id="calls">1</dd>' in report(tmp_path).read_text()
