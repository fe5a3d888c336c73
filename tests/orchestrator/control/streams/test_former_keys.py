"""Which members count as those that a checkpoint of the first release learnt from."""

from types import SimpleNamespace

import pytest

from ranktide.orchestrator.control.streams.former_keys import possible_keys
from ranktide.orchestrator.keys.additions import Addition
from ranktide.orchestrator.keys.call_key import FormerKeys


class Job(SimpleNamespace):
    __hash__ = object.__hash__


def job(name, key="new", alters_results=False):
    keys = (f"{name} finite", f"{name} plain")
    former = FormerKeys(keys, {"a setting": Addition(b"", alters_results)}, (f"{name} new", ""))
    return Job(key=f"{name} {key}", former=former)


@pytest.mark.parametrize(
    ("jobs", "claimed", "is_possible"),
    [
        ([job("a"), job("b")], [], True),
        ([job("a", "plain"), job("b")], ["a plain"], True),
        ([job("a"), job("b")], ["a plain"], False),  # other settings have taken that key
        ([job("a"), job("b", "changed")], [], False),
        ([job("a", alters_results=True), job("b", alters_results=True)], [], False),
        ([job("a", "plain", True), job("b", alters_results=True)], ["a plain"], True),
    ],
)
def test_only_members_that_have_not_changed_count_under_their_old_keys(jobs, claimed, is_possible):
    assert (["a plain", "b plain"] in possible_keys(jobs, claimed)) == is_possible
