"""Writers and a one-rank reader over real sockets, with nothing going wrong."""

import ctypes
import pickle
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from stream_rig import (
    LARGE,
    SMALL,
    RecordingHost,
    check,
    identities,
    open_second_rank,
    open_writer,
    put_range,
    run_member,
    stream,
    unread_writer,
)

from ranktide.streams import Fifo, Firo, Reader, Reservoir, StreamError, Writer
from ranktide.streams.protocol.host import StreamProgress
from ranktide.streams.schema import DTYPES

from support import wait_until


def everything(counts):
    return [(member, index) for member, count in enumerate(counts) for index in range(count)]


@pytest.mark.parametrize("tcp", [False, True])
@pytest.mark.parametrize(
    ("buffer", "width", "count"),
    [(Fifo(1), SMALL, 100), (Firo(500, threshold=90), SMALL, 3000), (Fifo(5), LARGE, 60)],
)
def test_processes_share_a_reader(buffer, width, count, tcp):
    with stream(buffer, tcp) as rig:
        members = [rig.spawn(run_member, rig.addresses, n, count, width) for n in range(4)]
        rig.feed(lambda: [member.join() for member in members])
        kept = list(rig.reader)
        assert [member.exitcode for member in members] == [0] * 4
    seen = [check(sample.member, sample.index, sample) for sample in kept]
    assert sorted(seen) == everything([count] * 4)
    in_order = sorted(seen, key=lambda identity: identity[0]) == sorted(seen)
    assert in_order == isinstance(buffer, Fifo)


@pytest.mark.parametrize("padding", [0, 70_000])
@pytest.mark.parametrize("many", [False, True])
def test_every_kind_of_array_arrives_intact(many, padding):
    grid = np.arange(5 * 24).reshape(5, 2, 3, 4)
    fields = {name: (grid % 7).astype(name) for name in DTYPES} | {
        "a_byte": np.arange(5, dtype=np.uint8),  # leaves all later fields unaligned
        "fortran": np.asfortranarray(grid),
        "reversed": grid[:, ::-1, :, ::2],
        "big_endian": grid.astype(">f8"),
        "empty": np.zeros((5, 0, 3)),
        "padding": np.ones((5, padding), np.uint8),
        "self": np.broadcast_to(1.5, (5, 2)),
        "température": np.linspace(0, 1, 5),
    }

    def member():
        with open_writer(rig.addresses) as out:
            if many:
                out.put_many(**fields)
            for row in range(0 if many else 5):
                out.put(**{name: array[row] for name, array in fields.items()})

    with stream(Fifo(8)) as rig:
        fed = rig.feed(member)
        sample = next(iter(rig.reader))
        [rest] = rig.reader.batches(8)
        fed.result()
    assert list(rest) == list(fields)
    for name, array in fields.items():
        for got, expected in (sample, array[0, ...]), (rest, array[1:]):
            assert got[name].dtype.name == array.dtype.name
            assert got[name].flags.c_contiguous and got[name].flags.aligned
            assert np.array_equal(got[name], expected), name


def test_tensors_go_in_and_come_out():
    torch = pytest.importorskip("torch")
    weights = torch.arange(6.0, requires_grad=True).reshape(3, 2)
    out = Writer.collect()
    out.put_many(w=weights, half=weights.bfloat16(), n=[1, 2, 3])
    assert out.samples[0]["half"].dtype == ml_dtypes.bfloat16
    [batch] = Reader.of(out.samples).batches(4, device="cpu")
    assert torch.equal(batch["w"], weights) and torch.equal(batch["half"], weights.bfloat16())
    assert batch["n"].tolist() == [1, 2, 3] and batch.index.tolist() == [0, 1, 2]


@pytest.mark.parametrize("width", [SMALL, LARGE])
def test_the_caller_may_reuse_its_arrays(width):
    def member():
        with open_writer(rig.addresses) as out:
            u = np.zeros(width)
            for _ in range(50):
                out.put(u=u)
                u += 1

    with stream(Fifo(4)) as rig:
        rig.feed(member)
        assert [set(sample["u"]) for sample in list(rig.reader)] == [{n} for n in range(50)]


def test_put_many_may_exceed_every_buffer_on_the_way():
    def member():
        with open_writer(rig.addresses) as out:
            out.put_many(n=np.zeros(0))  # no rows, so it fixes no dtype
            out.put_many(n=np.arange(50_000))
            out.put(n=50_000)

    with stream(Fifo(3000)) as rig:
        rig.feed(member)
        seen = np.concatenate([batch["n"] for batch in rig.reader.batches(1000)])
    assert np.array_equal(seen, np.arange(50_001))


def test_no_credit_before_the_reader_starts_and_none_beyond_its_capacity():
    host = RecordingHost()

    def member():
        with open_writer(rig.addresses, host=host) as out:
            put_range(out, 0, range(100))
        return threading.get_ident()

    with stream(Fifo(10)) as rig:
        fed = rig.feed(member)
        wait_until(lambda: host.blocked and host.waits >= 2, "the writer asks for credit")
        with pytest.raises(TimeoutError):
            fed.result(0.1)
        assert rig.received() == 0
        rig.reader.peek(10)
        with pytest.raises(TimeoutError):
            fed.result(0.1)
        assert rig.received() == 10 and host.blocked
        assert len(list(rig.reader)) == 100
        assert host.threads == {fed.result()}


