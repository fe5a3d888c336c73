"""Settles the key under which a job's work is stored, and keeps the record of what it used.

A job whose record has uses waits while another thread compares them with the present. If one has
changed, the job gets a new key, and so its checkpoints, kept samples and dependants follow.
"""

import os
import queue
import threading
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from xxhash import xxh3_128_digest

from ranktide.common.run_folder import RunFolder
from ranktide.common.text import listed
from ranktide.orchestrator.frontend.deadlock_check import THREAD_PREFIX
from ranktide.orchestrator.keys.call_key import next_key
from ranktide.orchestrator.keys.inputs import InputLog
from ranktide.orchestrator.resume.answers import Answers, at_requeue, question
from ranktide.orchestrator.resume.format_1 import Format1
from ranktide.orchestrator.resume.records import NO_KEY, CallRecord
from ranktide.orchestrator.resume.uses.changes import Change, Changes, Finding
from ranktide.orchestrator.resume.uses.large_files import LargeFiles
from ranktide.orchestrator.resume.uses.log import CallUses, UseLog
from ranktide.orchestrator.resume.uses.overwrites import Overwrites
from ranktide.orchestrator.resume.uses.present import Present, library_version
from ranktide.workers.protocol.use_messages import SCRIPT, SHARED, Used, module_of

from .call import Definition, Job

if TYPE_CHECKING:
    from .table import Book

CHANGES_ANNOUNCED = 5
CLOSING_PATIENCE_S = 10
LARGEST_ROUND = 1000

Cached = dict[object, bytes]
"""The group of uses that a gang's caches hold, by the scope, definition or plan that has them."""


