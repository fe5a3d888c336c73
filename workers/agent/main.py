"""The node agent: starts and ends this node's ranks, and vouches for the node.

It runs no user code, so it keeps answering whatever a task does.
"""

import errno
import os
import selectors
import signal
import socket
import sys
import time
from collections import deque
from pathlib import Path

import msgspec
import zmq

from ranktide.checkpoints.memory.housekeeping import OWNER_VARIABLE, free_memory
from ranktide.common.launch.launcher import GangLauncher
from ranktide.common.run_folder import RunFolder

from ..checkpoint_memory.cleanup import free_what_others_left
from ..checkpoint_memory.server import MemoryServer
from ..ipc.framing import frame
from ..ipc.rank_socket import RankListener
from ..protocol import messages as p
from ..protocol import stream_messages as sm
from ..protocol import watchdog_messages as wm
from ..standby.pool import StandbyPool
from ..system.machine import interface_address, memory_mb, raise_open_files_limit, visible_gpus
from ..system.mpich_shm import SegmentSweeper, free_abandoned_segments
from ..system.processes import gang_marker, kill_marked
from .controller_link import ControllerLink, find_route
from .failover import LeaseWatch
from .gang import AgentContext, LocalGang

CHECK_EVERY_S = 0.05
HASTY_CHECK_EVERY_S = 0.005  # while a gang is ending, and others may wait for its slots
GATHER_S = 0.004
DEEP_PREFETCH = 32
SECOND_SWEEP_AFTER_S = 3
SUSPENDED_AFTER_S = 2  # so long a gap between checks means that Slurm suspended the job


