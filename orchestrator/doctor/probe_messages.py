"""What the doctor asks of the probes that it starts on the nodes, and what they answer.

Requests travel in the environment and reports on standard output, so that neither needs the shared
folder or the network, which are under test.
"""

import base64
import json
import os
import pickle
import re
import time
import zlib
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal, cast

import msgspec
from msgspec import Struct

from ranktide.common.launch.launcher import GangLauncher
from ranktide.common.launch.layout import Node

from .findings import Finding

REQUEST_VARIABLE = "RANKTIDE_DOCTOR_REQUEST"
# srun keeps the lines of different nodes apart only up to 1 KiB.
_PIECE_CHARACTERS = 700
_LINE = re.compile(r"ranktide-probe (\S+) ([+.])(.*)")

Action = Literal["inspect", "connect", "launch", "sweep"]


class ProbeRequest(Struct):
    action: Action
    marker: str
    secret: str
    timeout_s: float
    nodes: list[Node]
    is_remote: bool
    launcher: GangLauncher  # without its nodes, which would double the request's size
    cwd: str
    mpi_launcher: str | None
    interface: str | None
    trial_folder: str | None = None
    hosts: list[str] = []  # the doctor's own addresses
    port: int = 0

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


def encode_request(request: ProbeRequest) -> str:
    """Compress it, so that a job of 30,000 nodes fits the 128 KiB of a variable."""
    return base64.b64encode(zlib.compress(pickle.dumps(request))).decode()


def take_request() -> ProbeRequest:
    data = base64.b64decode(os.environ.pop(REQUEST_VARIABLE))
    return cast(ProbeRequest, pickle.loads(zlib.decompress(data)))


def report(request: ProbeRequest, findings: Iterable[Finding] = (), last: bool = False) -> None:
    # Unlike msgspec's JSON, Python's carries paths that are not UTF-8.
    text = json.dumps(msgspec.to_builtins(ProbeReport(time.time(), list(findings), last)))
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
