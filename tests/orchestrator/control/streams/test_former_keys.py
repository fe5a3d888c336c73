"""Which members count as those that a checkpoint of the first release learnt from."""

from types import SimpleNamespace

import pytest

from ranktide.orchestrator.control.streams.roster import possible_keys
from ranktide.orchestrator.keys.additions import KeyAddition
from ranktide.orchestrator.keys.call_key import Format1Keys


class Call(SimpleNamespace):
    __hash__ = object.__hash__


def call(name, key="new", alters_results=False):
    keys = (f"{name} finite", f"{name} plain")
    former = Format1Keys(keys, {"a setting": KeyAddition(b"", alters_results)}, (f"{name} new", ""))
    return Call(key=f"{name} {key}", former=former)


@pytest.mark.parametrize(
    ("calls", "claimed", "is_possible"),
    [
        ([call("a"), call("b")], [], True),
        ([call("a", "plain"), call("b")], ["a plain"], True),
        ([call("a"), call("b")], ["a plain"], False),  # other settings have taken that key
        ([call("a"), call("b", "changed")], [], False),
        ([call("a", alters_results=True), call("b", alters_results=True)], [], False),
        ([call("a", "plain", True), call("b", alters_results=True)], ["a plain"], True),
    ],
)
def test_only_members_that_have_not_changed_count_under_their_old_keys(calls, claimed, is_possible):
    assert (["a plain", "b plain"] in possible_keys(calls, claimed)) == is_possible