def test_the_fast_paths_never_count_as_waiting():
    host = RecordingHost()
    with stream(Fifo(2000)) as rig:
        peeked = rig.threads.submit(rig.reader.peek, 1)
        with open_writer(rig.addresses, host=host) as out:
            put_range(out, 0, range(1000))
        peeked.result()
        assert host.waits < 30
        waits = rig.host.waits
        assert len(list(rig.reader.batches(10, steps=100))) == 100
        assert rig.host.waits == waits


def test_the_tail_of_a_burst_arrives_while_the_solver_is_busy():
    with stream(Fifo(100)) as rig, open_writer(rig.addresses) as out:
        samples = iter(rig.reader)
        for start in 0, 5:
            got = rig.threads.submit(lambda: [next(samples).index for _ in range(5)])
            put_range(out, 0, range(start, start + 5))
            assert got.result(10) == list(range(start, start + 5))


def hold_the_gil(addresses, burst, width):
    with open_writer(addresses) as out:
        put_range(out, 0, range(burst), width)
        ctypes.PyDLL(None).sleep(100)


def test_a_slow_solver_that_holds_the_gil_delivers_each_sample():
    with stream(Fifo(100)) as rig:
        rig.spawn(hold_the_gil, rig.addresses, 1, SMALL)
        assert rig.threads.submit(next, iter(rig.reader)).result(20).index == 0


def test_credit_held_by_a_writer_that_cannot_return_it_starves_nobody():
    with stream(Fifo(4)) as rig:
        rig.spawn(hold_the_gil, rig.addresses, 20, LARGE)
        samples = iter(rig.reader)
        assert [next(samples).index for _ in range(20)] == list(range(20))
        rig.feed(lambda: run_member(rig.addresses, 1, 30, LARGE))
        assert len(rig.threads.submit(list, samples).result(20)) == 30


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"u": np.zeros(5, np.float32), "t": 1}, r"'u' is float32 of shape \(5,\), but .* \(4,\)"),
        ({"u": np.zeros(4, np.float32), "t": 0.5}, "'t' is float64 .* but is int64"),
        ({"u": np.zeros(4, np.float32)}, "'t' is missing"),
        ({"u": np.zeros(4, np.float32), "t": 1, "v": 2}, "'v' is .* absent"),
    ],
)
def test_a_mismatch_fails_its_writer_and_names_the_field(fields, complaint):
    def members():
        with open_writer(rig.addresses) as out:
            put_range(out, 0, range(3))
            with pytest.raises(StreamError, match=complaint):
                out.put(**fields)
            put_range(out, 0, range(3, 5))
        with pytest.raises(StreamError, match=complaint), open_writer(rig.addresses, 1) as out:
            out.put(**fields)
        with open_writer(rig.addresses, 2) as out:
            out.put(t=0, u=np.arange(4, dtype=np.float32) + 2000)  # order is no mismatch

    with stream(Fifo(4)) as rig:
        fed = rig.feed(members)
        seen = [check(sample.member, sample.index, sample) for sample in rig.reader]
        fed.result()
    assert seen == everything([5, 0, 1])


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda out: out.put(), "1 to 256 named fields"),
        (lambda out: out.put(**{f"f{n}": 0 for n in range(257)}), "1 to 256 named fields"),
        (lambda out: out.put(**{"n" * 256: 0}), "1 to 255 bytes"),
        (lambda out: out.put(label="hot"), "'label' has dtype <U3"),
        (lambda out: out.put(params={"a": 1}), "'params' has dtype object"),
        (lambda out: out.put(u=[[1], [2, 3]]), "'u' is not a rectangular array"),
        (lambda out: out.put(u=np.ma.masked_equal([1, 2], 1)), "'u' would lose its mask"),
        (lambda out: out.put(u=np.zeros((1,) * 17)), "'u' has 17 axes"),
        (lambda out: out.put(u=np.broadcast_to(0.0, (2**28,))), "1 GiB.*'u'"),
        (lambda out: out.put_many(x=[1, 2], y=[1]), "'x' has 2, 'y' has 1"),
        (lambda out: out.put_many(x=[1, 2], y=3), "'y' has none"),
        (lambda out: out.put_many(), "no fields"),
    ],
)
def test_what_a_stream_cannot_carry_is_refused(call, complaint):
    out = Writer.collect()
    with pytest.raises(StreamError, match=complaint):
        call(out)
    out.put(good=1)
    assert out.samples == [{"good": 1}]


def test_only_rank_0_puts_and_only_during_its_task():
    with stream(Fifo(4)) as rig:
        with open_second_rank(rig) as out, pytest.raises(StreamError, match="rank 0"):
            out.put(t=0)
        with open_writer(rig.addresses) as out, pytest.raises(TypeError, match="inside its task"):
            pickle.dumps(out)
        with pytest.raises(StreamError, match="has ended"):
            out.put(t=0)
    with pytest.raises(StreamError, match="has ended"):
        next(iter(rig.reader))


