"""Connections from each node to the controller, and between nodes, at a run's addresses."""

import os
import socket
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import NamedTuple

import msgspec
import zmq

from ranktide.common.handshake import HandshakeError, secret_for
from ranktide.common.launch.layout import Node
from ranktide.common.sockets import Listener, authenticate, bind_tcp, receive
from ranktide.orchestrator.errors import RunError
from ranktide.orchestrator.platforms.agent_launch import controller_addresses
from ranktide.orchestrator.platforms.base import Platform
from ranktide.slurm.text import compress_hostlist
from ranktide.workers.agent.controller_link import find_route
from ranktide.workers.protocol import zmq_link
from ranktide.workers.system.machine import interface_address, ipv4_addresses

from ..findings import IF_SLOW, Check, Finding, failed, failing_nodes, from_error, passed, warning
from ..probe_launch import POLL_S, Step
from ..probe_messages import Orders, report

ALL_PAIRS_UP_TO = 32
# A link with the wrong MTU carries small packets, and a virtual one also bulk that it need not cut.
PAYLOADS_BYTES = (2**12, 2**13, 2**18)
_OTHER_INTERFACE = (
    "Name an interface that joins the nodes, as `interface` in the profile or in "
    "RANKTIDE_INTERFACE. If none works, ask the site about the link and its firewall."
)
_DIALLED = b"dialled"


class Peer(NamedTuple):
    name: str
    address: str
    port: int


def offsets(nodes: int) -> list[int]:
    """How far along the ring each node dials. A sample has both neighbours, and all distances."""
    if nodes <= ALL_PAIRS_UP_TO:
        return list(range(1, nodes)) or [0]
    return sorted({nodes - 1, *(2**power for power in range((nodes - 1).bit_length()))})


def examine(orders: Orders, platform: Platform, nodes: Sequence[Node]) -> list[Finding]:
    """In the doctor's process, which stands where the controller would."""
    try:
        bind, hosts = controller_addresses(platform)
    except RunError as error:
        return [from_error(Check.NETWORK, error, _OTHER_INTERFACE)]
    context: zmq.Context[zmq.Socket[bytes]]
    with zmq.Context() as context:
        listener, port = zmq_link.listen(context, orders.secret.encode(), bind)
        orders = msgspec.structs.replace(orders, errand="connect", hosts=hosts, port=port)
        with listener, closing(Step(orders, nodes)) as step:
            peers = _conduct(listener, step)
    findings = [finding for account in step.accounts.values() for finding in account.findings]
    for name, account in step.accounts.items():
        if not account.complete:
            text = f"its trial did not end: {account.last_words}"
            findings.append(failed(Check.NETWORK, text, f"{_OTHER_INTERFACE} {IF_SLOW}", name))
    return findings if failing_nodes(findings, Check.NETWORK) else [*findings, _summary(peers)]


def _summary(peers: Sequence[Peer]) -> Finding:
    if len(peers) == 1:
        return passed(Check.NETWORK, "one node, which reaches the controller and itself")
    count = len(peers) * len(offsets(len(peers)))
    which = "all" if len(peers) <= ALL_PAIRS_UP_TO else "a sample of"
    text = (
        f"{len(peers)} nodes reach the controller, and {which} {count} connections between them "
        f"carry data ({peers[0].name} is {peers[0].address})"
    )
    return passed(Check.NETWORK, text)


def _conduct(listener: zmq.Socket[bytes], step: Step) -> list[Peer]:
    def hear_each() -> dict[bytes, bytes]:
        """A scout that has given up says so in its last report."""
        heard: dict[bytes, bytes] = {}
        while not step.is_over() and len(heard) + given_up() < len(step.accounts):
            if listener.poll(int(POLL_S * 1000)) and (parts := zmq_link.receive(listener)):
                heard[parts[0]] = parts[1]
        step.renew_patience()
        return heard

    def given_up() -> int:
        return sum(account.complete for account in step.accounts.values())

    heard = hear_each()
    order = {name: position for position, name in enumerate(step.accounts)}
    joined = [(msgspec.json.decode(data, type=Peer), identity) for identity, data in heard.items()]
    joined.sort(key=lambda entry: order[entry[0].name])
    peers = [peer for peer, _ in joined]
    for position, (_, identity) in enumerate(joined):
        targets = [peers[(position + offset) % len(peers)] for offset in offsets(len(peers))]
        zmq_link.send(listener, msgspec.json.encode(targets), [identity])
    # Each must go on answering until all have dialled.
    hear_each()
    for identity in heard:
        zmq_link.send(listener, _DIALLED, [identity])
    while not step.is_over():
        time.sleep(POLL_S)
    return peers


