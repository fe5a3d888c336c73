import json
import math
import sys

import pytest
from report_rig import STORED
from studies import await_file

from ranktide.orchestrator import Run, RunError, read_metrics, task
from ranktide.orchestrator.report import tensorboard_export
from ranktide.workers import context

from support import wait_until

KEYS = ["task", "number", "start", "attempt", "rank", "time", "step"]


@task(ranks=2)
def train(gate):
    ctx = context()
    for step in range(3):
        ctx.log(step, loss=1 / (step + 1) + ctx.rank)
    await_file(gate)
    if ctx.rank == 0:
        ctx.log(3, **{"loss": math.inf, "val/温度": math.nan, "time": 2.5, "time_": -1})


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    """A run's folder, and its metrics before, during and right after its one call."""
    folder = tmp_path_factory.mktemp("logged")
    with Run(folder / "run", cpus=2, quiet=True) as run:
        before = run.metrics()
        trained = run.submit(train, folder / "gate")
        try:
            wait_until(lambda: len(run.metrics()) == 6, "the first steps", 60)
            during = read_metrics(str(folder / "run"))
        finally:
            (folder / "gate").touch()
        trained.result()
        return run.directory, before, during, run.metrics()


def test_metrics_are_a_dataframe_while_the_run_goes_on(logged):
    _, before, during, _ = logged
    assert list(before.columns) == KEYS and before.empty
    assert list(during.columns) == [*KEYS, "loss"]
    table = during.pivot(index="step", columns="rank", values="loss")
    assert table.to_dict("list") == {0: [1, 1 / 2, 1 / 3], 1: [2, 1 / 2 + 1, 1 / 3 + 1]}
    assert set(during["task"]) == {"train"} and str(during["time"].dt.tz) == "UTC"


def test_odd_names_and_values_survive_and_the_file_is_strict_json(logged):
    root, *_, after = logged
    assert after.equals(read_metrics(root))
    last = after.iloc[-1]
    assert (last["step"], last["loss"], last["time__"], last["time_"]) == (3, math.inf, 2.5, -1)
    assert math.isnan(last["val/温度"])
    for line in (root / "metrics.jsonl").read_bytes().splitlines():
        json.loads(line, parse_constant=pytest.fail)


@pytest.mark.slow
def test_tensorboard_reads_the_events_back_once_after_two_exports(logged, tmp_path):
    from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

    for _ in range(2):
        assert tensorboard_export.write_events(logged[0], tmp_path) == (2, [])
    board = EventMultiplexer().AddRunsFromDirectory(str(tmp_path)).Reload()
    first, second = sorted(board.Runs())
    assert first.startswith("train/start1-call") and second.endswith("-rank1")
    losses = board.Scalars(first, "loss")
    assert [event.step for event in losses] == [0, 1, 2, 3]
    assert [event.value for event in losses] == pytest.approx([1, 1 / 2, 1 / 3, math.inf])
    assert losses[-1].wall_time == pytest.approx(logged[3]["time"].iloc[-1].timestamp(), abs=1e-3)
    assert math.isnan(board.Scalars(first, "val/温度")[0].value)


def test_an_ensemble_does_not_become_a_million_folders(logged, tmp_path, monkeypatch):
    monkeypatch.setattr(tensorboard_export, "MOST_RUNS", 1)
    assert tensorboard_export.write_events(logged[0], tmp_path) == (1, ["train"])
    assert len(list(tmp_path.glob("train/*"))) == 1


def test_a_missing_extra_or_a_wrong_folder_is_named(tmp_path, monkeypatch):
    with pytest.raises(RunError, match="holds no run"):
        read_metrics(tmp_path / "absent")
    monkeypatch.setitem(sys.modules, "pandas", None)
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    with pytest.raises(ImportError, match="`analysis` extra"):
        read_metrics(STORED)
    with pytest.raises(RunError, match="`tensorboard` extra"):
        tensorboard_export.write_events(STORED, tmp_path)
