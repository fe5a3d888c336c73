import socket
import time

from stream_rig import read_all, stream

from ranktide.streams import Fifo
from ranktide.streams.protocol.wire import Address
from ranktide.streams.receiving.connection import ReaderConnection

from support import wait_until


def test_a_writer_may_connect_just_as_the_task_begins_to_read(monkeypatch):
    ledger_frame, latecomers = ReaderConnection.ledger_frame, []

    def past_while_another_connects(link):
        address = Address.decode(rig.addresses[0])
        latecomers.append(socket.create_connection((address.host, address.port)))
        time.sleep(0.2)  # the receiving thread's chance to accept it
        return ledger_frame(link)

    monkeypatch.setattr(ReaderConnection, "ledger_frame", past_while_another_connects)
    with stream(Fifo(4)) as rig:
        fed = rig.members([1])
        wait_until(lambda: rig.reader._buffer.ledger.entries, "the first writer")
        assert read_all(rig) == [(0, 0)]
        fed.result()
    [latecomer] = latecomers
    latecomer.close()
