"""Which saves go to disk, and the threads that write them there."""

import errno
import time

from ranktide.common.files import sync_folder

from ..checks.divergence import Onset
from ..host import Host
from ..memory.slots import Saved
from ..ranks.background import BackgroundWork
from ..ranks.group import CheckpointGroup
from ..ranks.topology import Site
from ..settings import DISK_INTERVAL_S, DISK_REST, Settings
from ..state.description import Generation
from .writer import KEEP, folder_name, is_kept, on_disk, write_generation

FAILING_TOGETHER_S = 5
"""How long a rank that fails after a divergence waits for the others to fail too."""


class Flusher:
    """Making one is collective, and so is every write. It has teams to itself."""

    def __init__(self, site: Site, settings: Settings, host: Host) -> None:
        self.team = CheckpointGroup(site.comm, settings.timeout_s, site.abandoned)
        self._failing = CheckpointGroup(site.comm, FAILING_TOGETHER_S, site.abandoned)
        self.settings = settings
        self.jobs: dict[int, BackgroundWork] = {}
        """By the slot that each is reading."""
        self.written: Generation | None = None
        self._directory, self._host = site.directory, host
        self._ended: float | None = None
        self._took_s = 0.0
        self._told_of_failure = False

    def wants(self, serial: int, memory_is_safe: bool) -> bool:
        """This rank's opinion of whether that save should go to disk."""
        disk = self.settings.disk
        if self._counts_saves:
            return serial % disk == 0
        if disk is False or self._ended is None:
            return disk is not False
        if disk is True:
            disk = DISK_INTERVAL_S
            if not memory_is_safe:
                disk = min(disk, DISK_REST * self._took_s)
        return time.monotonic() - self._ended >= disk

    @property
    def accepts_more(self) -> bool:
        """A count of saves is kept exactly, so those queue. Others pass a busy writer by."""
        return self._counts_saves or not any(job.running for job in self.jobs.values())

    def write_behind(self, saved: Saved) -> None:
        earlier = list(self.jobs.values())
        job = BackgroundWork(lambda: self._write_after(earlier, saved), self.team.allows_threads)
        self.jobs[saved.slot.index] = job

    def join(self) -> None:
        for job in self.jobs.values():
            job.join()
            if job.error:
                raise job.error

    def write(self, saved: Saved) -> None:
        began = time.monotonic()
        try:
            write_generation(
                self.team,
                self._directory,
                saved.generation,
                saved.slot.data.bytes,
                saved.description_span,
                self.settings.keep,
            )
        finally:
            self._ended = time.monotonic()
            self._took_s = self._ended - began
        self.written, self._told_of_failure = saved.generation, False
        if self.team.rank == 0:
            self._host.written(saved.generation.step)

    def keep_for_good(self, latest: Saved | None, onset: Onset) -> None:
        """Take the last checkpoint out of the rotation. Without a save yet, it is the disk's."""
        self.join()
        directory, leads = self._directory, self.team.rank == 0
        try:
            if onset is Onset.FROM_THE_START:
                # Or each restart of a task that has diverged would keep one more.
                found = leads and any(is_kept(directory, g) for g in on_disk(directory))
                if self.team.any([found], "save()")[0]:
                    return
            if latest and latest.generation != self.written:
                self.write(latest)
            for generation in on_disk(directory)[:1] if leads else ():
                folder = directory / folder_name(generation)
                (folder / KEEP).touch()
                sync_folder(folder)
                self._host.notify(
                    f"Step {generation.step} is the last checkpoint before a metric diverged, so "
                    f"it stays in {folder}."
                )
        except TimeoutError:
            raise
        except OSError as error:
            if leads:
                self._host.notify(f"The last sound checkpoint cannot be kept. {error}")

    def keep_at_failure(self, latest: Saved | None, onset: Onset) -> None:
        """As `keep_for_good`, but raises TimeoutError soon unless all ranks are failing."""
        onset = max(self._failing.allgather(onset, "a failure"))
        self.keep_for_good(latest, onset)
        self.team.barrier("a failure")  # the first rank to report it ends the others

    def free(self) -> None:
        self.team.free()
        self._failing.free()

    @property
    def _counts_saves(self) -> bool:
        return type(self.settings.disk) is int

    def _write_after(self, earlier: list[BackgroundWork], saved: Saved) -> None:
        for job in earlier:
            job.join()
        try:
            self.write(saved)
        except OSError as error:
            if error.errno is None:  # a rank never came, so no later write can work
                self._host.notify(str(error))
                raise
            if error.errno != errno.ECANCELED and not self._told_of_failure:
                self._told_of_failure = True
                if self.team.rank == 0:
                    self._host.notify(str(error.strerror))
