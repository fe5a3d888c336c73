"""Readers and writers as checkpoint state."""

import pickle
import signal
import time
from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path
from random import Random

import numpy as np
import pytest
import xxhash
from stream_lives import CASES, COUNTS, LIVES
from stream_rig import (
    LARGE,
    PROCESSES,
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
from ranktide.streams.protocol.digest import Digest
from ranktide.streams.receiving.ledger import RestoredLedger, SampleLedger
from ranktide.streams.sending import coalescer

from support import mpi_run, wait_until


@pytest.fixture(autouse=True)
def orphans_end_at_once(monkeypatch):
    monkeypatch.setattr(coalescer, "ORPHAN_PATIENCE_S", 0)


def everything(counts):
    return {(member, index) for member, count in enumerate(counts) for index in range(count)}


def ledgered(parts):
    history = RestoredLedger.merge(parts)
    runs = [(m, 0, length) for a, b, length in history.whole.tolist() for m in range(a, b)]
    runs += [(m, *run) for m, past in history.partial.items() for run in past.finished.runs()]
    return {(member, index) for member, start, stop in runs for index in range(start, stop)}


def seen_in(batches):
    return [each for batch in batches for each in identities(batch)]


def read_all(rig):
    return [check(sample.member, sample.index, sample) for sample in rig.reader]


def parts_after(buffer, counts, samples, width=SMALL):
    with stream(buffer) as rig:
        rig.members(counts, width)
        seen = [(sample.member, sample.index) for sample in islice(rig.reader, samples)]
        return seen, [rig.reader.checkpoint_part()]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [(2, 3, 1), (3, 1, 2)])
def test_killed_readers_go_on_with_other_numbers_of_ranks(ranks, tmp_path):
    lives = []
    for life, count in enumerate(ranks):
        script = Path(__file__).with_name("stream_lives.py")
        done = mpi_run(count, script, tmp_path, str(life), timeout_s=60)
        assert (tmp_path / str(life)).exists(), done.stderr
        # Neither the launcher's exit code nor its words reliably tell of a signal.
        assert ("survived" in done.stdout) == (life == LIVES - 1), done.stderr
        lives.append(pickle.loads((tmp_path / str(life)).read_bytes()))

    for case, (buffer, _, size) in CASES.items():
        finished, progress, min_uses = set(), 0, getattr(buffer, "min_uses", 1)
        for count, life in zip(ranks, lives, strict=True):
            records = life[case]
            uses = Counter(each for record in records for each in record["seen"])
            assert uses and not finished & set(uses), case
            assert isinstance(buffer, Reservoir) or uses.total() - len(uses) < count, case
            for record in records:
                assert record["peeked"] == lives[0][case][0]["peeked"], case
                assert record["progress"][0] == progress, case
                assert record["progress"] == sorted(record["progress"]), case
                assert not size or record["progress"] == records[0]["progress"], case
                assert record["announced"] == records[0]["announced"], case
            spared = {m for run in records[0]["announced"][0] for m in range(*run)}
            assert {each for each in everything(COUNTS) if each[0] in spared} <= finished, case
            finished |= {each for each, times in uses.items() if times >= min_uses}
            assert ledgered([record["part"] for record in records]) == finished, case
            assert all(r["part"]["progress"] >= r["progress"][-1] for r in records), case
            progress = max(record["part"]["progress"] for record in records)
        assert (finished, progress) == (everything(COUNTS), 1), case


