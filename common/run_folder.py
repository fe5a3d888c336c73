"""The path of each file in a run folder."""

import os
import re
from dataclasses import dataclass
from pathlib import Path


def folder_name(task: str) -> str:
    return re.sub(r"[^\w.-]", "_", task).strip(".")[:60] or "task"


@dataclass(frozen=True)
class RunFolder:
    root: Path
    start: int
    """This controller's number among those that have used the folder, which names its files."""

    @classmethod
    def at(cls, root: bytes, start: int) -> "RunFolder":
        return cls(Path(os.fsdecode(root)), start)

    @property
    def journal(self) -> Path:
        return self.root / "journal"

    @property
    def segment(self) -> Path:
        """This controller's part of the journal."""
        return self.journal / f"{self.start:06}.log"

    @property
    def lease(self) -> Path:
        return self.journal / f"{self.start:06}.lease"

    @property
    def released(self) -> Path:
        """Exists once the controller has ended in good order."""
        return self.journal / f"{self.start:06}.released"

    @property
    def next_lease(self) -> Path:
        return RunFolder(self.root, self.start + 1).lease

    @property
    def status(self) -> Path:
        return self.root / "status.json"

    @property
    def metrics(self) -> Path:
        return self.root / "metrics.jsonl"

    @property
    def timeline(self) -> Path:
        return self.root / "timeline" / f"{self.start:06}.jsonl"

    @property
    def scratch(self) -> Path:
        return self.root / "scratch" / str(self.start)

    @property
    def secret(self) -> Path:
        return self.scratch / "secret"

    @property
    def job_description(self) -> Path:
        return self.scratch / "job.json"

    @property
    def agent_settings(self) -> Path:
        return self.scratch / "agents.json"

    @property
    def agent_log(self) -> Path:
        return self.scratch / "agents.log"

    def unnamed_output(self, gang: int, rank: int) -> Path:
        """Where a rank prints until it is known that a task printed anything."""
        return self.scratch / f"gang{gang}.rank{rank}.log"

    def output(self, task: str, number: int, attempt: int, rank: int) -> Path:
        name = f"{self._attempt(number, attempt)}.rank{rank}.log"
        return self.root / "logs" / folder_name(task) / name

    def task_directory(self, task: str, number: int, attempt: int) -> Path:
        return self.root / "tasks" / folder_name(task) / self._attempt(number, attempt)

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    def task_checkpoints(self, task: str, key: bytes) -> Path:
        return self.checkpoints / folder_name(task) / key.hex()

    def dataset(self, stream: str) -> Path:
        return self.root / "datasets" / folder_name(stream)

    def _attempt(self, number: int, attempt: int) -> str:
        return f"{number}-start{self.start}-attempt{attempt}"
