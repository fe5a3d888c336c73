"""Atomic and finite writers, two readers, and lending a writer to a program."""

import os
import resource
import signal
import time
import tracemalloc
from contextlib import closing, suppress

import ml_dtypes
import numpy as np
import pytest
from stream_rig import (
    LARGE,
    PROCESSES,
    SMALL,
    RecordingHost,
    check,
    field,
    put_range,
    read_all,
    route,
    run_member,
    run_ranks,
    stream,
)

from ranktide.streams import Block, Fifo, StreamError, Writer
from ranktide.streams.protocol.digest import Digest
from ranktide.streams.protocol.host import TimedHost
from ranktide.streams.sending.sinks import FanOut
from ranktide.streams.sending.writer_ranks import WriterRanks
from ranktide.streams.sending.writer_state import WriterState


def member_0(count):
    return [(0, index) for index in range(count)]


@pytest.mark.parametrize("width", [SMALL, LARGE])
def test_each_reader_is_sent_only_what_it_lacks(width):
    def attempts():
        run_member(first.addresses, 0, 7, width)
        routes = [route(first, attempt=2), route(second)]
        return run_ranks(1, routes, lambda out, rank: put_range(out, 0, range(30), width))

    with stream(Fifo(4)) as first, stream(Fifo(2), tcp=True) as second:
        fed = first.feed(attempts)
        fed.add_done_callback(lambda _: second.end())
        kept = second.threads.submit(read_all, second)
        assert read_all(first) == kept.result() == member_0(30)
        assert fed.result() == [None]


@pytest.mark.parametrize("width", [SMALL, LARGE * 8])
@pytest.mark.parametrize("ending", ["return", "raise", "stop"])
def test_an_atomic_member_sends_all_or_nothing(ending, width, tmp_path):
    def work(out, rank):
        put_range(out, 0, range(5), width)
        out.put_many(t=np.arange(5, 9), u=[field(0, n, width) for n in range(5, 9)])
        assert out._state.activity() == 9
        assert not rig.reader._buffer.ledger.entries
        if ending == "raise":
            raise ZeroDivisionError

    with stream(Fifo(4)) as rig:
        options = {"spool_folder": tmp_path, "cut_short": ending == "stop"}
        fed = rig.feed(lambda: run_ranks(1, [route(rig)], work, **options))
        assert read_all(rig) == member_0(9 if ending == "return" else 0)
        assert isinstance(fed.result()[0], ZeroDivisionError if ending == "raise" else type(None))
    assert not list(tmp_path.iterdir())


def test_a_member_that_is_cut_short_is_not_taken_for_complete():
    with stream(Fifo(4)) as rig:
        rig.feed(
            lambda: run_ranks(
                1, [route(rig)], lambda out, rank: put_range(out, 0, range(9)), cut_short=True
            )
        )
        assert read_all(rig) == member_0(9)
        assert rig.reader._buffer.ledger.complete_members == 0


def spool_and_hang(to, folder, pipe):
    def work(out, rank):
        tracemalloc.start()
        put_range(out, 0, range(200), LARGE)
        pipe.send(tracemalloc.get_traced_memory()[1])
        time.sleep(100)

    run_ranks(1, [to], work, spool_folder=folder)


def test_a_spool_takes_little_memory_and_does_not_outlast_a_kill(tmp_path):
    ours, theirs = PROCESSES.Pipe()
    with stream(Fifo(4)) as rig:
        member = rig.spawn(spool_and_hang, route(rig), tmp_path, theirs)
        assert ours.recv() < 200 * 4 * LARGE / 8
        member.kill()
        member.join()
        assert member.exitcode == -signal.SIGKILL
        rig.end()
        assert not read_all(rig)
    assert not os.listdir(tmp_path)


def spool_on_a_full_disk(to, folder, pipe):
    def work(out, rank):
        with suppress(StreamError):
            put_range(out, 0, range(200), LARGE)

    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20,) * 2)
    pipe.send(str(run_ranks(1, [to], work, spool_folder=folder)[0]))


def test_a_full_disk_fails_an_atomic_member_even_if_it_ignores_the_error(tmp_path):
    ours, theirs = PROCESSES.Pipe()
    with stream(Fifo(4)) as rig:
        rig.spawn(spool_on_a_full_disk, route(rig), tmp_path, theirs)
        assert f"cannot hold its samples in {tmp_path}" in ours.recv()
        assert not rig.reader._buffer.ledger.entries


