"""Starts MPI worlds from a job's first node, in each of the ways that a run would."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress

from ranktide.common.launch.environment import rank_environment, step_environment
from ranktide.common.launch.errors import PlatformError
from ranktide.common.launch.layout import Launch, Layout, Node, describe
from ranktide.common.launch.library import find_library
from ranktide.slurm.launch.launcher import slurm_types
from ranktide.workers.ipc.memfd import memory_file
from ranktide.workers.system.processes import MARKER_VARIABLE, describe_exit, kill_marked, tail

from ..findings import IF_SLOW, Check, Finding, failed, passed
from ..probe_messages import Orders, report

_SETTING = "`launcher` in the profile, or RANKTIDE_LAUNCHER"
_SEEN = re.compile(rb"ranktide-rank (\d+) (\d+) (\d+) ([01])\n")


class _Fault(Exception):
    def __init__(self, text: str, across_nodes: bool = False) -> None:
        super().__init__(text)
        self.across_nodes = across_nodes


def rank_marker(orders: Orders) -> str:
    return f"{orders.marker}-rank"


def try_launchers(orders: Orders) -> None:
    """If the chosen one fails, the remedy is one that was seen to work."""
    try:
        started = _try_layouts(orders, orders.mpi_launcher)
    except _Fault as fault:
        report(orders, [_failure(orders, fault)])
    else:
        report(orders, [passed(Check.MPI_LAUNCHER, started, launcher=orders.mpi_launcher or "")])


def _failure(orders: Orders, fault: _Fault) -> Finding:
    text = str(fault)
    for launcher in _alternatives(orders):
        with suppress(_Fault):
            _try_layouts(orders, launcher)
            remedy = (
                f"Set {_SETTING}, to {launcher}, which works here."
                if launcher
                else f"Remove {_SETTING}: the automatic choice works here."
            )
            return failed(Check.MPI_LAUNCHER, text, remedy, launcher=launcher or "")
    remedy = (
        "No other launcher works either. Mend any other failure first. Then load an MPI that was "
        f"built for this machine, or name the library's own mpiexec as {_SETTING}."
    )
    if fault.across_nodes:
        remedy += (
            " MPI chooses its own network, which UCX_NET_DEVICES, FI_PROVIDER or "
            "OMPI_MCA_btl_tcp_if_include can correct."
        )
    return failed(Check.MPI_LAUNCHER, text, f"{remedy} {IF_SLOW}")


def _alternatives(orders: Orders) -> list[str | None]:
    library = find_library()
    launchers: list[str | None] = [None, *filter(None, [library.mpiexec])]
    if orders.launcher.takes_pmi_types:
        with suppress(PlatformError):
            kinds = [kind for kind in slurm_types() if kind != "none" and "_v" not in kind]
            launchers += [kind for kind in kinds if not library.rejects(kind)]
    return [launcher for launcher in launchers if launcher != orders.mpi_launcher]


def _layouts(nodes: list[Node]) -> Iterator[Layout]:
    """By default mpiexec starts the first, srun the second, and mpiexec through srun the third."""
    if nodes[0].cpus > 1 or len(nodes) == 1:
        yield [(nodes[0], min(2, nodes[0].cpus))]
    if len(nodes) > 1:
        yield [(node, 1) for node in nodes]
        if nodes[1].cpus > 1:
            yield [(nodes[0], 1), (nodes[1], 2)]


def _try_layouts(orders: Orders, launcher: str | None) -> str:
    started = []
    for layout in _layouts(orders.nodes):
        try:
            launch = orders.launcher.gang_launch(layout, cpus_per_rank=1, mpi=launcher)
        except PlatformError as error:
            raise _Fault(str(error).partition(". ")[0]) from None
        ranks = sum(count for _, count in layout)
        where = describe(layout) if len(layout) < 3 else f"{len(layout)} nodes"
        what = f"{ranks} rank{'s' * (ranks > 1)} ({where}) by {_name(launch)}"
        if symptom := _symptom(orders, launch, layout):
            library = find_library()
            raise _Fault(
                f"{what}, with {library.name} {library.version}: {symptom}", len(layout) > 1
            )
        started.append(what)
    return "; ".join(started)


def _name(launch: Launch) -> str:
    kinds = [word for word in launch.argv if word.startswith("--mpi=")]
    return f"srun {kinds[0]}" if launch.argv[0] == "srun" else launch.argv[0]


def _symptom(orders: Orders, launch: Launch, layout: Layout) -> str | None:
    """Launchers exit with 0 after failures, so only the ranks' own words count."""
    output, errors = memory_file("ranks"), memory_file("launcher")
    try:
        ending = _run(orders, launch, output, errors)
        said = os.pread(output, os.fstat(output).st_size, 0)
        last_words = tail(errors, lines=6) or tail(output, lines=6)
    finally:
        os.close(output)
        os.close(errors)
    seen = sorted(tuple(map(int, fields)) for fields in _SEEN.findall(said))
    neighbours = sorted(count for _, count in layout for _ in range(count))
    size = len(neighbours)
    if worlds := {world for _, world, _, _ in seen} - {size}:
        if worlds == {1}:
            return "each is rank 0 of a world of its own, so the launcher does not suit the library"
        return f"they see a world of {min(worlds)}"
    if [rank for rank, *_ in seen] != list(range(size)):
        return f"{len(seen)} of them finished, and the launcher {ending}\n{last_words}".strip()
    if sorted(count for _, _, count, _ in seen) != neighbours:
        return "they are not on the nodes that were asked for"
    return None if all(right for *_, right in seen) else "their sum is wrong"


def _run(orders: Orders, launch: Launch, output: int, errors: int) -> str:
    env = step_environment(os.environ) | launch.env | rank_environment(oversubscribed=True)
    env[MARKER_VARIABLE] = rank_marker(orders)
    program = [
        sys.executable,
        "-P",
        "-m",
        "ranktide.orchestrator.doctor.checks.rank",
        str(int(orders.timeout_s) + 2),
    ]
    try:
        process = subprocess.Popen(
            [*launch.argv, *program],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            start_new_session=True,
        )
    except OSError as error:
        return f"could not start: {error.strerror}"
    report(orders)  # the doctor allows a silence only a little longer than this wait
    try:
        return describe_exit(process.wait(orders.timeout_s))
    except subprocess.TimeoutExpired:
        return f"hung for {orders.timeout_s:g} s"
    finally:
        report(orders)
        kill_marked(rank_marker(orders))
