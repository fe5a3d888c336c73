"""An agent's part of one gang: its ranks on this node and, on the first node, its launcher."""

import os
import selectors
import socket
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

from msgspec import Raw

from ranktide.common.launch.errors import PlatformError

from ..ipc.framing import frame
from ..ipc.gang_page import GangPage
from ..ipc.memfd import memory_file
from ..ipc.tickets import TicketWriter
from ..protocol import messages as p
from ..protocol.base import Message
from ..system.processes import describe_exit, gang_marker, kill_marked, tail
from .launch_command import rank_launch
from .rank_connection import RankConnection
from .rank_monitor import RankMonitor

START_LIMIT_S = 180
QUIT_GRACE_S = 2
LAST_WORDS_S = 0.3  # for a launcher to say why a rank died
EXIT_LIMIT_S = 5  # a killed process can be stuck in the kernel, on a dead file server say
HOSTAGE_LIMIT_S = 0.15
BLOCKED_AFTER_S = 1


@dataclass
class AgentContext:
    """What the agent lends to each of its gangs."""

    site: p.LaunchSettings
    node: str
    address: str
    marker: str
    selector: selectors.BaseSelector
    tell: Callable[[Message], None]


class LocalGang:
    def __init__(
        self, harbour: AgentContext, plan: p.GangPlan, predecessors: list["LocalGang"]
    ) -> None:
        self.id = plan.gang
        self.dashboard = GangPage()
        self.blobs: set[int] = set()
        self.ending = False
        self.gone = False
        self.may_leave_stragglers = plan.command and len(plan.berths) > 1
        """Slurm may start a program's rank here just after the gang was killed."""
        self._harbour = harbour
        self._plan = plan
        # They may still hold the memory and GPUs that this gang was given.
        self._predecessors = predecessors
        self._leads = plan.berths[0].node == harbour.node
        self._tickets = TicketWriter()
        self._unstarted: list[int] = []
        self._next_ticket = 1
        self._connections: list[RankConnection] = []
        self._marker = gang_marker(harbour.marker, self.id)
        alone = plan.processes == 1
        self.vitals = RankMonitor(self.id, self._marker, alone, self._connections, harbour.tell)
        self._admitted = False
        self._backlog: list[bytes] = []
        self._launcher: subprocess.Popen[bytes] | None = None
        self._launcher_output = memory_file("launcher")
        self._cause = ""
        self._born = time.monotonic()
        self._kill_at = float("inf")
        self._killed = False
        self._watched = (0, 0.0)  # the running ticket, and since when
        self._blocked_on: tuple[int, int | None] = (0, None)
        self._forgiven = (0, 0.0)  # for which ticket, and how long
        self._timed_out = False
        berth = next(berth for berth in plan.berths if berth.node == harbour.node)
        self._expected = int(self._leads) if plan.command else len(berth.cores)
        if self._leads:
            self._launch()

    def join(self, sock: socket.socket) -> None:
        selector = self._harbour.selector
        try:
            connection = RankConnection(sock, selector, self._report, self._on_rank_exit)
        except OSError as error:
            sock.close()
            self._break(f"The agent could not take in a rank: {error}. Raise `ulimit -n`.")
            return
        self._connections.append(connection)
        self._admit()

    def forward(self, data: bytes) -> None:
        if not self._admitted:
            self._backlog.append(data)
        elif not self.ending:
            for connection in self._connections:
                connection.send(data)

    def assign(self, message: p.Assign) -> None:
        if self.ending:
            return
        self._next_ticket = message.first_ticket + message.count
        if self._leads:
            self._tickets.issue(message.first_ticket, message.count)
        self.forward(frame(p.Calls(cast(Any, message.calls))))

    def recall(self) -> None:
        if tickets := self._tickets.take_back():
            self._harbour.tell(p.CallsReturned(self.id, tickets))

    def end(self, gently: bool, at_once: bool = False) -> None:
        if gently and self._admitted:
            self.forward(frame(p.Quit()))
            self._begin_ending(QUIT_GRACE_S)
        elif at_once or not self.ending:
            self._begin_ending(0)

    def forgive(self, seconds: float) -> None:
        """That time counts toward no limit."""
        ticket, earlier = self._forgiven
        running = self.dashboard.ticket
        self._forgiven = (running, seconds + (earlier if ticket == running else 0))
        self._born += seconds

    def check(self, now: float) -> None:
        """Act on whatever only time can show."""
        if not self.ending:
            self._admit()
            self.vitals.check(now)
            if self._leads:
                self._check_health(now)
        if self.ending:
            self._check_ending(now)

    def _launch(self) -> None:
        harbour = self._harbour
        try:
            launch = rank_launch(harbour.site, self._plan, harbour.marker)
            self._launcher = subprocess.Popen(
                launch.argv,
                env=launch.env,
                stdin=subprocess.DEVNULL,
                stdout=self._launcher_output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except PlatformError as error:
            harbour.tell(p.Reports(self.id, [p.Unfit(str(error))]))
        except OSError as error:
            self._break(f"The launcher could not start: {error}")
        else:
            if launch.steps:
                harbour.tell(p.Reports(self.id, [p.StepsUsed(launch.steps)]))

    def _admit(self) -> None:
        if self._admitted or self.ending or len(self._connections) < self._expected:
            return
        if not all(gang.gone for gang in self._predecessors):
            return
        harbour = self._harbour
        setup = frame(p.Setup(harbour.site, self._plan, harbour.node, harbour.address))
        self._admitted = True
        self._predecessors = []
        for connection in self._connections:
            connection.admit([self.dashboard.fd, self._tickets.fd])
        for data in (setup, *self._backlog):
            self.forward(data)
        self._backlog.clear()

    def _report(self, frames: list[bytearray]) -> None:
        self._harbour.tell(p.Reports(self.id, cast(Any, list(map(Raw, frames)))))

    def _on_rank_exit(self, connection: RankConnection) -> None:
        if not self.ending:
            self._break("", connection.rank)

    def _break(self, cause: str, rank: int | None = None) -> None:
        self._cause = cause
        self._harbour.tell(p.Broken(self.id, rank))
        self._begin_ending(LAST_WORDS_S)

    def _begin_ending(self, grace_s: float) -> None:
        self.ending = True
        self._unstarted += self._tickets.take_back()
        self._kill_at = min(self._kill_at, time.monotonic() + grace_s)

    def _check_health(self, now: float) -> None:
        dashboard, tell = self.dashboard, self._harbour.tell
        if self._launcher and self._launcher.poll() is not None:
            self._break("")
        elif not dashboard.ready and now - self._born > START_LIMIT_S:
            self._break(f"Its ranks did not come up within {START_LIMIT_S} s.")
        ticket = dashboard.ticket
        if ticket != self._watched[0]:
            self._watched = (ticket, now)
        elif ticket and now - self._watched[1] > HOSTAGE_LIMIT_S:
            self.recall()
        if not ticket or self._timed_out:
            return
        forgiven_s = self._forgiven[1] if self._forgiven[0] == ticket else 0
        if dashboard.overdue(now, forgiven_s) and dashboard.ticket == ticket:
            self._timed_out = True
            self.recall()
            tell(p.TimedOut(self.id, ticket))
        stream = dashboard.stream_awaited_before(now - BLOCKED_AFTER_S)
        told_ticket, told_stream = self._blocked_on
        if stream != (told_stream if told_ticket == ticket else None):
            self._blocked_on = (ticket, stream)
            tell(p.Blocked(self.id, ticket, stream))

    def _check_ending(self, now: float) -> None:
        launcher = self._launcher
        launcher_ended = launcher is None or launcher.poll() is not None
        ranks_ended = not any(connection.open for connection in self._connections)
        if not self._killed and (now >= self._kill_at or (launcher_ended and ranks_ended)):
            if launcher and launcher_ended and not self._cause:
                who = "Its process" if self._plan.processes == 1 else "Its launcher"
                self._cause = f"{who} {describe_exit(launcher.returncode)}."
            self._killed = True
            self._kill_at = now
            kill_marked(self._marker)
        if self._killed and (
            (launcher_ended and ranks_ended) or now > self._kill_at + EXIT_LIMIT_S
        ):
            self._finish()

    def _finish(self) -> None:
        # Summaries quote the first line, where srun's routine warnings would pass for the cause.
        ending = f"{self._cause}\n{tail(self._launcher_output)}".rstrip()
        tickets = self._unstarted, self._next_ticket
        self._harbour.tell(p.GangGone(self.id, self.dashboard.ready, *tickets, ending))
        for connection in self._connections:
            connection.close()
        self._tickets.close()
        self.dashboard.close()
        os.close(self._launcher_output)
        self.gone = True
