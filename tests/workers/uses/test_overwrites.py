"""A file that the run's own calls write in each round, over several starts."""

from contextlib import contextmanager

import pytest

from ranktide.common.run_folder import RunFolder
from ranktide.orchestrator.resume.journal import Journal
from ranktide.orchestrator.resume.journal_reader import JournalReader
from ranktide.orchestrator.resume.uses.overwrites import Overwrites

FIRST, SECOND = b"1" * 16, b"2" * 16


@pytest.fixture
def start(tmp_path):
    (tmp_path / "journal").mkdir()
    numbers = iter(range(1, 10))

    @contextmanager
    def start():
        history, journal = JournalReader(tmp_path), Journal(RunFolder(tmp_path, next(numbers)))
        yield Overwrites("/study", history, journal)
        journal.flush(), journal.close(), history.close()

    return start


def test_only_a_content_that_a_call_wrote_is_excused(start):
    with start() as files:
        files.note_use(FIRST, b"model")
        files.note_outputs([b"model"], [b"model"])
    with start() as files:
        files.note_use(SECOND, b"/study/model")
        files.note_outputs([b"./model"], [])
    with start() as files:
        assert (files.excuses(FIRST), files.excuses(SECOND)) == (False, True)


@pytest.mark.parametrize("reader_comes_first", [True, False])
def test_a_reader_follows_a_writer_that_has_run_again_before_it(start, reader_comes_first):
    with start() as files:
        files.note_outputs([b"model"], [b"model"])
        files.note_use(FIRST, b"model")
        files.note_outputs([b"model"], [b"model"])
    with start() as files:
        assert not reader_comes_first or files.excuses(FIRST)
        files.note_outputs([b"model"], [b"model"])
    with start() as files:
        assert files.excuses(FIRST) == reader_comes_first


def test_an_input_that_is_edited_while_calls_run_excuses_none(start):
    with start() as files:
        files.note_outputs([b"mesh"], [])
        files.note_use(FIRST, b"mesh")
        files.note_outputs([b"mesh"], [])
    with start() as files:
        assert not files.excuses(FIRST)
