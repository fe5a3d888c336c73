"""Each item of a batch is a member of its stream, whoever looks and whatever dies."""

import os
import signal
import sys

import numpy as np
import pytest
from studies import mark, marks

from ranktide.orchestrator import Run, Space, command, statistics, task
from ranktide.streams import Block, Fifo, Firo, StreamError, open_dataset
from ranktide.streams.datasets import reading
from ranktide.streams.datasets.settings import Keep
from ranktide.streams.datasets.writing import shard_writer
from ranktide.streams.samples import Batch
from ranktide.workers import context

STEPS = 3


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@task(batch=8)
def many(numbers, out, log=os.devnull, dies=None, fails=None):
    mark(log, numbers[0])
    for index in range(STEPS):
        if index == 2 and dies in numbers and context().attempt == 1:
            out.checkpoint_part()  # it sends what has been put
            die()
        assert fails not in numbers
        out.put_many(value=1000 * np.array(numbers) + index, wide=np.ones((len(numbers), 2)))


def one(number, out):
    for index in range(STEPS):
        out.put(value=1000 * number + index, wide=np.ones(2))


def by_sample(samples):
    return sorted((s.member, s.index, int(s["value"])) for s in samples)


def triples(batch):
    return list(
        zip(*(c.tolist() for c in (batch.member, batch.index, batch["value"])), strict=True)
    )


def by_batch(samples):
    assert set(triples(samples.peek(5))) <= set(expected(range(100)))
    return sorted(triple for batch in samples.batches(5) for triple in triples(batch))


def expected(members):
    return [(m, i, 1000 * m + i) for m in members for i in range(STEPS)]


def kept(dataset):
    return triples(Batch.of({"value": dataset["value"][:]}, dataset.member, dataset.index))


@pytest.mark.slow
@pytest.mark.parametrize("read", [by_sample, by_batch])
def test_batched_and_plain_writers_share_a_stream_its_dataset_and_a_replay(run, read):
    with run.stream(read.__name__, Firo(16, threshold=4), keep=True) as stream:
        seen = run.submit(read, stream.reader)
        run.map(one, range(3), out=stream.writer)
        run.map(many, iter(range(3, 20)), out=stream.writer)
        run.submit(one, 20, stream.writer)
        run.submit(many, [21, 22, 23], stream.writer)
        run.map(many, range(24, 40), out=stream.writer)
    dataset = stream.dataset()
    assert seen.result() == kept(dataset) == expected(range(40))
    assert dataset.parameters["item"].tolist() == list(range(40))
    [status] = (s for s in run.status().streams if s.name == stream.name)
    assert status.members == 40
    twice = run.submit(read, run.replay(dataset, Fifo(16), epochs=2).reader)
    assert twice.result() == sorted(2 * expected(range(40)))
    some = [1, 4, 5, 7, 10, 11, 12, 39]
    assert run.submit(read, run.replay(dataset.select(some)).reader).result() == expected(some)
    assert [piece["value"].tolist() for piece in dataset.pieces(5)] == [[5000, 5001, 5002]]


def test_a_dataset_is_the_same_batched_or_not_and_feeds_the_next_stage(run):
    design = Space(x=(0, 1), kind=["a", "b"], n=[1, 2]).sobol(21)

    def lone(point, out):
        for index in range(2):
            out.put(x=point["x"] + index, n=[point["n"]] * 2)

    @task(batch=8)
    def together(points, out):
        for index in range(2):
            out.put_many(x=[p["x"] + index for p in points], n=[[p["n"]] * 2 for p in points])

    with run.stream("lone", keep=True) as first, run.stream("together", keep=True) as second:
        run.map(lone, design, out=first.writer)
        run.map(together, design, out=second.writer)
    dataset = second.dataset()
    assert dataset.identity == first.dataset().identity
    assert dataset.parameters["kind"].tolist() == [point["kind"] for point in design]
    negated = run.map(task(lambda xs: -np.array(xs), batch=16), dataset["x"])
    assert list(negated) == (-dataset["x"][:]).tolist()


def test_statistics_and_progress_count_items(run):
    def fractions(samples):
        return [samples.progress for _ in samples.batches(8)]

    with run.stream("summed") as summed:
        summary = run.submit(statistics, summed.reader)
        run.map(many, range(20), out=summed.writer)
    assert summary.result()["value"].count.tolist() == [20] * STEPS
    assert summary.result()["value"].mean.tolist() == [9500, 9501, 9502]

    with run.stream("paced", keep=True) as paced:
        run.map(many, range(80), out=paced.writer)
    progress = run.submit(fractions, run.replay(paced.dataset(), Fifo(8)).reader).result()
    assert progress[14] == pytest.approx(0.5, abs=0.1)


def test_two_reader_ranks_share_an_atomic_stream_with_no_sample_of_a_failed_batch(run):
    @task(ranks=2)
    def read(samples):
        ours = [triple for batch in samples.batches(5) for triple in triples(batch)]
        return sorted(set(context().comm.allreduce(ours)))

    @task(batch=8)
    def diverge(numbers, out):
        many.function(numbers, out)
        assert 9 not in numbers

    with run.stream("atomic", Fifo(8), max_failures=8, atomic=True) as stream:
        seen = run.submit(read, stream.reader)
        run.map(diverge, range(21), out=stream.writer)
    assert seen.result() == expected([*range(8), *range(16, 21)])


