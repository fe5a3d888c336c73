"""Members whose ranks each put a block."""

import itertools
import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from random import Random

import numpy as np
import pytest
from stream_rig import (
    LARGE,
    SECRET,
    SMALL,
    RecordingHost,
    ThreadRanks,
    field,
    identities,
    put_blocks,
    put_range,
    read_all,
    route,
    run_ranks,
    stream,
)

from ranktide.streams import Block, Fifo, Firo, StreamError, Writer
from ranktide.streams.blocks import Box, check_cover
from ranktide.streams.endpoints import writing_to
from ranktide.streams.protocol import wire
from ranktide.streams.protocol.block_layout import BlockLayout
from ranktide.streams.protocol.digest import Digest
from ranktide.streams.protocol.routes import Route
from ranktide.streams.receiving import member_session
from ranktide.streams.schema import Schema
from ranktide.streams.sending.sender import Sender

from support import wait_until


def member_0(count):
    return [(0, index) for index in range(count)]


def tiles(rng, shape, count):
    """Cut a box at random into `count` boxes, of which some may be empty."""
    boxes = [Box((0,) * len(shape), shape)]
    while len(boxes) < count:
        offset, extent = boxes.pop(rng.randrange(len(boxes)))
        axis = rng.randrange(len(shape))
        cut = rng.randint(0, extent[axis])
        step = np.eye(len(shape), dtype=int)[axis]
        boxes.append(Box(offset, tuple((extent + step * (cut - extent[axis])).tolist())))
        boxes.append(
            Box(*(tuple((a + s * cut).tolist()) for a, s in ((offset, step), (extent, -step))))
        )
    rng.shuffle(boxes)
    return boxes


@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize(("shape", "size"), [((5,), 1), ((3, 7), 5), ((20, 30, 17), 3)])
def test_blocks_that_move_and_may_be_empty_make_whole_samples(shape, size, atomic, tmp_path):
    rng = Random(size)
    u = np.random.default_rng(0).random((12, *shape))
    cuts = [tiles(rng, shape, size) for _ in range(4)]

    def work(out, rank):
        for first, boxes in zip(range(0, 12, 3), cuts, strict=True):
            offset, part = boxes[rank].offset, u[(slice(None), *boxes[rank].slices)]
            out.put(
                u=Block(np.asfortranarray(part[first]), offset, shape),
                hot=Block(part[first] > 0.5, offset, shape),
                t=first + 100 * rank,
            )
            rows = slice(first + 1, first + 3)
            out.put_many(
                t=np.arange(12)[rows],
                hot=Block(part[rows] > 0.5, offset, shape),
                u=Block(part[rows], offset, shape),
            )

    with stream(Fifo(2), tcp=size == 3) as rig:
        folder = tmp_path if atomic else None
        fed = rig.feed(lambda: run_ranks(size, [route(rig)], work, spool_folder=folder))
        samples = list(rig.reader)
        assert fed.result() == [None] * size
    assert [(sample.index, sample["t"]) for sample in samples] == [(n, n) for n in range(12)]
    assert np.array_equal([sample["u"] for sample in samples], u)
    assert np.array_equal([sample["hot"] for sample in samples], u > 0.5)


def test_the_cover_check_agrees_with_painting():
    rng, verdicts = Random(0), set()
    for _ in range(300):
        shape = tuple(rng.randint(1, 4) for _ in range(rng.randint(1, 3)))
        boxes = tiles(rng, shape, 4)
        boxes[0] = rng.choice([boxes[0], boxes[1], tiles(rng, shape, 4)[0]])
        painted = np.zeros(shape, int)
        for box in boxes:
            painted[box.slices] += 1
        verdict = "overlap" if painted.max() > 1 else "gap" if painted.min() == 0 else None
        with pytest.raises(StreamError, match=verdict) if verdict else nullcontext():
            check_cover("u", dict(enumerate(boxes)), shape)
        verdicts.add(verdict)
    assert len(verdicts) == 3


def halves(second):
    def work(out, rank):
        out.put(**(second if rank else {"u": Block(np.ones(2), 0, 4)}))

    return work


