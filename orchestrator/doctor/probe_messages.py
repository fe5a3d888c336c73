"""What the doctor asks of the probes that it starts on the nodes, and what they answer.

Requests travel in the environment and reports on standard output, so that neither needs the shared
folder or the network, which are under test.
"""

import itertools
import json
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec
from msgspec import Struct

from ranktide.common.launch.launcher import GangLauncher
from ranktide.common.launch.layout import Node
from ranktide.slurm.text import compress_hostlist, expand_hostlist

from .findings import Finding

REQUEST_VARIABLE = "RANKTIDE_DOCTOR_REQUEST"
# srun keeps the lines of different nodes apart only up to 1 KiB.
_PIECE_CHARACTERS = 700
_LINE = re.compile(r"ranktide-probe (\S+) ([+.])(.*)")

Action = Literal["inspect", "connect", "launch", "sweep"]


class NodeRange(Struct):
    """Consecutive nodes with the same resources."""

    hostlist: str
    cpus: int
    gpus: int
    pool: int


class ProbeRequest(Struct):
    action: Action
    marker: str
    secret: str
    timeout_s: float
    node_ranges: list[NodeRange]  # a form that fits a variable, however many the nodes are
    is_remote: bool
    gang_launcher: bytes  # pickled, and without its nodes
    cwd: str
    mpi_launcher: str | None
    interface: str | None
    trial_folder: str | None = None
    hosts: list[str] = []  # the doctor's own addresses
    port: int = 0

    @property
    def nodes(self) -> list[Node]:
        return [
            Node(name, run.cpus, None, run.gpus, run.pool)
            for run in self.node_ranges
            for name in expand_hostlist(run.hostlist)
        ]

    @property
    def launcher(self) -> GangLauncher:
        return GangLauncher.unpickle(self.gang_launcher)

    @property
    def own_name(self) -> str:
        return self.launcher.this_node()

    @property
    def own_node(self) -> Node:
        return next(node for node in self.nodes if node.name == self.own_name)

    @property
    def patience_s(self) -> float:
        """The wait for one connection or file. It leaves a probe time to say what is missing."""
        return self.timeout_s / 4


class ProbeReport(Struct):
    """Every report is also a sign of life."""

    clock: float
    findings: list[Finding]
    last: bool


def pack(nodes: Sequence[Node]) -> list[NodeRange]:
    runs = itertools.groupby(nodes, lambda node: (node.cpus, node.gpus, node.pool))
    return [NodeRange(compress_hostlist(node.name for node in run), *kind) for kind, run in runs]


def encode(message: ProbeRequest | ProbeReport) -> str:
    """As ASCII. Unlike msgspec's JSON, Python's carries paths that are not UTF-8."""
    return json.dumps(msgspec.to_builtins(message))


def take_request() -> ProbeRequest:
    return msgspec.convert(json.loads(os.environ.pop(REQUEST_VARIABLE)), ProbeRequest)


def report(request: ProbeRequest, findings: Iterable[Finding] = (), last: bool = False) -> None:
    text = encode(ProbeReport(time.time(), list(findings), last))
    for start in range(0, len(text), _PIECE_CHARACTERS):
        end = start + _PIECE_CHARACTERS
        mark = "+" if end < len(text) else "."
        os.write(1, f"\nranktide-probe {request.own_name} {mark}{text[start:end]}\n".encode())


class ReportReader:
    """Picks the reports out of whatever else a site's prolog or a library prints."""

    def __init__(self) -> None:
        self._unfinished_line = ""
        self._pieces: defaultdict[str, str] = defaultdict(str)

    def feed(self, data: bytes) -> list[tuple[str, ProbeReport]]:
        text = self._unfinished_line + data.decode(errors="replace")
        *lines, self._unfinished_line = text.split("\n")
        reports = []
        for match in filter(None, map(_LINE.search, lines)):
            node, mark, piece = match.groups()
            self._pieces[node] += piece
            if mark == ".":
                reports.append(
                    (node, msgspec.convert(json.loads(self._pieces.pop(node)), ProbeReport))
                )
        return reports
