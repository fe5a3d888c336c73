import re

import pytest
from manual_pages import MANUAL, spans
from public_surface import COMMANDS, SNAPSHOT, describe, exports, flags_of, workflow_flags

from support import ROOT


@pytest.fixture(scope="module")
def surface():
    return describe()


def names_in(*pages):
    return {name for page in pages for span in spans(page) for name in re.findall(r"[\w-]+", span)}


def test_nothing_public_has_gone_or_changed(surface):
    gone = [line for line in SNAPSHOT.read_text().splitlines() if line not in surface]
    assert not gone, "Users rely on these. If you only added an option, run `make surface`."


def test_additions_are_recorded(surface):
    recorded = SNAPSHOT.read_text().splitlines()
    added = [line for line in surface if line not in recorded]
    assert not added, "These become permanent. Make them private, or run `make surface`."


def test_the_reference_has_every_exported_name():
    assert not exports().keys() - names_in(ROOT / "docs/reference.md")


def test_troubleshooting_has_every_exported_error():
    classes = [value for _, value in exports().values() if isinstance(value, type)]
    errors = {cls.__name__ for cls in classes if issubclass(cls, BaseException)}
    assert errors and not errors - names_in(ROOT / "docs/troubleshooting.md")


def test_the_manual_names_every_method_and_attribute(surface):
    named = names_in(*MANUAL)
    members = [found for line in surface if (found := re.match(r"[A-Z]\w+\.([a-z]\w*)", line))]
    assert members and not [member[0] for member in members if member[1] not in named]


def test_the_manual_names_every_command_and_flag():
    named = names_in(*MANUAL)
    spellings = [[name] for name in [*COMMANDS, *workflow_flags()]]
    for command in COMMANDS.values():
        spellings += [flags for _, flags in flags_of(command) if flags[0].startswith("-")]
    assert not [words for words in spellings if not named.intersection(words)]