def connect(orders: Orders) -> None:
    """On a node. It finds the controller, and its own address, as an agent does."""
    try:
        host, routed = find_route(orders.hosts, orders.port, orders.patience_s)
    except ConnectionError as error:
        tried = str(error).partition(" at ")[2].partition("). ")[0]
        text = f"cannot reach the controller at {tried})"
        return report(orders, [failed(Check.NETWORK, text, _OTHER_INTERFACE)])
    address = interface_address(orders.interface)
    if orders.interface and not address:
        text = f"{orders.interface} has no IPv4 address, so streams use another interface"
        remedy = f"Name one that every node has. This one has {', '.join(ipv4_addresses())}."
        report(orders, [warning(Check.NETWORK, text, remedy)])
    own = _listen(orders, address or routed)
    context: zmq.Context[zmq.Socket[bytes]]
    with zmq.Context() as context, zmq_link.client(context, orders.secret.encode()) as uplink:
        uplink.connect(f"tcp://{host}:{orders.port}")
        zmq_link.send(uplink, msgspec.json.encode(own))
        # Longer than the doctor waits for the slowest node.
        wait_ms = int(3000 * orders.timeout_s)
        if uplink.poll(wait_ms):
            report(orders, _dial_all(orders, msgspec.json.decode(uplink.recv(), type=list[Peer])))
            zmq_link.send(uplink, _DIALLED)
            uplink.poll(wait_ms)


def _listen(orders: Orders, address: str) -> Peer:
    """Echo the payloads of other nodes, for the rest of this process's life."""

    def echo(connection: socket.socket) -> None:
        with connection, suppress(OSError):
            connection.settimeout(orders.patience_s)
            for size in PAYLOADS_BYTES:
                connection.sendall(receive(connection, size))

    sock = bind_tcp(address)
    Listener([sock], _secret_of(orders, orders.own_name)).serve_in_threads("ranktide-echo", echo)
    return Peer(orders.own_name, address, sock.getsockname()[1])


def _dial_all(orders: Orders, peers: Sequence[Peer]) -> Iterator[Finding]:
    with ThreadPoolExecutor(len(peers)) as pool:
        faults = dict(zip(peers, pool.map(lambda peer: _dial(orders, peer), peers), strict=True))
    for fault in dict.fromkeys(filter(None, faults.values())):
        missed = [peer for peer in peers if faults[peer] == fault]
        names = compress_hostlist(sorted(peer.name for peer in missed))
        addresses = missed[0].address + (" and others" if missed[1:] else "")
        text = f"cannot exchange data with {names} at {addresses}: {fault}"
        yield failed(Check.NETWORK, text, _OTHER_INTERFACE, peers=names)


def _dial(orders: Orders, peer: Peer) -> str | None:
    """Exchange data with a node, and return what went wrong, if anything."""
    try:
        connection = socket.create_connection((peer.address, peer.port), orders.patience_s)
    except OSError as error:
        return error.strerror or f"no connection within {orders.patience_s:g} s"
    with connection:
        try:
            authenticate(connection, _secret_of(orders, peer.name))
        except HandshakeError:
            return "another machine answers there"
        except OSError:
            return "it connects, but gets no answer"
        try:
            for size in PAYLOADS_BYTES:
                connection.sendall(payload := os.urandom(size))
                if receive(connection, size) != payload:
                    return "data arrives changed"
        except OSError:
            return "it connects, but large packets are lost, as when the MTUs differ"
    return None


def _secret_of(orders: Orders, node: str) -> bytes:
    """Each node has its own, since an address may lead to another node than the one meant."""
    return secret_for(f"doctor on {node}", orders.secret.encode())
