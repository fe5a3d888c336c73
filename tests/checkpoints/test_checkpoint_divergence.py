"""The last checkpoint before a metric diverges, and a closing flush that fails."""

import errno
import math

import pytest
from checkpoint_rig import Listener, alone, memory_files

from ranktide.checkpoints import load
from ranktide.checkpoints.disk import writer
from ranktide.workers.task_context import AttemptState, Context, Runtime, attempt_state


def attempt(directory, **options):
    state = AttemptState(Runtime())
    state.checkpoints = alone(directory, **{"keep": 1, **options})
    return Context(state, attempt=1, seed=0)


def train(context, steps, finite_until, metric="loss"):
    for step in steps:
        context.log(step, **{metric: 1 if step <= finite_until else math.nan})
        context.checkpoints.save(step, {"step": step})


def stored(directory):
    return [load(folder)["step"] for folder in sorted(directory.glob("step-*"))]


@pytest.mark.parametrize("level", [1, "1h", False])
def test_it_outlasts_later_saves_wherever_it_was(tmp_path, level):
    context = attempt(tmp_path, disk=level, host=(host := Listener()))
    train(context, range(1, 9), finite_until=3)
    attempt_state(context).close()
    assert stored(tmp_path) == [3, 8]
    assert sum("Step 3 is the last checkpoint before" in text for text in host.notices) == 1


@pytest.mark.parametrize("level", ["memory", "disk"])
def test_restarts_keep_it_and_add_no_other(tmp_path, level):
    for steps in range(1, 4), range(4, 7), range(7, 10):
        context = attempt(tmp_path, disk=1 if level == "disk" else False)
        assert (context.checkpoints.restore({"step": 0}) or 0) == steps[0] - 1
        train(context, steps, finite_until=3)
        context.checkpoints.wait()
        state = attempt_state(context)
        state.close() if level == "disk" or 9 in steps else state.abandon_checkpoints()
    assert stored(tmp_path) == [3, 9]


@pytest.mark.parametrize(("loss", "kept"), [(math.nan, [3]), (1, [])])
def test_a_task_that_fails_before_its_next_save_keeps_it(tmp_path, loss, kept):
    context = attempt(tmp_path, disk=False)
    train(context, range(1, 4), finite_until=3)
    context.log(4, loss=loss)
    attempt_state(context).abandon_checkpoints()
    assert stored(tmp_path) == kept and len([*tmp_path.glob("*/keep")]) == len(kept)


def test_a_passing_overflow_of_another_metric_hides_nothing(tmp_path):
    context = attempt(tmp_path)
    train(context, range(1, 3), finite_until=1, metric="norm")
    train(context, range(3, 9), finite_until=5)
    attempt_state(context).close()
    assert stored(tmp_path) == [1, 5, 8]


def test_a_full_disk_ends_neither_training_nor_a_task_that_has_returned(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(writer, "_write_rank_file", full)
    context = attempt(tmp_path, disk="1h", host=(host := Listener()))
    train(context, range(1, 4), finite_until=1)
    attempt_state(context).close()
    assert "cannot be kept" in host.notices[-2]
    assert "No space left on device. It has returned" in host.notices[-1]
    assert not memory_files()
