"""Digests a function's bytecode, without comments and line numbers, and lists what it refers to."""

import dis
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from ranktide.common.introspection import nested

from .value_digest import Walker


class CodeAnalysis(NamedTuple):
    digest: bytes
    lookups: tuple[tuple[str, ...], ...]  # a global's name, and the attributes taken from it
    imports: tuple[tuple[str, tuple[str, ...], int], ...]  # module, names and level
    keywords: frozenset[str]  # of the arguments that it passes by name


@lru_cache(maxsize=4096)
def analyse(code: CodeType) -> CodeAnalysis:
    lookups: dict[tuple[str, ...], None] = {}
    imports = []
    for part in nested(code):
        steps = [step for step in dis.get_instructions(part) if step.opname != "EXTENDED_ARG"]
        for position, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                chain = [step.argval]
                while steps[position + len(chain)].opname in ("LOAD_ATTR", "LOAD_METHOD"):
                    chain.append(steps[position + len(chain)].argval)
                lookups[tuple(chain)] = None
            elif step.opname == "IMPORT_NAME":
                level, names = (earlier.argval for earlier in steps[position - 2 : position])
                imports.append((step.argval, names or (), level))
    digest = Walker().digest(tuple(_without_positions(part) for part in nested(code)))
    tuples = (one for part in nested(code) for one in part.co_consts if type(one) is tuple)
    keywords = frozenset(word for words in tuples for word in words if type(word) is str)
    return CodeAnalysis(digest, tuple(lookups), tuple(imports), keywords)


def _without_positions(code: CodeType) -> tuple[Any, ...]:
    constants = tuple("<code>" if isinstance(c, CodeType) else c for c in code.co_consts)
    counts = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags)
    names = (code.co_names, code.co_varnames, code.co_freevars)
    return code.co_code, code.co_exceptiontable, constants, counts, names