class Agent:
    def __init__(self, folder: RunFolder, orders: p.AgentSettings) -> None:
        self._folder, self._orders = folder, orders
        self._secret = folder.secret.read_bytes()
        self._launcher = GangLauncher.unpickle(orders.launcher)
        self._node = self._launcher.this_node()
        self._lease = LeaseWatch(folder, self._launcher, orders)
        host, own_address = self._find_controller()
        self._url = f"tcp://{host}:{orders.port}"
        self._address = interface_address(orders.interface) or own_address
        self._chunks = (
            MemoryServer(self._address, self._secret, folder.checkpoints)
            if orders.is_remote
            else None
        )
        self._selector = selectors.EpollSelector()
        self._listener = RankListener(orders.marker, self._secret, self._selector, self._on_rank)
        self._standbys = StandbyPool(orders, self._secret, self._selector)
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._harbour: AgentContext | None = None
        self._gangs: dict[int, LocalGang] = {}
        self._blobs: dict[int, bytes] = {}
        self._early: dict[int, list[socket.socket]] = {}
        self._second_sweeps: deque[tuple[float, int]] = deque()
        self._segments = SegmentSweeper()
        self._newest_gang = 0
        self._running = True
        self._signal = 0
        self._stopping = False
        self._last_check = time.monotonic()
        self._gather_until = 0.0
        self._connect()

    def serve(self) -> None:
        for number in (signal.SIGTERM, self._orders.warning_signal):
            signal.signal(number, self._on_signal)
        next_check = next_heartbeat = 0.0
        while self._running:
            self._wait(max(0.0, min(next_check, next_heartbeat) - time.monotonic()))
            now = time.monotonic()
            hasty = any(gang.ending for gang in self._gangs.values())
            if hasty or now >= next_check:
                self._check(now)
                next_check = now + (HASTY_CHECK_EVERY_S if hasty else CHECK_EVERY_S)
            if now >= next_heartbeat:
                self._beat()
                next_heartbeat = now + self._orders.heartbeat_s
            self._uplink.flush()
            if now < self._gather_until:
                # Waking for each result of a very short task would cost more than the task.
                time.sleep(GATHER_S)
        self._end_gangs(gently=True)
        # After a local controller was killed, a resume can still use it.
        if not self._is_orphan():
            free_memory(self._folder.checkpoints)

    def _find_controller(self) -> tuple[str, str]:
        orders = self._orders
        try:
            return find_route(orders.hosts, orders.port, 2 * orders.node_timeout_s)
        except ConnectionError:
            if orders.is_remote:
                # If its node was lost while we started, no other agent may be left to act.
                self._lease.outwait(orders.heartbeat_s)
            raise

    def _connect(self) -> None:
        patience_s = self._orders.node_timeout_s if self._orders.is_remote else 0
        self._uplink = ControllerLink(self._context, self._secret, self._url, patience_s)
        cores, step = sorted(os.sched_getaffinity(0)), self._launcher.this_step()
        hello = p.Hello(self._node, cores, visible_gpus(), memory_mb(), step)
        hello.chunk_address = self._chunks.address if self._chunks else None
        self._uplink.tell(hello)
        self._poller = zmq.Poller()
        for source in (self._uplink.socket, self._uplink.monitor, self._selector.fileno()):
            self._poller.register(source, zmq.POLLIN)

    def _rejoin(self) -> None:
        self._end_gangs(gently=False)
        self._blobs.clear()
        self._harbour = None
        self._uplink.close()
        self._connect()

    def _wait(self, timeout_s: float) -> None:
        ready = dict(self._poller.poll(int(timeout_s * 1000) + 1))
        if self._signal and not self._stopping:
            # Before any word of ranks that the same signal killed.
            self._uplink.tell(p.Stopping(warning=self._signal != signal.SIGTERM))
            self._stop()
        if self._selector.fileno() in ready:
            self._serve_ranks(0)
        uplink = self._uplink
        if uplink.socket in ready:
            for message in uplink.received():
                self._handle(message)
                if self._uplink is not uplink:
                    return
        if self._running and uplink.monitor in ready and uplink.dropped():
            self._rejoin()

    def _serve_ranks(self, timeout_s: float) -> None:
        for key, events in self._selector.select(timeout_s):
            key.data(events)

    def _handle(self, message: p.ToAgent) -> None:
        match message:
            case p.Assign(gang=number) if gang := self._gangs.get(number):
                for blob in message.blobs:
                    if blob not in gang.blobs:
                        gang.blobs.add(blob)
                        gang.forward(self._blobs[blob])
                gang.assign(message)
                if message.count >= DEEP_PREFETCH:
                    self._gather_until = time.monotonic() + 0.02
            case p.BlobData():
                self._blobs[message.id] = frame(message)
            case p.Forget(blobs):
                for blob in blobs:
                    self._blobs.pop(blob, None)
                for gang in self._gangs.values():
                    if held := gang.blobs.intersection(blobs):
                        gang.blobs -= held
                        gang.forward(frame(p.Forget(list(held))))
            case sm.StreamSupply() | sm.KeeperCommands() if gang := self._gangs.get(message.gang):
                gang.forward(frame(message))
            case p.Recall(number) if gang := self._gangs.get(number):
                gang.recall()
            case p.EndGang(number, gently, at_once) if gang := self._gangs.get(number):
                gang.end(gently, at_once)
            case wm.Examine(number) if gang := self._gangs.get(number):
                gang.vitals.examine(time.monotonic())
            case wm.Prepare():
                self._standbys.prepare(message)
            case p.StartGang(plan):
                self._start_gang(plan)
            case p.Welcome(site):
                marker, tell = self._orders.marker, self._uplink.tell
                self._harbour = AgentContext(
                    site, self._node, self._address, marker, self._selector, tell
                )
                self._lease.reset()
            case p.Stopping():
                self._stop()
            case p.FreeCheckpoints(directory):
                free_memory(os.fsdecode(directory))
            case p.Rejoin():
                self._rejoin()
            case p.Shutdown():
                self._running = False

    def _start_gang(self, plan: p.GangPlan) -> None:
        assert self._harbour is not None
        ending = [gang for gang in self._gangs.values() if gang.ending]
        gang = self._gangs[plan.gang] = LocalGang(self._harbour, plan, ending)
        self._newest_gang = plan.gang
        for sock in self._early.pop(plan.gang, ()):
            gang.join(sock)

    def _on_rank(self, number: int, sock: socket.socket) -> None:
        if number > self._newest_gang:
            # Another node's launcher was quicker than the controller's word to us.
            self._early.setdefault(number, []).append(sock)
        elif (gang := self._gangs.get(number)) and not gang.ending:
            gang.join(sock)
        else:
            sock.close()

    def _check(self, now: float) -> None:
        gap_s, self._last_check = now - self._last_check, now
        for gang in list(self._gangs.values()):
            if gap_s > SUSPENDED_AFTER_S:
                gang.forgive(gap_s)
            gang.check(now)
            if gang.gone:
                del self._gangs[gang.id]
                self._segments.note_ending(now)
                if gang.may_leave_stragglers:
                    self._second_sweeps.append((now + SECOND_SWEEP_AFTER_S, gang.id))
        while self._second_sweeps and self._second_sweeps[0][0] < now:
            kill_marked(gang_marker(self._orders.marker, self._second_sweeps.popleft()[1]))
        self._segments.check(now)
        self._listener.serve()
        self._standbys.listener.serve()
        if self._is_orphan():
            self._running = False

    def _is_orphan(self) -> bool:
        return not self._orders.is_remote and os.getppid() != self._orders.controller_pid

    def _beat(self) -> None:
        if self._harbour is not None:
            self._uplink.tell(p.Heartbeat())
        elif self._orders.is_remote and self._lease.run_is_over():
            self._running = False

    def _on_signal(self, number: int, _: object) -> None:
        self._signal = number

    def _stop(self) -> None:
        self._stopping = True
        for gang in self._gangs.values():
            gang.dashboard.mark_stopping()
            gang.recall()

    def _end_gangs(self, gently: bool) -> None:
        for gang in self._gangs.values():
            gang.end(gently and not gang.dashboard.ticket)
        for sockets in self._early.values():
            for sock in sockets:
                sock.close()
        self._early.clear()
        while self._gangs:
            self._check(time.monotonic())
            self._serve_ranks(HASTY_CHECK_EVERY_S)


def main() -> None:
    folder = RunFolder(Path(sys.argv[1]), int(sys.argv[2]))
    orders = msgspec.json.decode(folder.agent_orders.read_bytes(), type=p.AgentSettings)
    raise_open_files_limit()
    # Dask needs its workers to hash alike, and ranks and attempts then agree on the order of a set.
    os.environ.setdefault("PYTHONHASHSEED", "1")
    # Whatever is meant for a job's programs reaches every step.
    for warning in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(warning, lambda *_: None)
    if not orders.is_remote:
        os.environ[OWNER_VARIABLE] = str(orders.controller_pid)
    free_what_others_left(folder, in_job=orders.is_remote)
    try:
        agent = Agent(folder, orders)
    except ConnectionError as error:
        sys.exit(str(error))
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            sys.exit(f"{socket.gethostname()} still has its agent, and needs no replacement.")
        raise
    kill_marked(orders.marker)  # whatever a killed predecessor has left
    try:
        agent.serve()
    finally:
        kill_marked(orders.marker)
        free_abandoned_segments()


if __name__ == "__main__":
    main()