@pytest.mark.parametrize("first_seed", range(0, 400, 200))
def test_ledgers_are_exact_though_samples_arrive_while_ranks_make_their_parts(first_seed):
    for seed in range(first_seed, first_seed + 200):
        rng, finished, parts = Random(seed), set(), []
        counts = [rng.randrange(6) for _ in range(5)]
        for _ in range(3):
            ledgers = [SampleLedger() for _ in range(rng.randint(1, 3))]
            held = [[] for _ in ledgers]
            for ledger in ledgers:
                ledger.restore(RestoredLedger.merge(parts))

            def member(number, count, rng=rng, ledgers=ledgers, held=held):
                entries = []
                for ledger in ledgers:
                    yield entries.append(ledger.admit(number, 1))
                for index in range(count):
                    if not entries[0].has_any(index, index + 1):
                        rank = rng.randrange(len(ledgers))
                        entries[rank].record(index, index + 1, rng.getrandbits(64))
                        yield held[rank].append((number, index))
                for ledger, entry in zip(ledgers, entries, strict=True):
                    yield ledger.complete(entry, count)
                for ledger in ledgers:
                    yield ledger.done(number, count)

            def arrive(running, rng=rng):
                for _ in range(rng.randrange(12)):
                    next(rng.choice(running), None)

            running = [member(number, count) for number, count in enumerate(counts)]
            for _ in range(rng.randint(1, 8)):
                parts = []
                for ledger in ledgers:
                    arrive(running)
                    ledger.seal()
                for rank, ledger in enumerate(ledgers):
                    arrive(running)
                    rng.shuffle(held[rank])
                    finished.update(held[rank].pop() for _ in range(len(held[rank]) // 2))
                    owed = np.array(held[rank], np.int64).reshape(-1, 2).T
                    parts.append(ledger.part(*owed, with_restored=rank == 0))
                assert ledgered(parts) == finished, seed
                for start, stop, length in RestoredLedger.merge(parts).whole.tolist():
                    assert counts[start:stop] == [length] * (stop - start), seed


def test_a_part_stays_small_and_whole_members_are_announced():
    counts = [3] * 150
    seen, [part] = parts_after(Fifo(4), counts, 301)
    assert sum(np.size(part[key]) for key in ("sealed", "members", "taken", "owed")) < 50
    with stream(Fifo(4)) as rig:
        rig.restore([part])
        assert rig.host.announced == [[(0, 100)]]
        rig.members_left(counts)
        progress = [rig.reader.progress for _ in rig.reader.batches(1)]
        assert len(progress) == 450 - len(seen)
        # Only member 100 can have been running, so the estimate has no excuse.
        assert progress == pytest.approx([n / 450 for n in range(302, 451)], abs=0.01)
        assert len(rig.host.announced) == 1


@pytest.mark.parametrize("width", [SMALL, LARGE])
def test_members_that_connect_before_the_restore_send_only_the_rest(width):
    counts = [10, 40]
    seen, parts = parts_after(Firo(8, threshold=5), counts, 30, width)
    with stream(Firo(8, threshold=5)) as rig:
        early = [rig.threads.submit(run_member, rig.addresses, m, counts[m], width) for m in (0, 1)]
        rig.feed(lambda: [member.result() for member in early])
        wait_until(lambda: len(rig.reader._buffer.ledger.entries) == 2, "both members")
        rig.restore(parts)
        assert sorted(seen + read_all(rig)) == sorted(everything(counts))
        assert [member.result() for member in early] == [None, None]
        assert rig.received() == 20


def test_a_member_that_differs_from_its_ledgered_samples_says_so():
    _, parts = parts_after(Fifo(4), [40], 10)
    host = RecordingHost()

    def rerun():
        with open_writer(rig.addresses, attempt=2, host=host) as out:
            put_range(out, 0, [99, *range(1, 40)])

    with stream(Fifo(4)) as rig:
        rig.restore(parts)
        rig.feed(rerun)
        assert len(read_all(rig)) == 30
    assert ["differs from an earlier attempt" in text for text in host.notices] == [True]


def test_a_stream_that_is_all_in_the_ledger_gives_nothing():
    _, parts = parts_after(Fifo(4), [5, 6], None)
    with stream(Fifo(4)) as rig:
        rig.restore(parts)
        assert rig.host.announced == [[(0, 2)]]
        rig.members_left([5, 6])
        assert (list(rig.reader.batches(2)), rig.reader.progress) == ([], 1)
        with pytest.raises(StreamError, match="used up before the checkpoint"):
            next(rig.reader.batches(2, steps=3))
        with pytest.raises(StreamError, match="are gone"):
            rig.reader.peek(1)


def test_steps_go_on_to_their_total():
    parts, seen = [], []
    for done, stop in (0, 4), (4, 10), (10, 10):
        with stream(Firo(8, threshold=2)) as rig:
            batches = rig.reader.batches(3, steps=10)
            assert len(batches) == 10
            rig.restore(parts)
            assert (len(batches), rig.reader.progress) == (10 - done, done / 10)
            rig.members_left([15, 15])
            seen += seen_in(islice(batches, stop - done if stop < 10 else None))
            assert (len(batches), rig.reader.progress) == (10 - done, stop / 10)
            parts = [rig.reader.checkpoint_part()]
    assert sorted(seen) == sorted(everything([15, 15]))


def test_steps_that_outlast_the_stream_keep_samples_to_repeat():
    buffer, counts = Reservoir(8, min_uses=2), [4] * 10
    with stream(buffer) as rig:
        rig.members(counts)
        batches = rig.reader.batches(4, steps=10**6)
        wait_until(lambda: next(batches) and rig.progress.ended, "the end of the stream")
        repeated = set(seen_in(islice(batches, 100))[-200:])
        parts = [rig.reader.checkpoint_part()]
    assert ledgered(parts) == everything(counts) - repeated and len(repeated) >= 8
    with stream(buffer) as rig:
        rig.restore(parts)
        rig.members_left(counts)
        batches = rig.reader.batches(4, steps=10**6)
        wait_until(lambda: next(batches) and rig.progress.ended, "the end of the stream")
        assert set(seen_in(islice(batches, 100))) == repeated
        assert not rig.host.notices


def test_rosters_are_checked_and_carried_on():
    _, parts = parts_after(Fifo(4), [5, 20], 10)
    with stream(Fifo(4)) as rig:
        rig.host.verdict = "member 1 has changed"
        assert rig.reader.accepts_parts(parts) == "member 1 has changed"
        assert "'stream reader 9'" in rig.reader.accepts_parts([{"format": "stream reader 9"}])
        assert (rig.host.checked, rig.host.announced) == ([[b"[0, 1]"], []], [])
        rig.host.verdict = None
        rig.restore(parts)
        parts = [rig.reader.checkpoint_part()]
    with stream(Fifo(4)) as rig:
        rig.restore(parts)
        assert rig.host.checked == [[b"[0, 1]", b"[]"]]
        assert len(ledgered(parts)) == 10


@pytest.mark.parametrize(
    "use", [lambda r: next(iter(r)), lambda r: r.peek(1), lambda r: r.restore_parts([])]
)
def test_a_reader_in_use_refuses_to_restore(use):
    with stream(Fifo(4)) as rig:
        rig.members([2])
        use(rig.reader)
        for call in rig.reader.accepts_parts, rig.reader.restore_parts:
            with pytest.raises(StreamError, match="restore once, before"):
                call([])
        assert len(read_all(rig)) >= 1
        assert rig.host.announced == [[]]


def save_and_hang(addresses, width, pipe):
    with open_writer(addresses) as out:
        put_range(out, 0, range(13), width)
        pipe.send([out.checkpoint_part()])
        put_range(out, 0, range(13, 20), width)
        time.sleep(100)


@pytest.mark.parametrize("width", [SMALL, 2000, LARGE])
@pytest.mark.parametrize("odd_one", [None, 15])
def test_a_killed_writer_goes_on_from_its_index_and_digest(width, odd_one):
    ours, theirs = PROCESSES.Pipe()
    host = RecordingHost()

    def attempts():
        member = rig.spawn(save_and_hang, rig.addresses, width, theirs)
        parts = ours.recv()
        wait_until(lambda: rig.received() == 20, "the first attempt's samples")
        member.kill()
        member.join()
        assert member.exitcode == -signal.SIGKILL
        with open_writer(rig.addresses, attempt=2, host=host) as out:
            assert out.accepts_parts(parts) is None
            out.restore_parts(parts)
            put_range(out, 0, [99 if i == odd_one else i for i in range(13, 30)], width)
            with pytest.raises(StreamError, match="before the first put"):
                out.restore_parts(parts)

    with stream(Fifo(4)) as rig:
        fed = rig.feed(attempts)
        assert read_all(rig) == sorted(everything([30]))
        fed.result()
    assert len(host.notices) == bool(odd_one)


@pytest.mark.parametrize("total", [5, 12])
def test_a_writer_restores_only_as_far_as_a_restarted_reader_has_finished(total):
    saved = {}

    def first_attempt():
        with open_writer(rig.addresses) as out:
            for index in range(12):
                put_range(out, 0, [index])
                saved[index + 1] = [out.checkpoint_part()]
            raise ZeroDivisionError

    with stream(Fifo(16)) as rig:
        fed = rig.threads.submit(first_attempt)
        assert len(list(islice(rig.reader, 5))) == 5
        with suppress(ZeroDivisionError):
            fed.result()
        parts = [rig.reader.checkpoint_part()]

    def second_attempt():
        with open_writer(rig.addresses, attempt=2) as out:
            assert "neither holds sample 5 nor" in out.accepts_parts(saved[6])
            with pytest.raises(StreamError, match="neither holds"):
                out.restore_parts(saved[6])
            assert out.accepts_parts(saved[5]) is None
            out.restore_parts(saved[5])
            put_range(out, 0, range(5, total))

    with stream(Fifo(16)) as rig:
        fed = rig.feed(second_attempt)
        wait_until(lambda: rig.reader._buffer.ledger.entries, "the writer's question")
        rig.restore(parts)
        assert read_all(rig) == [(0, index) for index in range(5, total)]
        fed.result()


@pytest.mark.parametrize("record_bytes", [24, 30_000, 65_536, 70_000])
def test_digests_follow_the_specification_however_records_are_cut_or_saved(record_bytes):
    rng, per_block = Random(0), max(1, 65_536 // record_bytes)
    data = rng.randbytes(record_bytes * per_block * 4)
    digest, at = Digest(), 0
    while at < len(data):
        count = 1 if record_bytes >= 65_536 else rng.randint(1, per_block + 1)
        records = memoryview(data)[at : at + count * record_bytes]
        digest.update([records], record_bytes)
        at, expected = at + len(records), 0
        for start in range(0, at, per_block * record_bytes):
            block = data[:at][start : start + per_block * record_bytes]
            expected = xxhash.xxh3_64_intdigest(block, expected)
        restored = Digest(digest.seed, bytes(digest.tail))
        assert digest.value == restored.value == expected
        digest = restored


def test_ends_that_need_no_run():
    samples = [{"t": t} for t in range(10)]
    reader = Reader.of(samples)
    reader.peek(2)
    assert len(list(islice(reader.batches(2, steps=5), 2))) == 2
    parts = [reader.checkpoint_part()]
    assert "had 10 samples, and has 9" in Reader.of(samples[1:]).accepts_parts(parts)
    reader = Reader.of(samples)
    assert reader.accepts_parts(parts) is None
    reader.restore_parts(parts)
    assert (reader.progress, reader.peek(2)["t"].tolist()) == (0.4, [0, 1])
    assert [b["t"].tolist() for b in reader.batches(2, steps=5)] == [[4, 5], [6, 7], [8, 9]]

    collecting = Writer.collect()
    assert Writer.collect().accepts_parts([collecting.checkpoint_part()]) is None
    collecting.put_many(t=[1, 2, 3])
    parts = [collecting.checkpoint_part()]
    assert "does not have the 3 samples" in Writer.collect().accepts_parts(parts)

    dropping = unread_writer()
    dropping.restore_parts(parts)
    dropping.put(t=4)
    parts = [dropping.checkpoint_part()]
    with stream(Fifo(1)) as rig:
        with open_writer(rig.addresses) as out:
            assert "its first 4 samples to no reader" in out.accepts_parts(parts)
        with open_second_rank(rig) as out:
            assert out.accepts_parts(parts) is None
