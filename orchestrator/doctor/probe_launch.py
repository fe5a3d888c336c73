"""Starts probes on nodes in the way that a run starts its agents, and collects their reports."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field

from ranktide.common.launch.environment import step_environment
from ranktide.common.launch.layout import Node
from ranktide.workers.ipc.memfd import memory_file
from ranktide.workers.system.machine import THREAD_VARIABLES
from ranktide.workers.system.processes import MARKER_VARIABLE, describe_exit, start_detached, tail

from .findings import Finding
from .probe_messages import REQUEST_VARIABLE, ProbeRequest, ReportReader, encode_request

POLL_S = 0.02
SLACK_S = 5  # so that a probe's own deadline, which names the probe, comes first
EXIT_LIMIT_S = 5
MOST_STEPS_AT_ONCE = 32


@dataclass
class ProbeResult:
    """What one node's probe has reported."""

    findings: list[Finding] = field(default_factory=list)
    clock_ahead_s: tuple[float, float] | None = None  # of the doctor's: least and most
    complete: bool = False
    exit_report: str = ""  # how its step ended, if it is not complete
    timed_out: bool = False


class ProbeStep:
    """One launch of probes, on one node or several."""

    def __init__(self, request: ProbeRequest, nodes: Sequence[Node]) -> None:
        self.results = {node.name: ProbeResult() for node in nodes}
        self._silence_limit_s = request.timeout_s + max(SLACK_S, request.patience_s)
        self._began, self._heard = time.time(), time.monotonic()
        self._reader, self._offset = ReportReader(), 0
        self._output, self._errors = memory_file("reports"), memory_file("errors")
        launch = request.launcher.agent_launch(nodes)
        env = step_environment(os.environ) | launch.env | dict.fromkeys(THREAD_VARIABLES, "1")
        env[REQUEST_VARIABLE] = encode_request(request)
        env[MARKER_VARIABLE] = f"{request.marker}-probe"
        self._process: subprocess.Popen[bytes] | None = None
        argv = [*launch.argv, sys.executable, "-P", "-m", "ranktide.orchestrator.doctor.probe_main"]
        try:
            self._process = start_detached(argv, env, self._output, self._errors)
        except OSError as error:
            os.write(self._errors, os.fsencode(str(error)))

    def is_over(self) -> bool:
        """Take in what has been reported. Exit status 0 would prove nothing."""
        exited = self._process is None or self._process.poll() is not None
        while data := os.pread(self._output, 1 << 20, self._offset):
            self._offset += len(data)
            for name, report in self._reader.feed(data):
                result, self._heard = self.results[name], time.monotonic()
                for finding in report.findings:
                    finding.node = name
                result.findings += report.findings
                result.complete = report.last
                if result.clock_ahead_s is None:
                    result.clock_ahead_s = report.clock - time.time(), report.clock - self._began
        silent = time.monotonic() - self._heard > self._silence_limit_s
        return exited or silent or self._is_complete()

    def restart_timeout(self) -> None:
        self._heard = time.monotonic()

    def close(self) -> None:
        process, words = self._process, tail(self._errors, lines=6)
        timed_out = bool(process and process.poll() is None)
        if process and not timed_out:
            words = words or f"its step {describe_exit(process.returncode)}"
        for result in self.results.values():
            if not result.complete:
                result.exit_report = words or f"no word for {self._silence_limit_s:g} s"
                result.timed_out = timed_out
        if process:
            # On SIGTERM srun ends its tasks. One that spans a dead node may never exit.
            endings = [process.terminate, process.kill]
            for end in [process.poll, *endings] if self._is_complete() else endings:
                end()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(EXIT_LIMIT_S)
        os.close(self._output)
        os.close(self._errors)

    def _is_complete(self) -> bool:
        return all(result.complete for result in self.results.values())


def run_probes(request: ProbeRequest, nodes: Sequence[Node]) -> dict[str, ProbeResult]:
    """One bad node aborts a whole step, so the nodes that were cut short get smaller steps."""
    results = _probe_in_batches(request, [nodes])
    missing, widest = nodes, len(nodes)
    while widest > 1:
        earlier, missing = missing, [n for n in nodes if not results[n.name].complete]
        fruitless = widest < len(nodes) and len(missing) == len(earlier)
        if not missing or fruitless:
            break
        widest = -(-len(missing) // MOST_STEPS_AT_ONCE)
        batches = [missing[start : start + widest] for start in range(0, len(missing), widest)]
        results |= _probe_in_batches(request, batches)
    return results


def _probe_in_batches(
    request: ProbeRequest, batches: Sequence[Sequence[Node]]
) -> dict[str, ProbeResult]:
    with ExitStack() as stack:
        steps = [stack.enter_context(closing(ProbeStep(request, batch))) for batch in batches]
        running = steps
        while running := [step for step in running if not step.is_over()]:
            time.sleep(POLL_S)
    return {name: result for step in steps for name, result in step.results.items()}
