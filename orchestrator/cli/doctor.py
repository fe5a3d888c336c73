"""`ranktide doctor`: runs the checks, and prints what they found."""

import json
import os
import signal
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ranktide.common.text import plain
from ranktide.slurm.errors import SlurmError
from ranktide.slurm.profiles import Profile, load_profile
from ranktide.slurm.text import compress_hostlist

from ..doctor.findings import Check, Finding, Verdict, failed, passed, skipped, worst
from ..doctor.isolation import default_timeout_s, in_child
from ..doctor.runner import run_checks
from ..doctor.site_profile import write_profile
from ..platforms.detect import exit_unless_first_copy
from .submit.command import check_setup
from .terminal import MISUSED, CommandError, remark

JSON_VERSION = 1
MOST_SHOWN = 8  # findings of one check
_MARKS = {"failed": "FAIL", "warning": "warn", "passed": "ok", "skipped": "skip"}
_INDENT = " " * 8


def run_doctor(
    folder: Path,
    profile_name: str | None,
    timeout_s: float | None,
    as_json: bool,
    print_profile: bool,
) -> int:
    """Give the exit status."""
    if as_json and print_profile:
        raise CommandError(
            "--json and --print-profile exclude each other. Give one of them.", MISUSED
        )
    exit_unless_first_copy()
    timeout_s = timeout_s or default_timeout_s()
    for ending in (signal.SIGTERM, signal.SIGHUP):  # so that it still tidies up
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    if sys.stderr.isatty():
        remark(f"Checking. That takes seconds, and {timeout_s:g} s for each probe that hangs.")
    profile, finding = _load(profile_name, timeout_s)
    folder = Path(os.path.abspath(os.path.expanduser(folder)))
    findings = [finding, *run_checks(folder, profile, timeout_s)]
    checks = [_summarise(check, [f for f in findings if f.check is check]) for check in Check]
    ok = worst(findings) is not Verdict.FAILED
    if as_json:
        print(json.dumps({"version": JSON_VERSION, "ok": ok, "checks": checks}, indent=2))
    else:
        for line in _lines(checks):
            print(plain(line), file=sys.stderr if print_profile else sys.stdout)
    if print_profile:
        sys.stdout.buffer.write(write_profile(profile, findings).encode())
    return 0 if ok else 1


def _load(name: str | None, timeout_s: float) -> tuple[Profile, Finding]:
    """Load and check the profile as `submit` does, so that both accept the same ones."""
    remedy = "Correct it, or name another with --profile. The other checks ran without it."

    def load() -> Profile | Finding:
        try:
            check_setup(profile := load_profile(name))
        except (SlurmError, CommandError) as error:
            return failed(Check.PROFILE, str(error), remedy)
        return profile

    profile = in_child(Check.PROFILE, load, timeout_s, remedy)
    if isinstance(profile, Finding):
        return Profile(), profile
    if profile.path is None:
        return profile, skipped(Check.PROFILE, "there is none")
    unused = ", whose setup was not run" if profile.setup else ""
    return profile, passed(Check.PROFILE, f"{profile.path}{unused}")


def _summarise(check: Check, findings: Sequence[Finding]) -> dict[str, Any]:
    """Nodes that found the same share an entry."""
    alike = defaultdict(list)
    for finding in sorted(findings, key=lambda finding: list(Verdict).index(finding.verdict)):
        alike[finding.verdict, finding.text, finding.remedy].append(finding.node)
    entries = [
        {"verdict": verdict.value, "nodes": [*filter(None, nodes)], "text": text, "remedy": remedy}
        for (verdict, text, remedy), nodes in alike.items()
    ]
    return {"name": check.name.lower(), "verdict": worst(findings).value, "findings": entries}


def _lines(checks: Sequence[dict[str, Any]]) -> Iterator[str]:
    nodes = {node for check in checks for entry in check["findings"] for node in entry["nodes"]}
    for check in checks:
        title, entries = Check[check["name"].upper()].value, check["findings"]
        shown = entries[:MOST_SHOWN]
        for entry, following in zip(shown, [*shown[1:], None], strict=True):
            everywhere = not entry["nodes"] or set(entry["nodes"]) == nodes
            where = "" if everywhere else f" on {compress_hostlist(entry['nodes'])}"
            first, *quoted = entry["text"].split("\n")
            yield f"{_MARKS[entry['verdict']]:<6}{title}{where}: {first}"
            yield from (f"{_INDENT}| {line.expandtabs()}" for line in quoted)
            if entry["remedy"] and entry["remedy"] != (following and following["remedy"]):
                yield f"{_INDENT}{entry['remedy']}"
        if hidden := len(entries) - len(shown):
            yield f"{_INDENT}--json has {hidden} more."
    counts = Counter(check["verdict"] for check in checks)
    yield (
        f"{counts['failed']} failed, {counts['warning']} with warnings, {counts['passed']} passed, "
        f"{counts['skipped']} not run."
    )