def counts(*numbers):
    return lambda out, rank: put_blocks(out, 0, range(numbers[rank]), rank, len(numbers))


def whole_on_rank_0(out, rank):
    for _ in range(20):
        out.put(u=Block(np.ones(2), 2, 4) if rank else np.ones(4))


@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize(
    ("work", "entered", "complaint"),
    [
        (halves({"u": Block(np.ones(1), 3, 4)}), 0, "'u' leave a gap: they hold 3 of the 4"),
        (halves({"u": Block(np.ones(2), 1, 4)}), 0, "'u' overlap: rank 0 put [0:2], and rank 1"),
        (halves({"u": Block(np.ones(2), 2, 5)}), 0, "'u' is a block of float64 of shape (4,) on"),
        (halves({"u": Block([1, 1], 2, 4)}), 0, "but a block of int64 of shape (4,) on rank 1"),
        (halves({"v": Block(np.ones(2), 2, 4)}), 0, "but missing on rank 1"),
        (whole_on_rank_0, None, "'u' is a whole float64 of shape (4,) on rank 0"),
        (counts(3, 2), 2, "Rank 0 put more blocks of 'u' than rank 1, which ended after 2"),
        (counts(2, 3), 2, "Rank 1 put more blocks of 'u' than rank 0, which ended after 2"),
        (counts(3, 0), 0, "than rank 1, which ended after 0"),
        (counts(0, 3), 0, "than rank 0, which ended after 0"),
    ],
)
def test_ranks_that_do_not_fit_together_are_told_how(work, entered, complaint, atomic, tmp_path):
    with stream(Fifo(8)) as rig:
        folder = tmp_path if atomic else None
        fed = rig.feed(lambda: run_ranks(2, [route(rig)], work, spool_folder=folder))
        seen = list(rig.reader)
        errors = [error for error in fed.result() if isinstance(error, StreamError)]
    assert errors and all(complaint in str(error) for error in errors)
    if atomic:
        assert not seen
    elif entered is not None:
        assert len(seen) <= entered


@pytest.mark.parametrize(
    ("block", "complaint"),
    [
        (lambda: Block(np.ones(3), 0, 4), "'u' leave a gap"),
        (lambda: Block(np.ones(4), 1, 4), r"\[1:5\] of field 'u' lies outside"),
        (lambda: Block(np.ones(4), -1, 4), "'u' lies outside"),
        (lambda: Block(np.ones(4), 0, -4), "'u' cannot have the shape"),
        (lambda: Block(np.ones((2, 2)), 0, (2, 2)), "'u' has shape .* same number of axes"),
        (lambda: Block(np.ones(4), 8 / 2, 4), "offset is a whole number"),
        (lambda: Block(np.ones(4), 0, 2**40), "1 GiB.*'u'"),
    ],
)
def test_a_lone_rank_checks_its_own_blocks(block, complaint):
    out = Writer.collect()
    with pytest.raises(StreamError, match=complaint):
        out.put(u=block())
    out.put(u=Block([[1, 2]], np.zeros(2, int), [1, 2]))
    out.put(u=[[3, 4]])
    assert [sample["u"].tolist() for sample in out.samples] == [[[1, 2]], [[3, 4]]]


def test_a_block_is_refused_even_if_rank_0_has_sent_its_sample_whole():
    def work(out, rank):
        if rank:
            wait_until(rig.received, "rank 0's sample")
        out.put(u=Block(np.ones(2), 2, 4) if rank else np.ones(4))

    with stream(Fifo(4)) as rig:
        fed = rig.feed(lambda: run_ranks(2, [route(rig)], work))
        assert len(list(rig.reader)) == 1
        assert "'u' is a whole float64" in str(fed.result()[1])


