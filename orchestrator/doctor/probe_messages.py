"""What the doctor tells the scouts that it starts on the nodes, and what they answer.

Orders travel in the environment and reports on standard output, so that neither needs the shared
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

VARIABLE = "RANKTIDE_DOCTOR_ORDERS"
# srun keeps the lines of different nodes apart only up to 1 KiB.
_PIECE_CHARACTERS = 700
_LINE = re.compile(r"ranktide-scout (\S+) ([+.])(.*)")

Errand = Literal["inspect", "connect", "launch", "sweep"]


class Alike(Struct):
    hostlist: str
    cpus: int
    gpus: int
    pool: int


class Orders(Struct):
    errand: Errand
    marker: str
    secret: str
    timeout_s: float
    alike: list[Alike]  # the nodes, in a form that fits a variable however many they are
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
            Node(name, alike.cpus, None, alike.gpus, alike.pool)
            for alike in self.alike
            for name in expand_hostlist(alike.hostlist)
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
        """For one connection or file, which leaves its probe the time to say what is missing."""
        return self.timeout_s / 4


class Report(Struct):
    """Every report is also a sign of life."""

    clock: float
    findings: list[Finding]
    last: bool


def pack(nodes: Sequence[Node]) -> list[Alike]:
    runs = itertools.groupby(nodes, lambda node: (node.cpus, node.gpus, node.pool))
    return [Alike(compress_hostlist(node.name for node in run), *kind) for kind, run in runs]


def encode(message: Orders | Report) -> str:
    """As ASCII. Unlike msgspec's JSON, Python's carries paths that are not UTF-8."""
    return json.dumps(msgspec.to_builtins(message))


def take_orders() -> Orders:
    return msgspec.convert(json.loads(os.environ.pop(VARIABLE)), Orders)


def report(orders: Orders, findings: Iterable[Finding] = (), last: bool = False) -> None:
    text = encode(Report(time.time(), list(findings), last))
    for start in range(0, len(text), _PIECE_CHARACTERS):
        end = start + _PIECE_CHARACTERS
        mark = "+" if end < len(text) else "."
        os.write(1, f"\nranktide-scout {orders.own_name} {mark}{text[start:end]}\n".encode())


class ReportReader:
    """Picks the reports out of whatever else a site's prolog or a library prints."""

    def __init__(self) -> None:
        self._unfinished_line = ""
        self._pieces: defaultdict[str, str] = defaultdict(str)

    def feed(self, data: bytes) -> list[tuple[str, Report]]:
        text = self._unfinished_line + data.decode(errors="replace")
        *lines, self._unfinished_line = text.split("\n")
        reports = []
        for match in filter(None, map(_LINE.search, lines)):
            node, mark, piece = match.groups()
            self._pieces[node] += piece
            if mark == ".":
                reports.append((node, msgspec.convert(json.loads(self._pieces.pop(node)), Report)))
        return reports
