"""What Linux's /proc says of a process."""

from typing import NamedTuple


class ProcessStat(NamedTuple):
    state: str
    """The letter that ps shows."""
    parent: int
    started: int
    """In clock ticks since the boot, which a change of the time of day leaves alone."""


def read_proc(pid: int, name: str) -> bytes:
    with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return file.read()


def process_stat(pid: int) -> ProcessStat | None:
    """None if there is no such process."""
    try:
        # The program's name comes first, in brackets, and may hold any character.
        fields = read_proc(pid, "stat").rpartition(b")")[2].split()
    except OSError:
        return None
    return ProcessStat(fields[0].decode(), int(fields[1]), int(fields[19])) if fields else None


def start_time(pid: int) -> int | None:
    """Tells a process from a later one with the same id. None if the process has ended."""
    stat = process_stat(pid)
    return stat.started if stat and stat.state != "Z" else None
