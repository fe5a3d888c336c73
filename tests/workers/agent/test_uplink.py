import socket

import zmq

from ranktide.workers.agent.controller_link import ControllerLink
from ranktide.workers.protocol import messages as p
from ranktide.workers.protocol import zmq_link

from support import wait_until

UNENCRYPTED_GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"NULL".ljust(52, b"\0")


def test_an_agent_is_not_blocked_by_another_service_on_its_controllers_port():
    """ZeroMQ gives such a peer up for good, and a DEALER with no peer waits in `send`."""
    with zmq.Context() as context, socket.create_server(("127.0.0.1", 0)) as other:
        other.settimeout(30)
        url = f"tcp://127.0.0.1:{other.getsockname()[1]}"
        uplink = ControllerLink(context, b"secret", url, patience_s=0)
        try:
            # A ZeroMQ server could answer before `connect` has returned. The client then reports
            # the drop too, but stays writable, so that `send` would have no cause to wait.
            with other.accept()[0] as connection:
                connection.sendall(UNENCRYPTED_GREETING)
                wait_until(lambda: not uplink.socket.poll(0, zmq.POLLOUT), "the refusal")
            uplink.tell(p.Heartbeat())
            uplink.flush()
            assert uplink.monitor.poll(30_000) and uplink.dropped()
            assert zmq_link.receive(uplink.socket) is None
        finally:
            uplink.close()
