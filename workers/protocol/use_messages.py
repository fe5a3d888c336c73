"""What a rank tells the controller of a call's uses."""

from collections.abc import Iterable, Mapping
from types import CodeType
from typing import Any, Literal

from msgspec import Struct

from ..uses.files import Stamp
from . import Message

UseKind = Literal["file", "program", "shared library", "variable"]
ABSENT = b""
"""The digest of a file that is missing, or of a variable that is not set."""
OF_THE_SYSTEM = b"system"
"""The digest of any program that the operating system supplies."""
SCRIPT = "__main__"
"""Its globals belong to one task's definition, unlike those of other modules."""
SHARED = "shared arguments"
FOUND_CODE = "modules that were found at run time"


def scope_of(code: CodeType, namespace: Mapping[str, Any]) -> str:
    """Names the outermost function around some code, alike in the workflow and on a worker."""
    module = str(namespace.get("__name__"))
    return module if module == SCRIPT else f"{module}:{code.co_qualname.partition('.<locals>')[0]}"


def open_in(module: str) -> str:
    """The scope of files that a module opens at import and keeps open. No key has their data."""
    return f"{module}:<open files>"


def module_of(scope: str) -> str:
    return scope.partition(":")[0]


class Use(Struct, array_like=True, gc=False, frozen=True):
    kind: UseKind
    name: bytes  # a relative path starts at the run's working folder
    digest: bytes = b""  # the controller supplies a variable's
    stamp: Stamp | None = None  # if the same stamp means the same content
    found_as: tuple[bytes, ...] = ()
    """A program's name on PATH, or the program that needs a shared library and its name there."""
    staged: bool = False  # in a temporary folder, so the next job may not have it


class Used(Message):
    """What has been added since the last such message of this call and rank."""

    ticket: int
    uses: list[Use]
    outputs: list[bytes]
    cached: dict[str, list[Use]]
    """Uses that later calls on this worker may share unseen, by the scope that may hold them."""
    saving: bool = False  # a checkpoint follows
    written: tuple[bytes, ...] = ()
    """The outputs that it opened to write. Somebody else may have edited the others."""


def merged(reports: Iterable[Used | None]) -> Used | None:
    """Those of a call's ranks, as one."""
    if not (present := list(filter(None, reports))):
        return None
    cached: dict[str, dict[Use, None]] = {}
    for report in present:
        for scope, uses in report.cached.items():
            cached.setdefault(scope, {}).update(dict.fromkeys(uses))
    return Used(
        present[0].ticket,
        list(dict.fromkeys(use for report in present for use in report.uses)),
        list({name for report in present for name in report.outputs}),
        {scope: list(uses) for scope, uses in cached.items()},
        written=tuple(name for report in present for name in report.written),
    )