@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize("many", [False, True])
def test_ranks_that_catch_a_refusal_cannot_mix_samples(many, atomic, tmp_path):
    def work(out, rank):
        for t in range(6):
            value = np.nan if t == 1 + 2 * rank else float(t)
            with suppress(StreamError):
                if many:
                    out.put_many(u=Block([[value]], rank, 2))
                else:
                    out.put(u=Block([value], rank, 2))

    with stream(Fifo(8)) as rig, pytest.MonkeyPatch.context() as patch:
        patch.setattr(member_session, "HANG_UP_GRACE_S", 0.2)
        options = {"finite": True, "spool_folder": tmp_path if atomic else None}
        fed = rig.feed(lambda: run_ranks(2, [route(rig)], work, **options))
        assert [sample["u"].tolist() for sample in rig.reader] in ([], [[0, 0]])
        assert all(fed.result())
    assert re.search("blocks of sample 1, .* is nan", str(fed.result()[0]))


def test_rank_0_may_put_alone_and_ranks_with_no_reader_may_put_blocks():
    def alone(out, rank):
        put_range(out, 0, range(0 if rank else 50))

    with stream(Fifo(4)) as rig:
        fed = rig.feed(lambda: run_ranks(3, [route(rig)], alone))
        assert read_all(rig) == member_0(50)
        assert fed.result() == [None] * 3
    assert run_ranks(2, [], counts(3, 3)) == [None] * 2


def test_many_members_share_one_place_at_each_of_two_readers():
    def member(number):
        routes = [route(first, number), route(second, number)]
        return run_ranks(
            3, routes, lambda out, rank: put_blocks(out, number, range(6), rank, 3, LARGE)
        )

    with stream(Fifo(1)) as first, stream(Fifo(1)) as second, ThreadPoolExecutor(8) as members:
        fed = first.feed(lambda: list(members.map(member, range(8))))
        fed.add_done_callback(lambda _: second.end())
        kept = second.threads.submit(read_all, second)
        everything = list(itertools.product(range(8), range(6)))
        assert sorted(read_all(first)) == sorted(kept.result()) == everything
        assert fed.result() == [[None] * 3] * 8


def test_a_member_with_a_late_rank_holds_no_room_and_its_clock_runs():
    released, host = threading.Event(), RecordingHost()

    def late(out, rank):
        put_blocks(out, 1, [0], rank, 2)
        if rank:
            released.wait()
        put_blocks(out, 1, [1], rank, 2)

    with stream(Fifo(1)) as rig:
        samples = iter(rig.reader)
        waiting = rig.feed(lambda: run_ranks(2, [route(rig, 1)], late, host))
        assert next(samples).member == 1
        prompt = rig.threads.submit(run_ranks, 2, [route(rig)], counts(20, 20))
        assert [next(samples).member for _ in range(20)] == [0] * 20
        assert prompt.result() == [None] * 2
        wait_until(lambda: not host.blocked, "rank 0 to be waiting for rank 1 alone")
        released.set()
        assert [(sample.member, sample.index) for sample in samples] == [(1, 1)]
        assert waiting.result() == [None] * 2


@pytest.mark.parametrize("leaves", [False, True])
def test_a_rank_that_never_puts_is_named_in_the_end(leaves, monkeypatch):
    over = threading.Event()

    def work(out, rank):
        put_blocks(out, 0, [0], rank, 2)
        if rank == 0:
            try:
                put_blocks(out, 0, [1], rank, 2)
            finally:
                over.set()
        wait_until(lambda: rig.received() == 1, "the first sample")
        monkeypatch.setattr(member_session, "HANG_UP_GRACE_S" if leaves else "RANK_PATIENCE_S", 0)
        if not leaves:
            over.wait()
        raise ZeroDivisionError

    with stream(Fifo(4)) as rig:
        fed = rig.feed(lambda: run_ranks(2, [route(rig)], work))
        assert read_all(rig) == member_0(1)
        error = str(fed.result()[0])
    assert "'u'" in error
    assert ("Rank 1 left without closing" if leaves else "Rank 1 has not put") in error


def one_rank(addresses, attempt, rank, size, count, width):
    routes, ranks = [Route(addresses, SECRET, 0, attempt)], ThreadRanks(rank, size)
    with writing_to("The member", routes, ranks, RecordingHost()) as (out, _):
        put_blocks(out, 0, range(count), rank, size, width)


