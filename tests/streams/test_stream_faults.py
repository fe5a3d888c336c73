"""Dead writers, dead readers, and clients that should not be there."""

import os
import resource
import signal
import socket
import time
from contextlib import ExitStack, closing, nullcontext, suppress
from random import Random

import numpy as np
import pytest
from stream_rig import (
    LARGE,
    PROCESSES,
    SECRET,
    SMALL,
    RecordingHost,
    check,
    field,
    open_writer,
    put_range,
    read_all,
    run_member,
    stream,
)

from ranktide.common.net import sockets
from ranktide.common.net.handshake import ClientHandshake
from ranktide.streams import Fifo, Firo, StreamError
from ranktide.streams.errors import ReaderLost
from ranktide.streams.protocol import wire
from ranktide.streams.protocol.wire import Address, FrameKind
from ranktide.streams.schema import Schema
from ranktide.streams.sending import coalescer
from ranktide.streams.sending.connection import WriterConnection

from support import wait_until


def member_0(count):
    return [(0, index) for index in range(count)]


@pytest.mark.parametrize("tcp", [False, True])
@pytest.mark.parametrize(("width", "count"), [(SMALL, 2000), (LARGE * 16, 100)])
def test_killed_writers_enter_each_sample_once(width, count, tcp):
    rng, seen = Random(count), []
    with stream(Firo(8, threshold=3), tcp) as rig:
        samples = iter(rig.reader)
        for attempt in range(1, 6):
            member = rig.spawn(run_member, rig.addresses, 0, count, width, attempt)
            for _ in range(rng.randint(8, count // 6)):
                sample = next(samples)
                seen.append(check(sample.member, sample.index, sample))
            member.kill()
            member.join()
            assert member.exitcode == -signal.SIGKILL
        fed = rig.feed(lambda: run_member(rig.addresses, 0, count, width, attempt=6))
        seen += read_all(rig)
        fed.result()
    assert sorted(seen) == member_0(count)


def test_a_frozen_attempt_is_fenced_off():
    with stream(Fifo(8)) as rig:
        zombie = rig.spawn(run_member, rig.addresses, 0, 500)
        rig.reader.peek(8)
        os.kill(zombie.pid, signal.SIGSTOP)

        def rerun():
            with open_writer(rig.addresses, attempt=2) as out:
                put_range(out, 0, range(100))
                os.kill(zombie.pid, signal.SIGCONT)
                zombie.join()
                put_range(out, 0, range(100, 500))
            for stale in 1, 2:
                with pytest.raises(StreamError, match="superseded"):
                    run_member(rig.addresses, 0, 600, attempt=stale)

        fed = rig.feed(rerun)
        assert read_all(rig) == member_0(500)
        fed.result()
        assert zombie.exitcode == 1


@pytest.mark.parametrize("width", [SMALL, LARGE])
@pytest.mark.parametrize(
    ("rerun", "notice"),
    [
        (range(12), None),
        ([0, 1, 2, 99, *range(4, 12)], "differs from an earlier attempt within samples 0 to 7"),
        (range(5), "made 5 samples, where an earlier attempt made at least 8"),
        ([], "made 0 samples"),
    ],
)
def test_a_rerun_reports_a_difference(rerun, notice, width):
    host = RecordingHost()

    def attempts():
        with suppress(ZeroDivisionError), open_writer(rig.addresses) as out:
            put_range(out, 0, range(8), width)
            wait_until(lambda: rig.received() == 8, "the first attempt's samples")
            raise ZeroDivisionError
        with open_writer(rig.addresses, attempt=2, host=host) as out:
            put_range(out, 0, rerun, width)

    with stream(Fifo(4)) as rig:
        fed = rig.feed(attempts)
        assert read_all(rig) == member_0(max(8, len(rerun)))
        fed.result()
    assert [notice in text and "Member 0" in text for text in host.notices] == [True] * bool(notice)


def read_for_ever(addresses, tcp):
    with stream(Fifo(4), tcp) as rig:
        addresses.send(rig.addresses)
        rig.reader.peek(4)
        addresses.send("full")
        time.sleep(100)


@pytest.mark.parametrize("tcp", [False, True])
def test_a_writer_waits_to_be_ended_before_it_blames_a_dead_reader(tcp, monkeypatch):
    monkeypatch.setattr(coalescer, "ORPHAN_PATIENCE_S", 0.3)
    ours, theirs = PROCESSES.Pipe()
    host = RecordingHost()

    def member(addresses):
        with open_writer(addresses, host=host) as out:
            put_range(out, 0, range(100))

    with stream(Fifo(1)) as rig:  # only for its threads and processes
        reader = rig.spawn(read_for_ever, theirs, tcp)
        addresses = ours.recv()
        running = rig.threads.submit(member, addresses)
        assert ours.recv() == "full"
        killed_at = time.monotonic()
        reader.kill()
        with pytest.raises(StreamError, match=r"lost its reader: .*rank 0 at 127\.0\.0\.1"):
            running.result(20)
        assert time.monotonic() - killed_at >= 0.3
        reader.join()
        with pytest.raises(StreamError, match="cannot connect"):
            member(addresses)


def test_ends_leave_nothing_open_however_they_exit():
    def descriptors():
        return set(os.listdir("/proc/self/fd"))

    before = descriptors()
    with suppress(ZeroDivisionError), stream(Fifo(4)) as rig:
        peeked = rig.threads.submit(rig.reader.peek, 4)
        with open_writer(rig.addresses) as out:
            put_range(out, 0, range(20))  # the background thread blocks on the full buffer
            peeked.result()
            raise ZeroDivisionError
    assert descriptors() <= before


def test_a_buffer_that_cannot_fit_fails_the_reader(monkeypatch):
    monkeypatch.setattr(coalescer, "ORPHAN_PATIENCE_S", 0)
    monkeypatch.setattr("ranktide.streams.sending.connection.DIAL_PATIENCE_S", 1)
    with pytest.raises(StreamError, match="lower its capacity"), stream(Fifo(2**45)) as rig:
        fed = rig.threads.submit(run_member, rig.addresses, 0, 1, LARGE)
        rig.reader.peek(1)
    assert "lost its reader" in str(fed.exception(10))


def dial(address, tcp):
    address = Address.decode(address)
    if tcp:
        return socket.create_connection((address.host, address.port), 10)
    client = socket.socket(socket.AF_UNIX)
    client.connect(f"\0{address.local}")
    client.settimeout(10)
    return client


def until_closed(client):
    heard = b""
    with suppress(ConnectionResetError):
        while data := client.recv(4096):
            heard += data
    return heard


def opening(member=0, attempt=1, width=SMALL):
    schema = Schema.of({"u": field(0, 0, width), "t": np.array(0)})
    payload = wire.OPENING.pack(0, 0, 1, len(schema.encode())) + schema.encode()
    return wire.frame(FrameKind.OPEN, member, attempt, payload)


@pytest.mark.parametrize("tcp", [False, True])
def test_a_client_without_the_secret_gets_nothing_and_changes_nothing(tcp, monkeypatch):
    monkeypatch.setattr(coalescer, "ORPHAN_PATIENCE_S", 0)
    handshake = ClientHandshake(SECRET)
    greeting = handshake.greeting
    with stream(Fifo(4), tcp) as rig:
        [address] = rig.addresses
        for garbage in b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", Random(0).randbytes(5000):
            with dial(address, tcp) as client:
                client.sendall(garbage)
                assert until_closed(client) == b""

        with dial(address, tcp) as client:
            client.sendall(greeting)
            seen_before = handshake.proof(client.recv(48))
        answers = [lambda _: bytes(32), lambda challenge: challenge[16:], lambda _: seen_before]
        for answer in answers:  # a guess, the reader's own proof, and another connection's
            with dial(address, tcp) as client:
                client.sendall(greeting)
                client.sendall(answer(client.recv(48)) + opening(attempt=99, width=7))
                assert until_closed(client) == b""

        with (
            pytest.raises(StreamError, match="does not have this writer's secret"),
            open_writer(rig.addresses, secret=bytes(32)) as out,
        ):
            out.put(other=1)

        assert rig.reader._buffer.schema is None
        fed = rig.members([20])
        assert read_all(rig) == member_0(20)
        fed.result()


def test_silent_clients_are_dropped_and_hold_nobody_up(monkeypatch):
    monkeypatch.setattr(sockets, "MOST_PENDING", 5)
    with stream(Fifo(4)) as rig, ExitStack() as clients:
        silent = [clients.enter_context(dial(rig.addresses[0], True)) for _ in range(20)]
        assert until_closed(silent[14]) == b""
        rig.members([20])
        assert read_all(rig) == member_0(20)
        monkeypatch.setattr(sockets, "HANDSHAKE_LIMIT_S", 0)
        assert until_closed(silent[-1]) == b""


def test_a_writer_that_is_crowded_out_dials_again(monkeypatch):
    monkeypatch.setattr(sockets, "MOST_PENDING", 1)
    with (
        stream(Fifo(4)) as rig,
        closing(WriterConnection(0, Address.decode(rig.addresses[0]), SECRET)) as link,
    ):
        link.greet()
        first = link.connection
        with dial(rig.addresses[0], False):
            until_closed(first)
            link.prove()
            link.open(opening())
            assert link.welcome() == (0, 0, b"")
        assert link.connection is not first


def read_with_few_descriptors(pipe):
    sockets.STARVED_AFTER_S = 0.1
    with stream(Fifo(4)) as rig:
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 3,) * 2)
        pipe.send(rig.addresses[0])
        with pytest.raises(StreamError, match="ulimit -n"):
            rig.reader.peek(1)