def test_ranks_of_a_batch_put_their_blocks(run):
    @task(batch=4, ranks=2)
    def halves(numbers, out):
        rank = context().rank
        out.put_many(u=Block(np.array(numbers)[:, None] + 100 * rank, offset=(rank,), shape=(2,)))
        return None if rank else numbers

    with run.stream("blocks", keep=True) as blocks:
        assert list(run.map(halves, range(6), out=blocks.writer)) == list(range(6))
    assert blocks.dataset()["u"][:].tolist() == [[n, n + 100] for n in range(6)]


@pytest.mark.parametrize(
    ("put", "message"),
    [
        (lambda out: out.put(x=1), "cannot put one sample"),
        (lambda out: out.put_many(x=[1] * 4), r"got 4 row\(s\), but this batch has 2"),
        (lambda out: out.put_many(x=[]), r"got 0 row\(s\)"),
        (lambda out: out.put_many(x=[1, np.nan]), "sample 0 of the batch's item 1 is nan"),
    ],
)
def test_other_row_counts_and_put_are_refused(run, put, message):
    with run.stream(message, max_failures=2, finite=True) as stream:
        seen = run.submit(by_sample, stream.reader)
        wrong = run.map(
            task(lambda _, out, put: put(out), batch=4), [0, 1], out=stream.writer, put=put
        )
    with pytest.raises(StreamError, match=message):
        list(wrong)
    assert seen.result() == []


@pytest.mark.slow
def test_a_command_runs_programs_and_puts_their_output(run):
    @command(batch=2)
    def square(numbers, out):
        argv = [sys.executable, "-c", f"print(*(n * n for n in {numbers}))"]
        out.put_many(y=[int(y) for y in context().execute(argv).stdout.read_text().split()])

    with run.stream("squares", keep=True) as squares:
        run.map(square, range(3), out=squares.writer)
    assert squares.dataset()["y"][:].tolist() == [0, 1, 4]


def test_max_failures_counts_items(run):
    with run.stream("tolerant", keep=True, max_failures=8) as tolerant:
        run.map(many, range(20), out=tolerant.writer, fails=9)
    assert kept(tolerant.dataset()) == expected([*range(8), *range(16, 20)])
    with run.stream("strict", keep=True, max_failures=7) as strict:
        members = run.map(many, range(8), out=strict.writer, fails=1)
    with pytest.raises(StreamError, match=r"8 of its members failed \(each item of a failed batch"):
        strict.dataset()
    assert len(members.failures()) == 8


@pytest.mark.slow
@pytest.mark.parametrize("keep", [False, True])
def test_each_sample_comes_once_though_a_writer_and_the_reader_die(run, tmp_path, keep):
    def read(samples, log):
        ctx, state = context(), {"samples": samples, "seen": []}
        done = ctx.checkpoints.restore(state) or 0
        mark(log, len(state["seen"]))
        for step, batch in enumerate(samples.batches(5), done + 1):
            state["seen"] += triples(batch)
            if step == 15:
                ctx.checkpoints.save(step, state)
                ctx.checkpoints.wait()
            if step == 18 and ctx.attempt == 1:
                die()
        return sorted(state["seen"])

    with run.stream(f"deaths {keep}", Fifo(8), keep=keep) as stream:
        seen = run.submit(read, stream.reader, tmp_path / "reader")
        run.map(many, range(45), out=stream.writer, dies=2, log=tmp_path / "writers")
    assert seen.result() == expected(range(45))
    assert marks(tmp_path / "reader") == ["0", "75"]
    assert marks(tmp_path / "writers").count("0") >= 2
    assert not keep or kept(stream.dataset()) == expected(range(45))


@pytest.mark.slow
def test_a_kept_stream_resumes_grows_shrinks_and_takes_another_batch_size(tmp_path):
    log = tmp_path / "log"

    def start(members, batch):
        log.write_text("")
        with Run(tmp_path / "run", cpus=2, quiet=True) as run:
            with run.stream("out", keep=True) as out:
                seen = run.submit(by_sample, out.reader)
                run.map(many.options(batch=batch), range(members), out=out.writer, log=log)
            assert seen.result() == kept(out.dataset()) == expected(range(members))
        assert kept(open_dataset(out.directory, partial=True)) == expected(range(members))
        [stream] = run.status().streams
        assert stream.kept == members
        return sorted(map(int, marks(log))), run.status().tasks["by_sample"].reused

    assert start(20, 8) == ([0, 8, 16], 0)
    assert start(20, 8) == ([], 1)
    assert start(30, 8) == ([16, 24], 0)
    assert start(17, 5) == ([0, 5, 10, 15], 0)


def test_a_batch_larger_than_memory_is_put_in_order_and_read_back(tmp_path, monkeypatch):
    monkeypatch.setattr(shard_writer, "REORDER_BYTES", 100)
    monkeypatch.setattr(reading, "_BATCH_BYTES", 100)
    values = np.arange(11 * 4 * 2.0).reshape(-1, 2)
    writer = shard_writer.ShardWriter(tmp_path, Keep(), memory_bytes=1500)
    for rows in np.array_split(np.arange(len(values)), 9):
        writer.add(Batch.of({"u": values[rows]}, np.ones_like(rows), rows))
    writer.accept(1, 5, "key", {}, width=11)
    [batch] = writer.seal()
    writer.close()
    by_member = values.reshape(4, 11, 2).swapaxes(0, 1).reshape(-1, 2)
    assert np.array_equal(open_dataset(tmp_path, partial=True)["u"][:], by_member)
    pieces = [piece["u"] for piece in reading.read_member(tmp_path, batch)]
    assert len(pieces) > 1
    assert np.array_equal(np.concatenate(pieces), values)
