"""Puts a `Status` into words. Names and messages are users' text: show them through `plain`."""

import datetime
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ranktide.common.text import counted, listed

if TYPE_CHECKING:
    from ..status import CheckpointStatus, FailureGroup, Metric, Save, Status, StreamStatus, Wait

MOST_FAILURES = 10


def headline(status: "Status") -> str:
    elapsed = _span(status.updated - status.began)
    if not status.live:
        return f"{status.state} after {elapsed}"
    nodes = [node for node in status.nodes if node.usable]
    busy = f"{sum(node.busy_cpus for node in nodes)}/{status.cpus} CPUs"
    if status.gpus:
        busy += f" and {sum(node.busy_gpus for node in nodes):g}/{status.gpus} GPUs"
    where = f" on {len(nodes)} nodes" if len(nodes) > 1 else ""
    return f"{status.state} for {elapsed}, {busy} busy{where}{_time_left(status)}"


def details(status: "Status") -> Iterator[str]:
    """The lines below the headline, indented."""
    if status.reason:
        yield f"  {status.state}: {status.reason}"
    if status.deadline:
        limit_s = status.deadline - status.updated
        late = any((pace.seconds_left or 0) > limit_s for pace in status.paces.values())
        yield f"  Slurm's time limit falls in {_span(limit_s)}{', before the work is done' * late}"
    yield from (f"  {waiting(wait)}" for wait in status.waits if wait.task not in status.tasks)
    for name in status.tasks:
        yield f"  {name}: {progress(status, name)}"
        yield from (f"    {line}" for line in _about_task(status, name))
    for stream in status.streams:
        yield from _about_stream(stream)
    if status.holders:
        yield f"  slots: {'; '.join(_slots(status))}"
    if nodes := "; ".join(_nodes(status)):
        yield f"  nodes: {nodes}"
    if status.failures:
        yield "  failures:"
        for group in status.failures[:MOST_FAILURES]:
            yield from _about_failures(group)
        if rest := status.failures[MOST_FAILURES:]:
            yield f"    and {counted(len(rest), 'rarer cause')}, which --json lists"


def progress(status: "Status", task: str) -> str:
    parts = [str(status.tasks[task])]
    if (pace := status.paces.get(task)) and pace.calls_per_s:
        parts.append(_rate(pace.calls_per_s))
    if pace and pace.seconds_left is not None:
        parts.append(f"{_span(pace.seconds_left)} left")
    return ", ".join(parts)


def waiting(wait: "Wait", named: bool = True) -> str:
    task = f"{wait.task}: " if wait.task and named else ""
    count = f"{wait.count:,} " if wait.count else ""
    return f"{task}{count}{'running but ' * wait.started}waiting {wait.text}"


def _time_left(status: "Status") -> str:
    known = [
        (p.seconds_left, task) for task, p in status.paces.items() if p.seconds_left is not None
    ]
    if not known:
        return ""
    seconds, task = max(known)
    return f", about {_span(seconds)} left{f' for {task}' * (len(known) < len(status.paces))}"


def _about_task(status: "Status", task: str) -> Iterator[str]:
    yield from (waiting(wait, named=False) for wait in status.waits if wait.task == task)
    by_step: dict[int, list[Metric]] = {}
    for metric in status.metrics:
        if metric.task == task:
            by_step.setdefault(metric.step, []).append(metric)
    for step, metrics in by_step.items():
        values = ", ".join(
            f"{m.name} {'not finite' if m.value is None else format(m.value, '.5g')}"
            for m in metrics
        )
        yield f"step {step:,}, {_age(status, metrics[0].time)}: {values}"
    for checkpoint in status.checkpoints:
        if checkpoint.task == task:
            yield from _about_checkpoint(status, checkpoint)


def _about_checkpoint(status: "Status", checkpoint: "CheckpointStatus") -> Iterator[str]:
    def name(save: "Save", level: str) -> str:
        return f"checkpoint {level}: step {save.step:,}, {_age(status, save.time)}"

    memory, disk = checkpoint.memory, checkpoint.disk
    if memory and not (disk and disk.step == memory.step):
        survives = "lost processes, but not a lost node"
        if checkpoint.parity:
            survives = f"the loss of {counted(checkpoint.parity, 'node')}, but not the job's end"
        yield f"{name(memory, 'in memory')}; survives {survives}"
    if disk:
        yield f"{name(disk, 'on disk')}; survives the loss of every node, and the job's end"
    else:
        yield "no checkpoint on disk yet"


def _about_stream(stream: "StreamStatus") -> Iterator[str]:
    yield f"  stream {stream.name}: {stream}"
    if buffer := stream.buffer:
        threshold = f" (threshold {buffer.threshold:,})" if buffer.threshold else ""
        yield (
            f"    buffer {buffer.held:,}/{buffer.capacity:,} samples{threshold}, "
            f"in {_rate(buffer.in_per_s)}, out {_rate(buffer.out_per_s)}"
        )


def _nodes(status: "Status") -> Iterator[str]:
    """Those in use are named only while there are several to tell apart."""
    by_state: dict[str, list[str]] = {}
    for node in status.nodes:
        if not node.usable or (status.live and len(status.nodes) > 1):
            use = "busy" if node.busy_cpus else "idle"
            by_state.setdefault(use if node.state == "up" else node.state, []).append(node.name)
    return (f"{len(names):,} {state} ({listed(names)})" for state, names in by_state.items())


def _slots(status: "Status") -> Iterator[str]:
    for holder in status.holders:
        gpus = f"{holder.gpus:g} GPU{'s' * (holder.gpus != 1)}" if holder.gpus else ""
        memory = f"{holder.memory_mb:,} MB" if holder.memory_mb else ""
        amounts = filter(None, [counted(holder.cpus, "CPU"), gpus, memory])
        yield f"{holder.task} holds {listed(amounts)}"


def _about_failures(group: "FailureGroup") -> Iterator[str]:
    counts = {"failed": group.failed, "retried": group.retried}
    told = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    yield f"    {group.task}, {told}: {group.message}"
    if group.place:
        yield f"      {group.place}"


def _age(status: "Status", time: float) -> str:
    return f"{_span(status.updated - time)} {'ago' if status.live else 'before the end'}"


def _span(seconds: float) -> str:
    seconds = max(0, round(seconds))
    return f"{seconds} s" if seconds < 60 else str(datetime.timedelta(seconds=seconds))


def _rate(per_s: float) -> str:
    if 0 < per_s < 0.1:
        return f"{per_s * 60:.2g}/min"
    return f"{per_s:,.0f}/s" if per_s >= 10 else f"{per_s:.2g}/s"