class Lookup:
    def __init__(self, book: "Book", folder: RunFolder, cwd: Path, answers: Answers) -> None:
        history, journal = book.history, book.journal
        self.waiting: Counter[str] = Counter()
        """The calls of each task that are with the comparing thread."""
        self._book, self._history, self._answers = book, history, answers
        self._large_files = LargeFiles(history, journal)
        self.inputs = InputLog(history, journal, answers, self._large_files)
        self._overwrites = overwrites = Overwrites(cwd, history, journal)
        self._log = UseLog(folder, cwd, history, journal, self._large_files, overwrites)
        present = Present(cwd, folder.root, self._large_files)
        self._changes = Changes(history, journal, answers, present, overwrites)
        self._format_1 = Format1(folder, history, journal, answers)
        self._announced: dict[str, set[str]] = {}
        self._versions_compared: set[bytes] = set()
        self._versions_stored: set[bytes] = set()
        self._queue: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=self._serve, name=f"{THREAD_PREFIX}lookup", daemon=True
        )
        self._thread.start()

    def settle_key(self, job: Job) -> bool:
        """False if that takes longer. The job then comes back through `Book.keyed`."""
        definition = job.plan.definition
        unchecked = definition.libraries and definition.recipe.digest not in self._versions_compared
        # Others keep their turn, so that none starts ahead of a question about its task.
        if unchecked or self.waiting or job.key in self._history.calls:
            self.waiting[job.plan.name] += job.count
            self._queue.put(job)
            return False
        if job.former:
            self._adopt(job)
        return True

    def hear(self, job: Job, report: Used, cached: Cached) -> None:
        if job.plan.servant:
            return
        log, plan, environment = self._log, job.plan, job.plan.definition.environment
        owners: dict[str, object] = {SCRIPT: plan.definition, SHARED: plan}
        for scope, uses in report.cached.items():
            owner, ids = owners.get(scope, scope), [log.id_of(use, environment) for use in uses]
            cached[owner] = log.group(cached.get(owner, NO_KEY), ids)
        ids = [log.id_of(use, environment) for use in report.uses]
        ids += (group for owner, group in cached.items() if _reaches(job, owner))
        job.uses = job.uses or CallUses(job.key)
        log.add(job.uses, job.attempt, ids, report)
        if report.saving:
            self.storing(job)

    def storing(self, job: Job, holds_work: bool = True) -> None:
        """Call it before anything is stored under the job's key. A failure holds no work."""
        if job.uses:
            self._log.store(job.uses, job.attempt, job.key, holds_work)
        if holds_work and job.plan.definition.libraries:
            self._store_versions(job.plan.definition)

    def has_announced(self, task: str) -> bool:
        """Whether it has said why calls of that task run again."""
        return task in self._announced

    def close(self, patiently: bool) -> None:
        self._queue.put(None)
        self._large_files.close(CLOSING_PATIENCE_S if patiently else 0)

    def _store_versions(self, definition: Definition) -> None:
        if definition.recipe.digest not in self._versions_stored:
            self._versions_stored.add(definition.recipe.digest)
            if (key := _versions_key(definition)) not in self._history.calls:
                self._log.store_versions(key, sorted(definition.libraries))

    def _adopt(self, job: Job) -> None:
        assert job.former is not None
        atomic = any(stream.atomic for stream in job.plan.reads)
        if mode := job.plan.training_mode:
            job.former = job.former._replace(additions=job.former.additions | mode.additions)
        plain_key = job.key
        job.key = self._format_1.key_for(job.plan.name, plain_key, job.former, atomic)
        job.uses = CallUses(plain_key) if job.key != plain_key else None
        if job.key in job.former.keys and job.plan.definition.libraries:
            self._store_versions(job.plan.definition)  # so that the next upgrade is noticed

    def _decide(self, job: Job, record: CallRecord | None, change: Change | None) -> None:
        name = job.plan.name
        self.waiting[name] -= job.count
        if not self.waiting[name]:
            del self.waiting[name]
        if job.resolved:
            return
        if change and change.finding is not Finding.CHANGED and (not record or record.holds_work):
            at_a_requeue = change.finding is Finding.CHANGED_AT_REQUEUE
            raise question(name, at_requeue(str(change)) if at_a_requeue else str(change))
        self._versions_compared.add(job.plan.definition.recipe.digest)
        if record:
            job.uses = CallUses(job.key, None if change else record)
            job.key = next_key(record.key) if change else record.key
        elif job.former:
            self._adopt(job)
        if change:
            self._announce(name, change)
        self._book.keyed(job)

    def _announce(self, task: str, change: Change) -> None:
        announced = self._announced.setdefault(task, set())
        if len(announced) <= CHANGES_ANNOUNCED and change.subject not in announced:
            announced.add(change.subject)
            if len(announced) <= CHANGES_ANNOUNCED:
                self._book.notice(f"{task} runs again, because {change}.")
            else:
                self._book.notice(f"{task} runs again for further changes of this kind.")

    # The comparing thread.

    def _serve(self) -> None:
        try:
            if self._answers.accepts_changes:  # also those of calls that this start never reaches
                environment = dict(os.environ)
                for key in self._history.calls:
                    self._changes.greatest(self._history.call(key).uses, environment)
                self._overwrites.rewind()
                self._end_round([])
            while job := self._queue.get():
                jobs = [job]
                while len(jobs) < LARGEST_ROUND and not self._queue.empty():
                    if (job := self._queue.get()) is None:
                        return
                    jobs.append(job)
                self._end_round(list(map(self._compare, jobs)))
        except BaseException as error:
            self._book.post(partial(_raise, error))

    def _compare(self, job: Job) -> Callable[[], None]:
        history, definition = self._history, job.plan.definition
        if definition.recipe.digest not in self._versions_compared:
            for name in definition.libraries:
                library_version(name)  # here, since the first look may be slow
            if (key := _versions_key(definition)) in history.calls:
                if change := self._changes.greatest(history.call(key).uses, {}):
                    return partial(self._decide, job, None, change)
        if job.key not in history.calls:
            return partial(self._decide, job, None, None)
        record = history.call(job.key)
        change = self._changes.greatest(record.uses, definition.environment)
        return partial(self._decide, job, record, change)

    def _end_round(self, decisions: list[Callable[[], None]]) -> None:
        self._changes.end_round()
        if accepted := self._changes.accepted:
            text = f"Earlier results are kept, as asked, despite changes to {listed(accepted)}."
            decisions.insert(0, partial(self._book.notice, text))
            accepted.clear()
        self._book.post(lambda _: [decide() for decide in decisions])


def _reaches(job: Job, owner: object) -> bool:
    definition = job.plan.definition
    if isinstance(owner, str):
        return definition.finds_code or not definition.scopes.isdisjoint([owner, module_of(owner)])
    return owner is definition or owner is job.plan


def _versions_key(definition: Definition) -> bytes:
    return xxh3_128_digest(b"libraries" + definition.recipe.digest)


def _raise(error: BaseException, _: object) -> None:
    raise error