@pytest.mark.parametrize("width", [SMALL, LARGE * 16])
def test_killed_ranks_enter_each_sample_once_on_any_number_of_ranks(width):
    rng, seen, count = Random(width), [], 80
    with stream(Firo(4, threshold=1)) as rig:
        batches = iter(rig.reader.batches(1))
        for attempt, size in enumerate([2, 3, 2, 3], 1):
            ranks = [
                rig.spawn(one_rank, rig.addresses, attempt, rank, size, count, width)
                for rank in range(size)
            ]
            for _ in range(rng.randint(6, 12)):
                seen += identities(next(batches))
            rng.shuffle(ranks)
            for rank in ranks:
                os.kill(rank.pid, signal.SIGKILL)
            for rank in ranks:
                rank.join()
                assert rank.exitcode == -signal.SIGKILL
        fed = rig.feed(
            lambda: run_ranks(
                4,
                [route(rig, attempt=5)],
                lambda out, rank: put_blocks(out, 0, range(count), rank, 4, width),
            )
        )
        seen += [each for batch in batches for each in identities(batch)]
        assert fed.result() == [None] * 4
    assert sorted(seen) == member_0(count)


def test_a_half_sent_sample_is_dropped_and_its_room_returned():
    def first_attempt():
        schema = Schema.of({"t": np.array(0), "u": field(0, 0, LARGE)})
        to = Route(rig.addresses, SECRET, 0, 1)
        leader, other = (Sender(to, 0, rank, 2, 0, Digest()) for rank in (0, 1))
        with closing(leader), closing(other):
            leader.open(BlockLayout(schema, {"u": Box((0,), (0,))}), nullcontext)
            only_u = Schema([schema.fields["u"]])
            other.open(BlockLayout(only_u, {"u": Box((0,), (LARGE,))}), nullcontext)
            [link] = other._links
            link.send([wire.frame(wire.FrameKind.OFFER, 0)], nullcontext)
            leader.send_blocks([memoryview(bytes(8))], nullcontext)
            while link.pulled is None:
                link.receive()
            link.send(
                [wire.frame(wire.FrameKind.BLOCK, payload=bytes(4 * LARGE))[:-9]], nullcontext
            )

    def attempts():
        first_attempt()
        return run_ranks(
            2,
            [route(rig, attempt=2)],
            lambda out, rank: put_blocks(out, 0, range(3), rank, 2, LARGE),
        )

    with stream(Fifo(1)) as rig:
        fed = rig.feed(attempts)
        assert read_all(rig) == member_0(3)
        assert fed.result() == [None] * 2
        assert rig.reader._buffer.reserve()


@pytest.mark.parametrize(("size", "odd_one"), [(2, None), (2, (0, 6)), (2, (1, 6)), (3, None)])
def test_ranks_go_on_from_a_checkpoint(size, odd_one):
    parts, host = [None] * 2, RecordingHost()

    def save_and_fail(out, rank):
        put_blocks(out, 0, range(5), rank, 2)
        parts[rank] = out.checkpoint_part()
        put_blocks(out, 0, range(5, 8), rank, 2)
        wait_until(lambda: rig.received() == 8, "the first attempt's samples")
        raise ZeroDivisionError

    def go_on(out, rank):
        out.restore_parts(parts)
        for index in range(5, 12):
            put_blocks(out, 9 if (rank, index) == odd_one else 0, [index], rank, size)

    def attempts():
        run_ranks(2, [route(rig)], save_and_fail)
        return run_ranks(size, [route(rig, attempt=2)], go_on, host)

    with stream(Fifo(4)) as rig:
        fed = rig.feed(attempts)
        assert read_all(rig) == member_0(12)
        assert fed.result() == [None] * size
    # Rank 0's digest covers its own blocks, so they differ on another number of ranks too.
    assert bool(host.notices) == (odd_one is not None or size != 2)
    assert all("unless it only splits them" in notice for notice in host.notices)
