"""Kept streams and replay, within one machine. test_kept_faults.py kills things."""

import itertools
import shutil
from collections import Counter

import numpy as np
import pytest
from studies import mark, marks

from ranktide.orchestrator import DependencyFailed, Run, task
from ranktide.streams import Fifo, Keep, Reservoir, StreamError, open_dataset
from ranktide.workers import context

SAMPLES = 12


def write(n, out, log=None):
    if log:
        mark(log, n)
    for index in range(SAMPLES):
        if n == -1 and index == 5:
            raise ValueError("diverged")
        out.put(value=n * 1000 + index)
    return n


def read(samples, log=None):
    if log:
        mark(log, "reader")
    seen = [(sample.member, sample.index, int(sample["value"])) for sample in samples]
    ranks = context().comm.gather(seen) if context().size > 1 else [seen]
    return sorted(itertools.chain(*ranks or ()))


def expected(items):
    return [(m, i, n * 1000 + i) for m, n in enumerate(items) if n != -1 for i in range(SAMPLES)]


def rows(dataset):
    columns = dataset.member, dataset.index, dataset["value"][:]
    return list(zip(*(column.tolist() for column in columns), strict=True))


def keep(run, name, items, reader=None, log=None, keep=True, **options):
    with run.stream(name, Fifo(16), keep=keep, **options) as stream:
        result = reader and run.submit(reader, stream.reader, log)
        members = run.map(write, items, out=stream.writer, log=log)
    return stream, result, members


def start(folder, items, reader=None, **options):
    """One start of a run. Gives the tasks that ran."""
    log = folder / "log"
    before = len(marks(log))
    with Run(folder / "run", cpus=1 + bool(reader), quiet=True) as run:
        stream, result, _ = keep(run, "samples", items, reader, log, **options)
        assert rows(stream.dataset()) == expected(items)
        assert reader is None or result.result() == expected(items)
    return sorted(marks(log)[before:])


@pytest.fixture(scope="module")
def dataset(run):
    return keep(run, "stock", [0, -1, *range(2, 10)], max_failures=1)[0].dataset()


@pytest.mark.slow
def test_a_dataset_has_each_member_that_succeeded_and_its_parameters(run, dataset):
    items = [0, -1, *range(2, 10)]
    assert rows(dataset) == expected(items)
    assert dataset.parameters["item"].tolist() == [n for n in items if n != -1]
    assert dataset.path == run.directory / "datasets" / "stock"
    [status] = [stream for stream in run.status().streams if stream.name == "stock"]
    assert (status.state, status.members, status.kept, status.failed) == ("done", 10, 9, 1)


@pytest.mark.slow
def test_a_study_that_fills_every_slot_can_also_keep(run):
    stream, result, _ = keep(run, "both", range(20), task(read, ranks=3))
    assert result.result() == rows(stream.dataset()) == expected(range(20))


@pytest.mark.slow
def test_submitted_members_have_their_arguments_as_parameters(run):
    def solve(size, out, depth, mesh):
        out.put_many(value=np.arange(size))

    with run.stream("submitted", keep=True) as stream:
        for size in (2, 0, 1):
            run.submit(solve, size, stream.writer, depth=size / 2, mesh=run.submit(abs, 1))
    found = stream.dataset()
    assert found.lengths.tolist() == [2, 0, 1]
    parameters = {name: column.tolist() for name, column in found.parameters.items()}
    assert parameters == {"size": [2, 0, 1], "depth": [1, 0, 0.5]}


def test_a_reader_that_comes_after_its_members_gets_them_from_disk(run, tmp_path):
    with run.stream("late", keep=True) as stream:
        assert list(run.map(write, range(3), out=stream.writer, log=tmp_path / "log")) == [0, 1, 2]
        result = run.submit(read, stream.reader)
    assert result.result() == expected(range(3))
    assert sorted(marks(tmp_path / "log")) == ["0", "1", "2"]


