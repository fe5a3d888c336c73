"""Recovering the arguments of the running batch script, which Slurm does not keep faithfully."""

import json
import os
import re
import shlex
import sys
from pathlib import Path

from ranktide.common.procfs import start_time

from ..allocation import PIPED_SCRIPT, Allocation
from ..commands import ask
from ..records import JobRecord

# Slurm may not show a script's arguments, so a successor is told its own.
GIVEN_ARGUMENTS = "RANKTIDE_BATCH_ARGUMENTS"
_READS_ARGUMENTS = re.compile(r"\$\{?[1-9@*]|\bgetopts\b")


def script_arguments(allocation: Allocation, record: JobRecord, script: str) -> list[str] | None:
    """Give the arguments exactly, or None if they cannot be known. Call it on the batch host."""
    if (command := record.line("Command")) is None:
        return []  # it came by --wrap or on standard input
    if command.startswith(PIPED_SCRIPT) and GIVEN_ARGUMENTS in os.environ:
        return list(json.loads(os.environ[GIVEN_ARGUMENTS]))
    if (running := _from_running_script(record.word("JobId") or "")) is not None:
        return running
    if re.match(r"#!.*sh\b", script) and not _READS_ARGUMENTS.search(script):
        return []
    if (passed_on := _from_own_command_line(script)) is not None:
        return passed_on
    # Slurm joins them with spaces, if it shows them at all. Only a lone one is beyond doubt.
    path = PIPED_SCRIPT if command.startswith(PIPED_SCRIPT) else str(allocation.script)
    if command == path:
        return [] if " 22.05" in ask(["scontrol", "--version"]) else None
    lone = re.fullmatch(rf"{re.escape(path)} (\S+)", command)
    return [lone[1]] if lone else None


def _from_running_script(job_number: str) -> list[str] | None:
    spooled = re.compile(rf".*/job0*{job_number}/slurm_script")
    processes = [int(entry.name) for entry in Path("/proc").glob("[0-9]*")]
    candidates = []
    for pid in processes:
        try:
            if os.stat(f"/proc/{pid}").st_uid != os.getuid():
                continue
            words = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")[:-1]
        except OSError:
            continue  # it has ended
        for index, word in enumerate(words):
            if spooled.fullmatch(word) and (started := start_time(pid)) is not None:
                candidates.append((started, pid, words[index + 1 :]))
                break
    # A script may start itself again with other arguments, so the oldest process counts.
    return min(candidates)[2] if candidates else None


def _from_own_command_line(script: str) -> list[str] | None:
    """After `exec python study.py "$@"` the shell is gone, but this process has its arguments."""
    line = re.search(r'^exec (.+) "\$@"[ \t]*$', script, re.MULTILINE)
    if (
        not line
        or len(_READS_ARGUMENTS.findall(script)) > 1
        or re.search(r"\bshift\b|set --", script)
    ):
        return None
    try:
        last_fixed = shlex.split(line[1])[-1]
    except ValueError:
        return None
    if sys.orig_argv.count(last_fixed) != 1:
        return None
    return sys.orig_argv[sys.orig_argv.index(last_fixed) + 1 :]