def test_a_reader_out_of_descriptors_says_so():
    ours, theirs = PROCESSES.Pipe()
    with stream(Fifo(1)) as rig, ExitStack() as links:  # only for its processes
        reader = rig.spawn(read_with_few_descriptors, theirs)
        address = ours.recv()
        with suppress(ReaderLost):
            for member in range(50):
                links.enter_context(closing(opened(address, member)))
        reader.join(20)
        assert reader.exitcode == 0


def opened(address, member=0, width=SMALL, credit=0):
    """A connection that speaks the protocol frame by frame."""
    link = WriterConnection(0, Address.decode(address), SECRET)
    link.greet()
    link.prove()
    link.open(opening(member, width=width))
    link.welcome()
    if credit:
        link.send([link.request(credit)], nullcontext)
    while link.credit < credit:
        link.receive()
    return link


def data(member, indices, width=SMALL):
    records = [np.int64(i).tobytes() + field(member, i, width).tobytes() for i in indices]
    return wire.frame(FrameKind.DATA, indices[0], 0, b"".join(records))


@pytest.mark.parametrize("width", [SMALL, LARGE])
def test_a_writer_that_stalls_within_a_frame_loses_its_room_but_not_its_sample(width):
    with stream(Fifo(1)) as rig:
        peeked = rig.threads.submit(rig.reader.peek, 1)
        with closing(opened(rig.addresses[0], member=1, width=width, credit=1)) as stalled:
            late = data(1, [0], width)
            stalled.send([late[:-5]], nullcontext)
            run_member(rig.addresses, 0, 1, width)
            peeked.result()
            stalled.send([late[-5:]], nullcontext)
            wait_until(lambda: rig.received() == 2, "the late sample")
        rig.end()
        assert read_all(rig) == [(0, 0), (1, 0)]