@pytest.mark.parametrize("fails", [False, True])
def test_kept_members_outlive_their_reader(run, fails):
    def taste(samples, _):
        next(iter(samples))
        if fails:
            raise MemoryError("batch too large")

    stream, result, members = keep(run, f"tasted {fails}", range(20), taste)
    assert rows(stream.dataset()) == expected(range(20))
    assert list(members) == list(range(20))
    assert isinstance(result.exception(), MemoryError) is fails


def test_an_aborted_stream_has_no_dataset_but_keeps_what_it_had(run):
    with run.stream("aborted", keep=True) as stream:
        run.submit(write, 0, stream.writer).result()
        assert run.submit(write, -1, stream.writer).exception()
        later, reader = run.submit(write, 2, stream.writer), run.submit(read, stream.reader)
    assert "1 of its members failed" in str(reader.exception(timeout=60))
    with pytest.raises(StreamError, match=r"1 of its members failed.*diverged"):
        stream.dataset()
    assert isinstance(later.exception(), DependencyFailed)
    with pytest.raises(StreamError, match="incomplete"):
        open_dataset(stream.directory)
    assert rows(open_dataset(stream.directory, partial=True)) == expected([0])


def test_what_could_only_hang_or_clash_raises(run):
    with run.stream("a/b", keep=True) as stream:
        with pytest.raises(StreamError, match="still open"):
            stream.dataset()
        with pytest.raises(TimeoutError):
            stream.dataset(timeout=0.01)
        with pytest.raises(ValueError, match="would both be kept in"):
            run.stream("a b", keep=True)
    assert len(stream.dataset()) == 0
    with run.stream("unkept") as unkept:
        with run.stream("tied", keep=True) as tied:
            run.submit(lambda *writers: None, tied.writer, unkept.writer)
        with pytest.raises(StreamError, match="no reader yet"):
            tied.dataset()
        with pytest.raises(StreamError, match="Pass keep=True"):
            unkept.dataset()
        run.submit(read, unkept.reader)
    assert tied.dataset().members.tolist() == [0]
    with pytest.raises(TypeError, match="keep is True, False or a Keep"):
        run.stream("typed", keep="gzip")


@pytest.mark.slow
def test_growing_an_ensemble_runs_only_the_new_members(tmp_path):
    assert start(tmp_path, range(100), read) == sorted(["reader", *map(str, range(100))])
    assert start(tmp_path, range(200), read) == sorted(["reader", *map(str, range(100, 200))])
    assert start(tmp_path, range(200), read) == []
    assert start(tmp_path, range(200), task(read, version=2)) == ["reader"]


def test_changed_and_dropped_members_are_set_aside(tmp_path, capsys):
    start(tmp_path, [0, 1, 2, 3])
    capsys.readouterr()
    assert start(tmp_path, [0, 7, 2]) == ["7"]
    notices = capsys.readouterr().err
    assert "have changed" in notices
    assert "1 kept member(s) of the stream 'samples' are no longer" in notices


@pytest.mark.slow
def test_members_that_were_set_aside_can_be_brought_back(tmp_path):
    folder = tmp_path / "run/datasets/samples"
    start(tmp_path, range(2))
    start(tmp_path, range(3))
    assert start(tmp_path, range(1)) == []
    for shard in folder.glob("set-aside/*.h5"):
        shard.rename(folder / "shards" / shard.name)
    shutil.rmtree(folder / "set-aside")
    assert start(tmp_path, range(4)) == ["3"]


@pytest.mark.slow
def test_a_task_that_takes_a_dataset_is_reused_in_a_moved_folder(tmp_path):
    def total(dataset):
        mark(tmp_path / "log", "total")
        return int(dataset["value"][:].sum())

    def study(name, items):
        with Run(tmp_path / name, cpus=1, quiet=True) as run:
            dataset = keep(run, "samples", items)[0].dataset()
            assert run.submit(total, dataset).result() == sum(row[2] for row in expected(items))
        return len(marks(tmp_path / "log"))

    assert study("here", [1]) == 1
    (tmp_path / "here").rename(tmp_path / "there")
    assert study("there", [1]) == 1
    assert study("there", [2]) == 2


