"""Sends scouts to nodes, by the step that starts a run's agents, and hears them out."""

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
from ranktide.workers.system.processes import MARKER_VARIABLE, describe_exit, tail

from .findings import Finding
from .probe_messages import VARIABLE, Orders, ReportReader, encode

POLL_S = 0.02
SLACK_S = 5  # so that a probe's own deadline, which names the probe, comes first
EXIT_LIMIT_S = 5
MOST_STEPS_AT_ONCE = 32


@dataclass
class Account:
    """What one node's scout has said."""

    findings: list[Finding] = field(default_factory=list)
    clock_ahead_s: tuple[float, float] | None = None  # of ours: at least, and at most
    complete: bool = False
    last_words: str = ""  # of its step, if it is not complete
    timed_out: bool = False


class Step:
    def __init__(self, orders: Orders, nodes: Sequence[Node]) -> None:
        self.accounts = {node.name: Account() for node in nodes}
        self._silence_limit_s = orders.timeout_s + max(SLACK_S, orders.patience_s)
        self._began, self._heard = time.time(), time.monotonic()
        self._reader, self._offset = ReportReader(), 0
        self._output, self._errors = memory_file("reports"), memory_file("errors")
        launch = orders.launcher.agent_launch(nodes)
        env = step_environment(os.environ) | launch.env | dict.fromkeys(THREAD_VARIABLES, "1")
        env |= {VARIABLE: encode(orders), MARKER_VARIABLE: f"{orders.marker}-scout"}
        self._process: subprocess.Popen[bytes] | None = None
        try:
            self._process = subprocess.Popen(
                [
                    *launch.argv,
                    sys.executable,
                    "-P",
                    "-m",
                    "ranktide.orchestrator.doctor.probe_main",
                ],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._errors,
                start_new_session=True,
            )
        except OSError as error:
            os.write(self._errors, os.fsencode(str(error)))

    def is_over(self) -> bool:
        """Take in what has been reported. Exit status 0 would prove nothing."""
        exited = self._process is None or self._process.poll() is not None
        while data := os.pread(self._output, 1 << 20, self._offset):
            self._offset += len(data)
            for name, report in self._reader.feed(data):
                account, self._heard = self.accounts[name], time.monotonic()
                for finding in report.findings:
                    finding.node = name
                account.findings += report.findings
                account.complete = report.last
                if account.clock_ahead_s is None:
                    account.clock_ahead_s = report.clock - time.time(), report.clock - self._began
        silent = time.monotonic() - self._heard > self._silence_limit_s
        return exited or silent or self._is_complete()

    def renew_patience(self) -> None:
        self._heard = time.monotonic()

    def close(self) -> None:
        process, words = self._process, tail(self._errors, lines=6)
        timed_out = bool(process and process.poll() is None)
        if process and not timed_out:
            words = words or f"its step {describe_exit(process.returncode)}"
        for account in self.accounts.values():
            if not account.complete:
                account.last_words = words or f"no word for {self._silence_limit_s:g} s"
                account.timed_out = timed_out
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
        return all(account.complete for account in self.accounts.values())


def scout(orders: Orders, nodes: Sequence[Node]) -> dict[str, Account]:
    """One bad node aborts a whole step, so the nodes that were cut short get smaller steps."""
    accounts = _scout_in_groups(orders, [nodes])
    missing, widest = nodes, len(nodes)
    while widest > 1:
        earlier, missing = missing, [n for n in nodes if not accounts[n.name].complete]
        fruitless = widest < len(nodes) and len(missing) == len(earlier)
        if not missing or fruitless:
            break
        widest = -(-len(missing) // MOST_STEPS_AT_ONCE)
        groups = [missing[start : start + widest] for start in range(0, len(missing), widest)]
        accounts |= _scout_in_groups(orders, groups)
    return accounts


def _scout_in_groups(orders: Orders, groups: Sequence[Sequence[Node]]) -> dict[str, Account]:
    with ExitStack() as stack:
        steps = [stack.enter_context(closing(Step(orders, group))) for group in groups]
        running = steps
        while running := [step for step in running if not step.is_over()]:
            time.sleep(POLL_S)
    return {name: account for step in steps for name, account in step.accounts.items()}
