from collections import deque
from random import Random

import pytest

from ranktide.orchestrator.control.nodes.health import NodeHealth


def set_aside(failure_rates, calls, rng):
    """Retries run elsewhere, and in bursts."""
    health, accused, successes = NodeHealth(), set(), 0
    retries = deque()
    for call in range(calls):
        burst = [retries.popleft() for _ in range(len(retries))] if call % 50 == 0 else []
        for failed_on in [set(), *burst]:
            node = rng.choice(sorted(failure_rates.keys() - failed_on or failure_rates))
            if rng.random() < failure_rates[node]:
                health.failed("solve", [node])
                retries.append(failed_on | {node})
            else:
                successes += 1
                accused.update(health.succeeded("solve", [node], failed_on, successes))
    return accused


@pytest.mark.parametrize("usual", [0, 0.05, 0.4])
def test_only_a_node_that_fails_beyond_chance_is_set_aside(usual):
    rates = dict.fromkeys("abc", usual)
    assert set_aside(rates, 30_000, Random(0)) == set()
    assert set_aside(rates | {"b": 1}, 300, Random(0)) == {"b"}
