from ranktide.collectives.transport.peer_watch import NOTE_BYTES, Note, NoteKind


def test_a_note_that_is_seen_half_written_says_nothing():
    """A weakly ordered processor may show a neighbour any part of the new bytes."""
    note = Note(NoteKind.LEFT, 8, "rank 1 closed after 7 collectives")
    new = note.pack()
    assert Note.unpack(new) == note
    for old in (bytes(NOTE_BYTES), Note(NoteKind.HELD_UP, 5, "rank 2").pack()):
        for cut in range(8, NOTE_BYTES, 8):
            for torn in (new[:cut] + old[cut:], old[:cut] + new[cut:]):
                assert torn in (old, new) or Note.unpack(torn).kind == NoteKind.NOTHING
