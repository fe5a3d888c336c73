"""Members of a kept stream that fail in one start, and succeed in a later one."""

import os

import pytest
from studies import mark, marks

from ranktide.orchestrator import Run, task
from ranktide.workers import context


@task(batch=2)
def solve(items, folder, out):
    mark(f"{folder}/log", f"solve {items[0]}")
    if not os.path.exists(f"{folder}/mended {items[0]}"):
        raise OSError("The licence server is down.")
    out.put_many(u=items)


def add_up(samples, folder):
    mark(f"{folder}/log", "read")
    state = {"samples": samples, "total": 0}
    checkpoints = context().checkpoints
    assert checkpoints.restore(state) is None  # that of the finished reader would skip members
    state["total"] = sum(int(sample["u"]) for sample in samples)
    checkpoints.save(1, state)
    return state["total"]


def double(total):
    return 2 * total


@pytest.mark.slow
def test_the_reader_and_its_dependants_run_again_only_when_a_member_has_succeeded(tmp_path):
    log = tmp_path / "log"

    def start(*mended):
        for item in mended:
            (tmp_path / f"mended {item}").touch()
        before = len(marks(log))
        with Run(tmp_path / "run", cpus=2, quiet=True) as run:
            with run.stream("s", keep=True, max_failures=4) as stream:
                total = run.submit(add_up, stream.reader, str(tmp_path))
                members = run.map(solve, range(6), folder=str(tmp_path), out=stream.writer)
            members.failures()
            doubled, size = run.submit(double, total), run.submit(len, stream.dataset())
            return doubled.result(), size.result(), sorted(set(marks(log)[before:]))

    assert start(0) == (2, 2, ["read", "solve 0", "solve 2", "solve 4"])
    assert start() == (2, 2, ["solve 2", "solve 4"])
    assert start(4) == (20, 4, ["read", "solve 2", "solve 4"])
