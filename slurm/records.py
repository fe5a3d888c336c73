"""Reading `scontrol show job`, the one description of a job that every release gives alike."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from ranktide.common.launch.layout import Node

from .commands import ask
from .errors import QueryFailed
from .text import count_gpus, count_ids, expand_hostlist, parse_duration

_ABSENT = ("", "(null)", "N/A")
# Users write these, and `sbatch job.sh Reservation=1` must not pass for a field.
_FREE_TEXT = re.compile(
    r"(?: JobName|^   (?:Command|SubmitLine|WorkDir|\w*Comment|Extra|Std(?:In|Out|Err)))=.*",
    re.MULTILINE,
)
_NODE_LINE = re.compile(r"^ +Nodes=(\S+) CPU_IDs=(\S+) Mem=(\d+)(?: GRES\w*=(\S*))?", re.MULTILINE)


@dataclass(frozen=True)
class JobRecord:
    """One job, or one component of a heterogeneous job."""

    text: str

    def word(self, key: str) -> str | None:
        """Give a field that holds no spaces."""
        match = re.search(rf"(?<!\S){re.escape(key)}=(\S*)", _FREE_TEXT.sub("", self.text))
        return match[1] if match and match[1] not in _ABSENT else None

    def line(self, key: str) -> str | None:
        """Give a field of free text, such as a path, which has its line to itself."""
        start = r"\AJobId=.*? " if key == "JobName" else "^   "
        match = re.search(rf"{start}{key}=(.*)", self.text, re.MULTILINE)
        return match[1] if match and match[1] not in _ABSENT else None

    def nodes(self, pool: int) -> list[Node]:
        """Give the nodes that the job still has, in Slurm's order."""
        return [
            Node(name, count_ids(cpu_ids), int(memory) or None, count_gpus(gres), pool)
            for hosts, cpu_ids, memory, gres in _NODE_LINE.findall(self.text)
            for name in expand_hostlist(hosts)
        ]

    def end_time(self) -> float | None:
        """Give the Unix time of the job's limit, or None if it has none or has not started."""
        end = self.word("EndTime") or ""
        # Slurm may show an unlimited job as ending in a year.
        unlimited = parse_duration(self.word("TimeLimit") or "N/A") == math.inf
        waiting = self.word("JobState") == "PENDING"
        return float(end) if end.isdigit() and not unlimited and not waiting else None


def show_job(job_id: str, env: Mapping[str, str] = os.environ) -> list[JobRecord]:
    """Give the job's record, or those of its components in their order."""
    output = ask(["scontrol", "--details", "show", "job", job_id], env)
    records = [JobRecord(text) for text in re.split(r"(?m)^(?=JobId=\d+ )", output)[1:]]
    if not records:
        raise QueryFailed(f"`scontrol show job {job_id}` described no job: {output!r}")
    return sorted(records, key=lambda record: int(record.word("HetJobOffset") or 0))


def earliest_end(records: list[JobRecord]) -> float | None:
    return min((end for record in records if (end := record.end_time())), default=None)
