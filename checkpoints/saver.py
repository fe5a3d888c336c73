"""A save from the copy onward: protect it, commit it, and pass it to the disk."""

import errno
import gc
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from msgspec.structs import replace

from .checks import first_save
from .checks.divergence import Onset
from .checks.save_agreement import Offer, check_offers
from .disk.directory_record import write_record
from .disk.flusher import Flusher
from .disk.writer import on_disk
from .host import Host
from .memory import erasure, housekeeping
from .memory.encoder import Encoder, parity_bytes
from .memory.slots import Manifest, Saved, Slot
from .memory.stripes import form_groups, lay_out, longest_chunk
from .ranks.background import BackgroundWork
from .ranks.group import GRACE_S, CheckpointGroup
from .ranks.topology import Site
from .settings import Settings
from .state.capture import Capture
from .state.description import Generation
from .state.gpu_staging import Staging

_WHAT = "save()"


class Saver:
    """Making one is collective, and starts a new attempt in the directory."""

    def __init__(
        self,
        site: Site,
        settings: Settings,
        host: Host,
        measured: Callable[[float], None],
        resizable: bool,
    ) -> None:
        self._resizable = resizable
        self._site, self._host, self._measured = site, host, measured
        self._record = site.begin_attempt(host.notify)
        self._folder = site.memory_folder(self._record)
        self.team = CheckpointGroup(site.comm, settings.timeout_s, site.abandoned)
        self._disk = Flusher(site, settings, host)
        self._threaded = site.team.allows_threads
        self._encoder = Encoder(self.team)
        self._slots = [Slot(self._folder, self._record.attempt, self.team.rank, i) for i in (0, 1)]
        self._stagings: dict[Any, Staging] = {}
        self._serial = 0
        self._latest: Saved | None = None
        self._protecting: BackgroundWork | None = None
        self._warming: BackgroundWork | None = None
        self._held_bytes = 0
        self._told: set[str] = set()
        self._claimed = False
        self.stopping = False
        """Whether some rank was stopping at the last save that was waited for."""
        self.adopt(settings)

    def adopt(self, settings: Settings) -> None:
        """Use these settings from the next save on."""
        site = self._site
        self._settings = self._disk.settings = settings
        self.team.timeout_s = self._disk.team.timeout_s = settings.timeout_s
        self._groups, self._parity = form_groups(site.nodes, settings.parity)
        if self._parity:
            erasure.require()
        if self._parity < settings.parity and site.node_count > 1:
            self._tell_once(
                "parity",
                f"Checkpoints in memory survive the loss of {self._parity} of these "
                f"{site.node_count} nodes, not the {settings.parity} asked for. {self._fallback}",
            )
        elif self._parity < settings.parity:
            self._tell_once(
                "parity",
                "On one node, checkpoints in memory survive the loss of processes, but not of the "
                f"node. {self._fallback}",
            )

    @property
    def _fallback(self) -> str:
        if self._settings.disk is False:
            return "The disk level is off, so nothing covers a greater loss."
        return "The disk level covers a greater loss."

    @property
    def _spare(self) -> Slot:
        return self._slots[1 - self._latest.slot.index if self._latest else 0]

    @property
    def busy(self) -> bool:
        """Whether a save would have to wait for a slot."""
        jobs = self._protecting, self._warming, self._disk.jobs.get(self._spare.index)
        return any(job and job.running for job in jobs)

    def save(self, step: int, state: Any, first: bool = False, onset: Onset = Onset.NONE) -> None:
        self.wait()
        slot = self._spare
        for job in self._warming, self._disk.jobs.get(slot.index):
            if job:
                job.join()
        began = time.perf_counter()
        try:
            with _no_collection():
                capture = Capture(state, self.team.rank, self.team.size)
                offer = self._copy(step, capture, slot)
        except Exception as error:
            if self.team.size > 1:  # the others must not wait for this rank
                refusal = Offer(step, error=f"{type(error).__name__}: {error}")
                self._protecting = BackgroundWork(
                    lambda: self._protect(slot, refusal), self._threaded
                )
            raise
        offer = offer._replace(blocked_s=time.perf_counter() - began, first=first, onset=onset)
        checked = capture if first and (capture.replicas or self._resizable) else None
        self._protecting = BackgroundWork(
            lambda: self._protect(slot, offer, checked), self._threaded
        )
        if checked:
            self.wait()  # the checks read the state itself

    def wait(self) -> None:
        job, self._protecting = self._protecting, None
        if job:
            try:
                job.join()
            except BaseException:
                self._protecting = job
                raise
            if job.error:
                raise job.error

    def settle(self) -> None:
        """Wait for all background work."""
        self.wait()
        self._disk.join()
        if self._warming:
            self._warming.join()

    def flush(self) -> None:
        self.settle()
        if self._latest and self._disk.written != self._latest.generation:
            self._disk.write(self._latest)

    def keep_at_failure(self, onset: Onset) -> None:
        self.wait()
        self._disk.keep_at_failure(self._latest, onset)

    def free(self) -> None:
        """Collective. Without a copy on disk, the directory is then as if nothing was saved."""
        self.settle()

        def forget() -> None:
            if not on_disk(self._site.directory):
                write_record(self._site.directory, replace(self._record, saved=False))

        if self._latest:
            self._site.on_rank_0(forget, "close()")
        for slot in self._slots:
            slot.release()
        if self._latest and self._site.leads_node and housekeeping.is_private(self._folder.parent):
            shutil.rmtree(self._folder, ignore_errors=True)
        self._site.team.barrier("close()")
        self._report_memory()
        self.team.free()
        self._disk.free()

    def abandon(self) -> None:
        """Call it once `site.abandoned` is set."""
        deadline = time.monotonic() + 10 * GRACE_S
        if self._protecting:
            self._protecting.join(deadline - time.monotonic())
        jobs = list(filter(None, [self._protecting, self._warming, *self._disk.jobs.values()]))
        for job in jobs:
            job.join(max(0, deadline - time.monotonic()))
        if not any(job.running for job in jobs):
            for slot in self._slots:
                slot.unmap()
            self.team.free()
            self._disk.free()

    def _copy(self, step: int, capture: Capture, slot: Slot) -> Offer:
        if not self._claimed or not self._folder.exists():
            with suppress(OSError):  # the slot then falls back to private memory, and says why
                housekeeping.claim(self._folder, self._site.path)
                self._claimed = True
        slot.unseal()
        slot.data.reserve(capture.nbytes)
        capture.copy_to(slot.data.bytes, self._stagings)
        image = capture.nbytes, capture.description_span, capture.replicated_digest
        return Offer(step, *image, stopping=self._host.stopping())

    def _protect(self, slot: Slot, offer: Offer, checked: Capture | None = None) -> None:
        safe = self._parity == self._settings.parity > 0
        own = offer, self._disk.wants(self._serial + 1, safe), self._disk.accepts_more
        answers = self.team.allgather(own, _WHAT)
        offers = [offer for offer, _, _ in answers]
        to_disk = answers[0][1] and all(accepts for _, _, accepts in answers)
        if onset := max(offer.onset for offer in offers):
            self._disk.keep_for_good(self._latest, onset)
        check_offers(offers)
        if all(offer.first for offer in offers):
            first_save.check_replicas(self.team, offer.step, checked.replicas if checked else {})
            if checked and self._resizable:
                first_save.check_resizable(self.team, offer.step, checked.description)
        began = time.thread_time()
        self.stopping = any(offer.stopping for offer in offers)
        self._serial += 1
        generation = Generation(self._record.attempt, self._serial, offer.step)
        saved = Saved(generation, slot, offer.description_span)
        shortage = self._commit(saved, offers)
        self._report_memory()
        if shortage:
            self._save_without_memory(saved, shortage)
        elif self.team.rank == 0:
            self._host.committed(generation.step, self._parity)
        first, self._latest = self._latest is None, saved
        if first:
            self._site.drop_older_attempts(self._record, self.team)
            if not shortage and not self._site.abandoned.is_set():
                self._warming = BackgroundWork(lambda: self._warm(slot))
        self._mark_saved()
        self._measured(max(offer.blocked_s for offer in offers) + time.thread_time() - began)
        if to_disk and not shortage:
            self._disk.write_behind(saved)

    def _commit(self, saved: Saved, offers: list[Offer]) -> str | None:
        """Returns what some rank's shared memory lacked, if the commit failed for that."""
        slot, rank = saved.slot, self.team.rank
        sizes = tuple(offer.nbytes for offer in offers)
        group = next(g for g in self._groups if any(rank in node for node in g))
        chunk_bytes = longest_chunk(self._groups, self._parity)
        stripes = lay_out(group, sizes, self._parity, chunk_bytes)
        slot.parity.reserve(parity_bytes(stripes, rank))
        if shortage := self._first(slot.data.failure or slot.parity.failure):
            return shortage
        hashes = self.team.allgather(self._encoder.protect(slot, stripes), _WHAT)
        manifest = Manifest(
            self._record.run,
            saved.generation,
            slot.index,
            self._parity,
            chunk_bytes,
            self._groups,
            self._site.hosts,
            sizes,
            [offer.description_span for offer in offers],
            hashes,
        )
        failure = None
        try:
            slot.seal(manifest)
        except OSError as error:
            failure = f"a manifest in {self._folder}: {error.strerror}"
        return self._first(failure)

    def _first(self, failure: str | None) -> str | None:
        failures = zip(self._site.hosts, self.team.allgather(failure, _WHAT), strict=True)
        return next((f"{host} cannot keep {text}" for host, text in failures if text), None)

    def _save_without_memory(self, saved: Saved, shortage: str) -> None:
        remedy = f"Make room there, or set {housekeeping.ROOT_VARIABLE} to a larger tmpfs."
        if self._settings.disk is False:
            raise OSError(
                errno.ENOSPC,
                f"Step {saved.generation.step} was not saved: {shortage}, and the disk level is "
                f"off. The previous checkpoint is intact. {remedy}",
            )
        self._tell_once("memory", f"{shortage}. So every save goes to disk. {remedy}")
        self._disk.join()
        self._disk.write(saved)

    def _mark_saved(self) -> None:
        """Only after a commit: a crash in the very first save must not look like a loss."""
        if self._record.saved:
            return
        marked = True
        if self.team.rank == 0:
            try:
                write_record(self._site.directory, replace(self._record, saved=True))
            except OSError as error:
                self._tell_once("record", f"{self._site.directory} cannot be written: {error}.")
                marked = False
        self._record = replace(self._record, saved=not self.team.any([not marked], _WHAT)[0])

    def _warm(self, model: Slot) -> None:
        """Fault in the other slot's pages now, so that the second save costs only its copy."""
        other = self._slots[1 - model.index]
        other.data.reserve(len(model.data.bytes))
        other.parity.reserve(len(model.parity.bytes))
        self._report_memory()

    def _report_memory(self) -> None:
        held = sum(slot.shared_bytes for slot in self._slots)
        if held != self._held_bytes:
            self._held_bytes = held
            self._host.holding(held)

    def _tell_once(self, topic: str, text: str) -> None:
        if topic not in self._told and self.team.rank == 0:
            self._told.add(topic)
            self._host.notify(text)


@contextmanager
def _no_collection() -> Iterator[None]:
    """A walk makes enough small objects to set off a full collection, which can outlast it."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
