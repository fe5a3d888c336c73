"""What a worker needs to make a task's function."""

from ..protocol.base import Record


class TaskCode(Record):
    """It travels as a blob."""

    name: str
    function: (
        bytes  # pickled together with a list of the script's functions and classes that it uses
    )
    written_names: frozenset[str]  # the variables that the script's functions visibly write to
    sources: int  # the blob that holds the user's modules
    search_path: list[bytes]
    script_lines: bytes  # pickled, by file
    library_state: bytes  # a LibraryState, pickled
    inert: bool  # whether its code has no way to a library's settings
    module_globals: bytes  # a Globals, pickled, or empty
    environment: dict[bytes, bytes | None]  # what the workflow has changed since the run began