def spoiled(dtype, value, *place):
    u = np.zeros((4, 2, 3), dtype)
    u[place] = value
    return u


@pytest.mark.parametrize("many", [False, True])
@pytest.mark.parametrize(
    ("u", "complaint"),
    [
        (spoiled(np.float64, np.nan, 2, 1, 0), "'u' of sample 2 is nan at [1, 0]"),
        (spoiled(np.float16, -np.inf, 0, 0, 2), "'u' of sample 0 is -inf at [0, 2]"),
        (spoiled(ml_dtypes.bfloat16, np.inf, 3, 0, 0), "'u' of sample 3 is inf at [0, 0]"),
        (spoiled(np.complex64, complex(0, np.inf), 1, 1, 1), "'u' of sample 1 is infj at [1, 1]"),
        (np.array([1.0, 2.0, np.nan]), "'u' of sample 2 is nan, and"),
    ],
)
def test_a_finite_stream_gets_no_nan_or_infinity(u, complaint, many):
    def work(out, rank):
        if many:
            out.put_many(u=u, n=range(len(u)))
        for n, row in enumerate(u):
            out.put(u=row, n=n)
            out.checkpoint_part()

    with stream(Fifo(4)) as rig:
        fed = rig.feed(lambda: run_ranks(1, [route(rig)], work, finite=True))
        assert all(np.isfinite(sample["u"]).all() for sample in rig.reader)
        assert complaint in str(fed.result()[0])


def test_a_bad_value_in_a_block_is_placed_in_the_global_field():
    def work(out, rank):
        out.put(u=Block([0.0, np.nan if rank else 0.0], 2 * rank, 4))

    assert "'u' of sample 0 is nan at [3]" in str(run_ranks(2, [], work, finite=True)[1])


def program(turn, count, width=SMALL):
    """Does what a C program does with its turn."""
    ranks, host = WriterRanks(), TimedHost(RecordingHost())
    with closing(FanOut("The program", turn.routes, ranks, host)) as sink:
        sink.begin_turn(turn.number, turn.first_index, Digest(turn.seed))
        out = Writer(WriterState(sink, ranks, host, finite=False))
        put_range(out, 0, range(turn.first_index, turn.first_index + count), width)
        sink.finish(last=False)
    turn.report(turn.first_index + count, [sink.digest.value])


def take_turns(out, rank=0):
    put_range(out, 0, range(3))
    for count in 40, 0, 5:
        with out._state.lend() as turn:
            with pytest.raises(StreamError, match="A program is writing"):
                put_range(out, 0, [0])
            program(turn, count)
    with out._state.lend():
        pass  # a program that never opens the stream
    put_range(out, 0, range(48, 50))
    with out._state.lend() as turn:
        program(turn, 10)
    assert out._state.activity() == 60


@pytest.mark.parametrize("atomic", [False, True])
def test_programs_and_python_number_their_samples_on(atomic, tmp_path):
    host, folder = RecordingHost(), tmp_path if atomic else None

    def attempts():
        return [
            run_ranks(1, [route(rig, attempt=attempt)], take_turns, host, spool_folder=folder)
            for attempt in (1, 2)
        ]

    with stream(Fifo(4)) as rig:
        fed = rig.feed(attempts)
        assert read_all(rig) == member_0(60)
        assert fed.result() == [[None]] * 2
        assert rig.reader._buffer.ledger.complete_samples == 60
    assert not host.notices


def test_programs_write_to_collecting_and_discarding_writers():
    take_turns(out := Writer.collect())
    assert [check(0, sample.index, sample) for sample in out.samples] == member_0(60)
    with (
        pytest.raises(StreamError, match=r"'u' is float32 of shape \(5,\)"),
        out._state.lend() as turn,
    ):
        program(turn, 1, width=5)
    assert run_ranks(1, [], take_turns) == [None]


@pytest.mark.parametrize("atomic", [False, True])
def test_a_program_that_does_not_close_fails_its_member(atomic, tmp_path):
    def work(out, rank):
        with out._state.lend() as turn:
            program(turn, 2)
            turn.spoil("It did not close.")

    with stream(Fifo(4)) as rig:
        folder = tmp_path if atomic else None
        fed = rig.feed(lambda: run_ranks(1, [route(rig)], work, spool_folder=folder))
        assert read_all(rig) == member_0(0 if atomic else 2)
        assert str(fed.result()[0]) == "It did not close."