@pytest.mark.parametrize(
    ("frames", "complaint"),
    [
        (data(1, [0, 1, 2]), "3 samples came on credit for 2"),
        (data(1, [0]) + data(1, [0]), "came twice"),
        (wire.frame(FrameKind.DATA, payload=bytes(25)), "whole samples"),
        (wire.HEADER.pack(FrameKind.DATA, 24 << 20, 0, 0), "whole samples"),
        (wire.HEADER.pack(FrameKind.ASK, 9, 0, 0), "malformed"),
        (wire.HEADER.pack(77, 0, 0, 0), "not expected"),
    ],
    ids=["credit", "twice", "ragged", "huge", "payload", "kind"],
)
def test_a_client_that_breaks_the_protocol_is_told_and_dropped(frames, complaint):
    with stream(Fifo(4)) as rig:
        seen = rig.threads.submit(read_all, rig)
        with closing(opened(rig.addresses[0], member=1, credit=2)) as link:
            link.send([frames], nullcontext)
            with pytest.raises(StreamError, match=complaint):
                while True:
                    link.receive()
        rig.members([20])
        assert seen.result(20)[-20:] == member_0(20)


def test_damaged_schemas_are_refused_or_valid():
    rng, refused = Random(0), 0
    for _ in range(2000):
        encoded = bytearray(opening()[wire.HEADER.size + wire.OPENING.size :])
        for _ in range(rng.randint(1, 3)):
            encoded[rng.randrange(len(encoded))] = rng.choice([0, 1, 2, 255, rng.randrange(256)])
        try:
            schema = Schema.decode(bytes(encoded))
        except StreamError:
            refused += 1
        else:
            assert schema.encode() == encoded
    assert 0 < refused < 2000
