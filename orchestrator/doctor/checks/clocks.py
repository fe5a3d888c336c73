"""Compares each node's clock with the doctor's and the file server's.

Time limits are judged by a node's clock, and a run's last sign of life by the file server's.
"""

from ..findings import Check, Finding, Verdict
from ..probe_launch import ProbeResult

MOST_SKEW_S = 10
_REMEDY = "Ask the site to synchronise the clocks, or runs may misjudge their time limit."


def check(node: str, result: ProbeResult) -> Finding:
    """Only a certain difference counts, however long a message or a write has taken."""
    assert result.clock_ahead_s is not None
    least, most = result.clock_ahead_s
    ahead_s = {"this process": max(0, least) + min(0, most)}
    for finding in result.findings:
        if seconds := finding.facts.get("ahead_of_file_server_s"):
            ahead_s["the file server"] = float(seconds)
    other = max(ahead_s, key=lambda name: abs(ahead_s[name]))
    if abs(skew_s := ahead_s[other]) <= MOST_SKEW_S:
        text = f"no difference above {MOST_SKEW_S} s from {' or '.join(ahead_s)}"
        return Finding(Check.CLOCKS, Verdict.PASSED, text, node=node)
    text = f"{abs(skew_s):,.0f} s {'ahead of' if skew_s > 0 else 'behind'} {other}"
    return Finding(Check.CLOCKS, Verdict.FAILED, text, _REMEDY, node)
