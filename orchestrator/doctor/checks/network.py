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

from ranktide.common.launch.layout import Node
from ranktide.common.net.handshake import HandshakeError, secret_for
from ranktide.common.net.sockets import Listener, authenticate, bind_tcp, receive
from ranktide.orchestrator.errors import RunError
from ranktide.orchestrator.platforms.agent_launch import controller_addresses
from ranktide.orchestrator.platforms.base import Platform
from ranktide.slurm.text import compress_hostlist
from ranktide.workers.agent.controller_link import find_route
from ranktide.workers.protocol import zmq_link
from ranktide.workers.system.machine import interface_address, ipv4_addresses

from ..findings import IF_SLOW, Check, Finding, failed, failing_nodes, from_error, passed, warning
from ..probe_launch import POLL_S, ProbeStep
from ..probe_messages import ProbeRequest, report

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


def check(request: ProbeRequest, platform: Platform, nodes: Sequence[Node]) -> list[Finding]:
    """Runs in the doctor's process, which plays the controller."""
    try:
        bind, hosts = controller_addresses(platform)
    except RunError as error:
        return [from_error(Check.NETWORK, error, _OTHER_INTERFACE)]
    context: zmq.Context[zmq.Socket[bytes]]
    with zmq.Context() as context:
        listener, port = zmq_link.listen(context, request.secret.encode(), bind)
        request = msgspec.structs.replace(request, action="connect", hosts=hosts, port=port)
        with listener, closing(ProbeStep(request, nodes)) as step:
            peers = _introduce_peers(listener, step)
    findings = [finding for result in step.results.values() for finding in result.findings]
    for name, result in step.results.items():
        if not result.complete:
            text = f"its trial did not end: {result.exit_report}"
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


def _introduce_peers(listener: zmq.Socket[bytes], step: ProbeStep) -> list[Peer]:
    def hear_each() -> dict[bytes, bytes]:
        """Take one message from each probe but those that have given up, and so are complete."""
        heard: dict[bytes, bytes] = {}
        results = step.results.values()
        while not step.is_over() and len(heard) < sum(not result.complete for result in results):
            if listener.poll(int(POLL_S * 1000)) and (parts := zmq_link.receive(listener)):
                heard[parts[0]] = parts[1]
        step.restart_timeout()
        return heard

    heard = hear_each()
    order = {name: position for position, name in enumerate(step.results)}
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


def connect(request: ProbeRequest) -> None:
    """Runs on a node, and finds the controller, and its own address, as an agent does."""
    try:
        host, routed = find_route(request.hosts, request.port, request.patience_s)
    except ConnectionError as error:
        tried = str(error).partition(" at ")[2].partition("). ")[0]
        text = f"cannot reach the controller at {tried})"
        return report(request, [failed(Check.NETWORK, text, _OTHER_INTERFACE)])
    address = interface_address(request.interface)
    if request.interface and not address:
        text = f"{request.interface} has no IPv4 address, so streams use another interface"
        remedy = f"Name one that every node has. This one has {', '.join(ipv4_addresses())}."
        report(request, [warning(Check.NETWORK, text, remedy)])
    own = _listen(request, address or routed)
    context: zmq.Context[zmq.Socket[bytes]]
    with zmq.Context() as context, zmq_link.client(context, request.secret.encode()) as uplink:
        uplink.connect(f"tcp://{host}:{request.port}")
        zmq_link.send(uplink, msgspec.json.encode(own))
        # Longer than the doctor waits for the slowest node.
        wait_ms = int(3000 * request.timeout_s)
        if uplink.poll(wait_ms):
            report(request, _dial_all(request, msgspec.json.decode(uplink.recv(), type=list[Peer])))
            zmq_link.send(uplink, _DIALLED)
            uplink.poll(wait_ms)


def _listen(request: ProbeRequest, address: str) -> Peer:
    """Echo the payloads of other nodes, for the rest of this process's life."""

    def echo(connection: socket.socket) -> None:
        with connection, suppress(OSError):
            connection.settimeout(request.patience_s)
            for size in PAYLOADS_BYTES:
                connection.sendall(receive(connection, size))

    sock = bind_tcp(address)
    Listener([sock], _secret_of(request, request.own_name)).serve_in_threads("ranktide-echo", echo)
    return Peer(request.own_name, address, sock.getsockname()[1])


def _dial_all(request: ProbeRequest, peers: Sequence[Peer]) -> Iterator[Finding]:
    with ThreadPoolExecutor(len(peers)) as pool:
        faults = dict(zip(peers, pool.map(lambda peer: _dial(request, peer), peers), strict=True))
    for fault in dict.fromkeys(filter(None, faults.values())):
        missed = [peer for peer in peers if faults[peer] == fault]
        names = compress_hostlist(sorted(peer.name for peer in missed))
        addresses = missed[0].address + (" and others" if missed[1:] else "")
        text = f"cannot exchange data with {names} at {addresses}: {fault}"
        yield failed(Check.NETWORK, text, _OTHER_INTERFACE, peers=names)


def _dial(request: ProbeRequest, peer: Peer) -> str | None:
    """Exchange data with a node, and return what went wrong, if anything."""
    try:
        connection = socket.create_connection((peer.address, peer.port), request.patience_s)
    except OSError as error:
        return error.strerror or f"no connection within {request.patience_s:g} s"
    with connection:
        try:
            authenticate(connection, _secret_of(request, peer.name))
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


def _secret_of(request: ProbeRequest, node: str) -> bytes:
    """Each node has its own, since an address may lead to another node than the one meant."""
    return secret_for(f"doctor on {node}", request.secret.encode())
