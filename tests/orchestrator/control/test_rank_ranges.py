import time

import pytest
from studies import mark, marks

from ranktide.orchestrator import Run, Unschedulable, task
from ranktide.streams import Reservoir
from ranktide.workers import context

from support import wait_until


def size():
    return context().size


@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        ((4, 2), "fewest first"),
        ((0, 2), "at least 1"),
        ((1, 2, 3), "a pair"),
        ((1, 2.0), "integer"),
    ],
)
def test_a_bad_range_is_refused(ranks, words):
    with pytest.raises((TypeError, ValueError), match=words):
        task(ranks=ranks)


@pytest.mark.slow
def test_a_range_takes_what_there_is_and_is_no_part_of_the_key(tmp_path):
    with Run(tmp_path, cpus=3, quiet=True) as run:
        assert run.submit(task(size, ranks=(2, 64))).result() == 3
        assert isinstance(run.submit(task(size, ranks=(4, 64))).exception(), Unschedulable)
    with Run(tmp_path, cpus=3, quiet=True) as run:
        assert run.submit(task(size, ranks=(1, 2))).result() == 3


@pytest.mark.slow
def test_a_reader_shrinks_uncharged_for_a_wider_writer_that_comes_late(tmp_path):
    def write(first, out):
        if context().rank == 0:
            out.put_many(value=list(range(first, first + 20)))

    @task(ranks=(1, 3), restarts=0)
    def read(samples):
        mark(tmp_path / "sizes", context().size)
        seen = []
        for batch in samples.batches(2):
            seen += batch["value"].tolist()
            time.sleep(0.005)
        return set(context().comm.allreduce(seen))

    with Run(tmp_path / "run", cpus=3, quiet=True) as run:
        with run.stream("samples", Reservoir(50, threshold=4)) as samples:
            seen = run.submit(read, samples.reader)
            run.submit(write, 0, samples.writer)
            wait_until(lambda: len(marks(tmp_path / "sizes")) == 2, "the reader")
            run.submit(task(write, cpus_per_rank=2), 20, samples.writer)
        assert seen.result() == set(range(40))
    assert marks(tmp_path / "sizes") == ["2", "2", "1"]
