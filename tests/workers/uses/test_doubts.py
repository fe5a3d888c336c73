"""What a start does with earlier work whose inputs have changed or gone."""

import importlib.metadata
import os
import shutil
from pathlib import Path

import pytest
import xxhash
from studies import mark, marks

from ranktide.orchestrator import Permanent, Run, RunError, statistics, task
from ranktide.orchestrator.control.calls.key_lookup import KeyLookup
from ranktide.orchestrator.resume import lease
from ranktide.orchestrator.resume.uses import current_digests
from ranktide.workers import context

from support import wait_until


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    Path("mesh").write_text("1")
    return folder


def solve():
    mark("marks")
    return float(Path("mesh").read_text())


@task(inputs=["mesh"])
def declared():
    mark("marks")
    return float(os.popen("cat me''sh").read())


def hashes():
    mark("marks")
    return xxhash.xxh32_intdigest(b"")


def start(function=solve, **options):
    """Give the result, and how often the task has run in all."""
    with Run("run", cpus=1, quiet=True, **options) as run:
        return run.submit(function).result(timeout=60), len(marks("marks"))


@pytest.mark.parametrize("function", [solve, declared])
def test_a_vanished_input_stops_the_run_until_it_is_accepted(function):
    assert start(function) == (1, 1)
    os.remove("mesh")
    with pytest.raises(RunError, match=rf"mesh has vanished.*--rerun {function.__name__}.*--acce"):
        start(function)
    assert start(function, accept_changes=True) == (1, 1)
    assert start(function) == (1, 1)
    Path("mesh").write_text("2")  # which nobody has accepted
    assert start(function) == (2, 2)


@pytest.mark.slow
@pytest.mark.parametrize("function", [solve, declared])
def test_a_change_at_a_requeue_is_a_question_with_two_answers(function, monkeypatch):
    assert start(function) == (1, 1)
    monkeypatch.setattr(lease, "was_opened_by_this_submission", lambda *_: True)
    Path("mesh").write_text("2")
    with pytest.raises(RunError, match="mesh has changed since this job was submitted"):
        start(function)
    monkeypatch.setattr(lease, "was_opened_by_this_submission", lambda *_: False)
    assert start(function, accept_changes=True) == (1, 1)
    assert start(function) == (1, 1)
    assert start(function, rerun=function.__name__) == (2, 2)


@pytest.mark.slow
def test_a_requeue_goes_on_with_a_change_from_before_the_submission(monkeypatch):
    assert start() == (1, 1)
    Path("mesh").write_text("2")
    Run("run", cpus=1, quiet=True).close()  # the first allocation does not get as far
    monkeypatch.setattr(lease, "was_opened_by_this_submission", lambda *_: True)
    assert start() == (2, 2)


@pytest.mark.slow
def test_an_accepted_change_holds_for_calls_that_the_start_did_not_reach():
    assert start() == (1, 1)
    Path("mesh").write_text("2")
    with Run("run", cpus=1, quiet=True, accept_changes=True) as run:
        run.submit(abs, -1)
    assert start() == (1, 1)


@pytest.mark.slow
def test_another_version_of_a_named_library_is_a_question(monkeypatch):
    start(hashes), start(solve)
    current_digests.library_version.cache_clear()
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "99")
    try:
        assert start(solve) == (1, 2)
        with pytest.raises(RunError, match=r"library xxhash had version \d.*, and now has 99"):
            start(hashes)
        assert start(hashes, accept_changes=True)[1] == start(hashes)[1] == 2
    finally:
        current_digests.library_version.cache_clear()


def by_absolute_path():
    mark("marks")
    return float(Path("mesh").absolute().read_text())


@pytest.mark.slow
def test_a_copied_project_goes_by_its_own_files(project, monkeypatch):
    start(), start(by_absolute_path)
    monkeypatch.chdir(shutil.copytree(project, project.with_name("copy")))
    assert start() == start(by_absolute_path) == (1, 2)
    Path("mesh").write_text("2")
    assert (start(), start(by_absolute_path)) == ((2, 3), (2, 4))


def refuses():
    if Path("mesh").read_text() == "1":
        raise Permanent("a bad mesh")
    return "mended"


@pytest.mark.slow
def test_a_permanent_failure_is_tried_again_once_its_input_is_mended():
    with pytest.raises(Permanent):
        start(refuses)
    Path("mesh").write_text("2")
    assert start(refuses)[0] == "mended"


def trains():
    checkpoints, state = context().checkpoints, {"value": 0.0}
    if restored := checkpoints.restore(state):
        return restored, state["value"]
    state["value"] = float(Path("mesh").read_text())
    checkpoints.save(1, state)
    checkpoints.flush()
    if os.path.exists("crash"):
        raise OSError("as planned")
    return None, state["value"]


@pytest.mark.slow
def test_checkpoints_follow_the_files_that_went_into_them():
    for text in "12":
        Path("mesh").write_text(text)
        Path("crash").touch()
        with pytest.raises(OSError, match="as planned"):  # so it has not restored
            start(trains)
    os.remove("crash")
    assert start(trains)[0] == (1, 2)
    Path("mesh").write_text("3")  # the attempt that finished never opened it
    assert start(trains)[0] == (None, 3)


def member(number, out):
    mark("marks", number)
    out.put(u=float(Path(f"case{number}").read_text()))


@pytest.mark.slow
def test_kept_members_and_their_reader_follow():
    def study():
        with Run("run", cpus=2, quiet=True) as run:
            with run.stream("fields", keep=True) as fields:
                found = run.submit(statistics, fields.reader)
                run.map(member, range(3), out=fields.writer)
            return found.result(timeout=60)["u"].mean.tolist()

    for number in range(3):
        Path(f"case{number}").write_text("1")
    assert study() == [1]
    Path("case1").write_text("4")
    assert study() == study() == [2]
    assert sorted(marks("marks")) == ["0", "1", "1", "2"]


def test_a_kept_stream_completes_when_its_keeper_is_ready_before_the_comparison(monkeypatch):
    compare, held = KeyLookup._compare, []

    def slowly(self, job):
        [keeper] = run._controller._tables.streams.keepers.values()
        wait_until(lambda: keeper.stream.closed and not keeper.busy, "the keeper")
        held.append(job)
        return compare(self, job)

    Path("case0").write_text("1")
    for _ in range(2):
        with Run("run", cpus=1, quiet=True) as run:
            with run.stream("fields", keep=True) as fields:
                run.submit(member, 0, fields.writer)
            assert fields.dataset(timeout=60)["u"][:].tolist() == [1]
        monkeypatch.setattr(KeyLookup, "_compare", slowly)
    assert len(held) == len(marks("marks")) == 1