@pytest.mark.slow
def test_a_member_runs_again_unless_both_its_result_and_its_samples_are_there(tmp_path):
    everything = ["0", "1", "2"]
    assert start(tmp_path, range(3)) == everything
    for shard in (tmp_path / "run/datasets/samples/shards").iterdir():
        shard.write_bytes(b"torn")
    assert start(tmp_path, range(3)) == everything
    for segment in (tmp_path / "run/journal").glob("*.log"):
        segment.unlink()
    assert start(tmp_path, range(3)) == everything


@pytest.mark.slow
def test_a_new_error_bound_outdates_members_and_compression_does_not(tmp_path):
    def wave(n, out):
        mark(tmp_path / "log", n)
        out.put(u=np.sin(np.arange(4096) / 50))

    for settings, bound, runs in [
        (Keep(error={"u": 0.1}), 0.1, 1),
        (True, 0, 2),
        (Keep(compress=True), 0, 2),
    ]:
        with Run(tmp_path / "run", cpus=2, quiet=True) as run:
            with run.stream("waves", keep=settings) as stream:
                run.submit(wave, 0, stream.writer)
            assert abs(stream.dataset()["u"][0] - np.sin(np.arange(4096) / 50)).max() <= bound
        assert len(marks(tmp_path / "log")) == runs


@pytest.mark.slow
def test_a_run_that_ends_by_an_exception_keeps_the_members_that_succeeded(tmp_path):
    with pytest.raises(KeyError), Run(tmp_path / "run", cpus=2, quiet=True) as run:
        stream = run.stream("samples", Fifo(16), keep=True)
        run.map(write, range(3), out=stream.writer, log=tmp_path / "log").wait()
        raise KeyError
    assert start(tmp_path, range(4)) == ["3"]


def test_a_replay_gives_each_sample_once_an_epoch_in_a_new_order(run, dataset):
    def order(samples):
        return [(sample.member, sample.index, int(sample["value"])) for sample in samples]

    seen = run.submit(order, run.replay(dataset.path, Fifo(8), epochs=3).reader).result()
    epochs = [seen[n * len(dataset) :][: len(dataset)] for n in range(3)]
    assert len(seen) == 3 * len(dataset)
    assert epochs[0] == rows(dataset)
    assert all(sorted(epoch) == rows(dataset) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3


def test_a_replay_feeds_a_trainer_on_every_slot(run, dataset):
    @task(ranks=4)
    def train(samples):
        members = [m for batch in samples.batches(4) for m in batch.member.tolist()]
        return Counter(context().comm.allreduce(members)), samples.progress

    with run.replay(dataset.select([3, 5]), Reservoir(16, threshold=4), epochs=2) as stream:
        counts, progress = run.submit(train, stream.reader).result()
        with pytest.raises(StreamError, match="cannot write to a replay"):
            run.submit(write, 0, stream.writer)
    assert set(counts) == {3, 5}
    assert min(counts.values()) >= 2 * SAMPLES
    assert progress == 1


@pytest.mark.slow
def test_the_reader_of_a_replay_is_reused_for_the_same_data_and_epochs(dataset, tmp_path):
    cases = [(dataset, 1), (dataset, 2), (dataset.select([2]), 1), (dataset.select([]), 1)]
    for some in (cases[:2], cases[::-1]):
        with Run(tmp_path / "run", cpus=2, quiet=True) as run:
            for data, epochs in some:
                result = run.submit(read, run.replay(data, epochs=epochs).reader, tmp_path / "log")
                assert len(result.result()) == epochs * len(data)
    assert marks(tmp_path / "log") == ["reader"] * len(cases)


@pytest.mark.slow
def test_finite_outdates_members_and_atomic_outdates_the_reader(tmp_path):
    assert start(tmp_path, [0], read) == ["0", "reader"]
    assert start(tmp_path, [0], read, atomic=True) == ["reader"]
    assert start(tmp_path, [0], read, atomic=True, finite=False) == ["0", "reader"]