def test_a_discarding_writer_refuses_what_a_real_one_would():
    out = unread_writer()
    out.put_many(t=[0, 1])
    with pytest.raises(StreamError, match="'t' is float64"):
        out.put(t=0.5)
    with pytest.raises(StreamError, match="rank 0"):
        unread_writer(rank=1, size=2).put(t=0)


def test_a_crowd_of_members_outnumbers_the_room_and_the_handshakes():
    with stream(Firo(16, threshold=4), tcp=True) as rig, ThreadPoolExecutor(200) as crowd:
        members = [crowd.submit(run_member, rig.addresses, n, 5) for n in range(200)]
        fed = rig.feed(lambda: [member.result() for member in members])
        seen = [each for batch in rig.reader.batches(8) for each in identities(batch)]
        fed.result()
    assert sorted(seen) == everything([5] * 200)


def test_the_buffer_fills_while_the_task_is_busy():
    with stream(Fifo(50)) as rig:
        rig.members([200])
        samples = iter(rig.reader)
        next(samples)
        wait_until(lambda: rig.received() == 51, "a full buffer")
        assert len(list(samples)) == 199


def test_what_could_only_hang_is_refused():
    with stream(Reservoir(10, threshold=8)) as rig:
        with pytest.raises(StreamError, match="raise the capacity to at least 11"):
            rig.reader.batches(3)
        with pytest.raises(StreamError, match="Cannot peek at 11"):
            rig.reader.peek(11)
        with pytest.raises(StreamError, match="has a Reservoir"):
            iter(rig.reader)
        rig.end()
        with pytest.raises(StreamError, match="no samples"):
            rig.reader.peek(1)
        with pytest.raises(StreamError, match="no samples"):
            next(rig.reader.batches(2, steps=3))
        assert not list(rig.reader.batches(2))


def test_peek_consumes_nothing_and_keeps_its_answer():
    with stream(Firo(20, threshold=10)) as rig:
        rig.members([50])
        first = rig.reader.peek(6)
        assert identities(first) == everything([6])
        first["u"] *= 0
        seen = [each for batch in rig.reader.batches(4) for each in identities(batch)]
        assert sorted(seen) == everything([50])
        assert identities(rig.reader.peek(6)) == everything([6])
        with pytest.raises(StreamError, match="call peek before"):
            rig.reader.peek(7)


@pytest.mark.parametrize(("buffer", "notices"), [(Fifo(16), 1), (Reservoir(16, min_uses=2), 0)])
def test_steps_outlast_the_stream(buffer, notices):
    with stream(buffer) as rig:
        fed = rig.members([10])
        rig.reader.peek(10)
        fed.result()
        batches = rig.reader.batches(4, steps=9)
        assert len(batches) == 9
        steps = [(identities(batch), rig.reader.progress) for batch in batches]
    assert [(len(ids), done) for ids, done in steps] == [(4, n / 9) for n in range(1, 10)]
    assert {each for ids, _ in steps for each in ids} == set(everything([10]))
    assert len(rig.host.notices) == notices


def test_progress_follows_uses_when_the_members_finish_at_once():
    with stream(Reservoir(400, threshold=40, min_uses=16)) as rig:
        fed = rig.members([20] * 10)
        rig.reader.peek(200)
        fed.result()
        steps = [(identities(batch), rig.reader.progress) for batch in rig.reader.batches(32)]
    assert [done for _, done in steps] == pytest.approx(np.arange(1, 101) / 100)
    assert set(Counter(each for ids, _ in steps for each in ids).values()) == {16}


def test_progress_follows_the_members_while_they_run():
    with stream(Reservoir(40, threshold=8, min_uses=4, max_uses=4)) as rig:
        rig.members([20] * 30)
        trace = [rig.reader.progress for _ in rig.reader.batches(8)]
    assert trace == sorted(trace) and len(trace) == 300
    assert trace[40:] == pytest.approx(np.arange(41, 301) / 300, abs=0.02)


def test_progress_never_falls_when_more_members_appear():
    with stream(Fifo(64)) as rig:
        rig.progress = StreamProgress(0, 2, False)
        fed = rig.threads.submit(run_member, rig.addresses, 0, 10)
        samples = iter(rig.reader)
        for _ in range(10):
            next(samples)
        fed.result()
        assert rig.reader.progress == 0.5
        rig.progress = StreamProgress(1, 10, False)
        assert rig.reader.progress == 0.5


def test_tasks_can_be_called_directly():
    out = Writer.collect()
    put_range(out, 0, range(5))
    assert [check(s.member, s.index, s) for s in Reader.of(out.samples[2:])] == everything([5])[2:]
    reader = Reader.of({"x": [n, n]} for n in range(5))
    assert reader.peek(100)["x"].shape == (5, 2)
    assert [batch["x"][:, 0].tolist() for batch in reader.batches(3)] == [[0, 1, 2], [3, 4]]
    assert reader.progress == 1
    assert not list(Reader.of([]))
    assert pickle.loads(pickle.dumps(out.samples[3])).index == 3
