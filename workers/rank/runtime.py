"""A rank takes its place: threads, GPUs, MPI, cores and torchrun's variables."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ranktide.common.run_folder import RunFolder

from ..ipc.gang_page import GangPage
from ..ipc.progress_page import ProgressPage
from ..protocol import messages as p
from ..system.machine import share_environment
from ..system.mpich_pmi2_workaround import gaps_filled
from ..system.processes import unlink_mpi_segments
from ..task_context import Context, Runtime
from .agent_link import AgentLink
from .lockstep import Lockstep
from .slurm_signals import SlurmSignals
from .torchrun_env import choose_master, torchrun_variables

if TYPE_CHECKING:
    from mpi4py import MPI

    from ranktide.checkpoints import Checkpointer

    from ..programs.execute import ProgramHost


class WrongWorld(Exception):
    pass


class RankRuntime(Runtime):
    def __init__(self, channel: AgentLink, setup: p.Setup) -> None:
        self.channel = channel
        self.dashboard = GangPage(channel.dashboard_fd)
        self.pulse = ProgressPage(channel.pulse_fd)
        self.site, self.plan, self.address = setup.site, setup.plan, setup.address
        self.folder = RunFolder.at(setup.site.directory, setup.site.start)
        self.lockstep: Lockstep | None = None
        self.call: p.CallRequest | None = None
        self.task_name = ""
        self.saw_stopping = False
        self.signals = SlurmSignals() if self.site.sends_warnings else None

        position = [berth.node for berth in self.plan.berths].index(setup.node)
        berth = self.plan.berths[position]
        self.shares_cores = berth.oversubscribed or not self.site.has_own_cores
        # NCCL finds the fast paths between GPUs only if each rank sees its neighbours' too.
        visible = list(dict.fromkeys(gpu for gpus in berth.gpus for gpu in gpus))
        # Libraries read these once, as they load, and MPI may load some.
        os.environ.update(share_environment(berth.threads, visible))
        if self.plan.processes > 1:
            self._join_world(position)
        if own_gpus := berth.gpus[self.local_rank]:
            self.device = f"cuda:{visible.index(own_gpus[0])}"
        shares = berth.cores if self.plan.command else [berth.cores[self.local_rank]]
        _pin([core for cores in shares for core in cores])
        if not self.plan.command:
            self._export_torchrun_variables(position)

    def comm(self) -> "MPI.Intracomm":
        from mpi4py import MPI

        return MPI.COMM_WORLD

    def mpi_library(self) -> str:
        """Its name and version, if this rank has joined a world."""
        if self.lockstep is None:
            return ""
        from mpi4py import MPI

        return " ".join(MPI.Get_library_version().replace("\0", "").splitlines()[0].split())

    def agree_to_begin(self, claimed: bool) -> bool:
        """Whether rank 0 has claimed the next call. If torch may meet in it, it gets a new port.

        torch's store outlives its group for as long as anything refers to it, and the next group
        on that port would read the old one's addresses, and fail or hang.
        """
        assert self.lockstep
        renews = claimed and "torch.distributed" in sys.modules
        word = self.lockstep.largest(choose_master(self.address)[1] if renews else claimed)
        if word > 1:
            os.environ["MASTER_PORT"] = str(word)
        return bool(word)

    def stopping(self) -> bool:
        self.saw_stopping = self.saw_stopping or self.dashboard.stopping
        return self.saw_stopping

    def progress(self) -> None:
        self.pulse.beat()

    @contextmanager
    def waiting_on_stream(self, position: int) -> Iterator[None]:
        """That time counts toward neither `timeout` nor `stall_timeout`."""
        shown = self.dashboard.waiting(position) if self.rank == 0 else nullcontext()
        with shown, self.pulse.waiting_on_stream():
            yield

    def was_cut_short(self) -> bool:
        return self.saw_stopping or bool(self.signals and self.signals.reached_children())

    def directory(self) -> Path:
        assert self.call is not None
        return self.folder.task_directory(self.task_name, self.call.number, self.call.attempt)

    def new_directory(self) -> Path:
        path = self.directory()
        path.mkdir(parents=True, exist_ok=True)
        return path

    def checkpoint_directory(self) -> Path:
        assert self.call is not None
        return self.folder.task_checkpoints(self.task_name, self.call.key)

    def checkpointer(self, context: Context) -> "Checkpointer":
        from ..calls.checkpointer import TaskCheckpointer

        assert self.call is not None
        return TaskCheckpointer(self, self.call)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        if call := self.call:
            attempt = self.task_name, call.number, call.attempt
            self.channel.send(p.Metrics(*attempt, self.rank, step, metrics))

    def log_path(self) -> Path | None:
        name, call = self.task_name, self.call
        return self.folder.output(name, call.number, call.attempt, self.rank) if call else None

    def program_host(self) -> "ProgramHost":
        from ..programs.execute import ProgramHost

        if self.size > 1:
            raise RuntimeError(
                "Each rank of this @task would start the program again. Use @command, whose "
                "function is called once and starts programs on all of its ranks."
            )
        return ProgramHost(
            self.site,
            self.plan,
            lambda steps: self.channel.send(p.StepsUsed(steps)),
            self.address,
        )

    def _join_world(self, position: int) -> None:
        with gaps_filled():
            self.lockstep = Lockstep()
        world = self.lockstep.world
        if world.size != self.plan.ranks:
            raise WrongWorld(self._blame_launcher(f"each sees a world of {world.size}"))
        positions = world.allgather(position)
        unlink_mpi_segments(os.getpid(), "mpich_shm")  # every rank has mapped it by now
        counts = [positions.count(n) for n in range(len(self.plan.berths))]
        if positions[0] != 0 or counts != [len(berth.cores) for berth in self.plan.berths]:
            raise WrongWorld(self._blame_launcher("they are not on the nodes that were asked for"))
        self.rank, self.size = world.rank, world.size
        self.local_rank = positions[: self.rank].count(position)

    def _blame_launcher(self, symptom: str) -> str:
        library = self.mpi_library()
        return (
            f"The launcher ({self.site.mpi_launcher or 'chosen automatically'}) started "
            f"{self.plan.ranks} ranks, but {symptom}, so it does not suit the MPI library "
            f"({library}). Name the library's own mpiexec, or the right Slurm --mpi type, as "
            "`launcher` in the profile or in RANKTIDE_LAUNCHER."
        )

    def _export_torchrun_variables(self, position: int) -> None:
        master = choose_master(self.address) if self.rank == 0 else ("", 0)
        if self.lockstep:
            master = self.lockstep.world.bcast(master)
        os.environ.update(
            torchrun_variables(
                self.plan, master, rank=self.rank, position=position, local_rank=self.local_rank
            )
        )


def _pin(cores: list[int]) -> None:
    if cores:
        for thread in os.listdir("/proc/self/task"):
            with suppress(OSError):  # a site's cgroup may keep a step off these cores
                os.sched_setaffinity(int(thread), cores)
