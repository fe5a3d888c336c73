"""Teaches `multiprocessing` to send the script's functions and classes between a task's processes.

In plain Python they go by name, and a spawned child runs the script's top level to get them. Here
that could start a second run. So they go by token: a forked child has them already, and a spawned
one loads the task's definition as a worker does. As in plain Python, each process then has one copy
of a function's globals, which a pool's initializer can fill.
"""

import multiprocessing
import os
import pickle
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from multiprocessing import reduction, spawn
from typing import Any, NamedTuple, NoReturn

from ..calls.code_cache import CodeCache
from ..pickling import tensors
from ..pickling.special_cases import PickledCall
from ..pickling.values import dump_for_workers
from ..protocol.messages import CallRequest
from ..uses import hooks, recorder
from .tokens import by_token, is_of_script, token_of


class ChildCode(NamedTuple):
    """What a spawned child loads before anything else."""

    definition: int
    blobs: dict[int, bytes]  # the definition, and the user's modules
    arguments: bytes  # the script's functions and classes among the call's arguments, by token
    tokens: frozenset[bytes]  # of all the code that the child then has


def code_of(call: CallRequest | None, cache: CodeCache) -> ChildCode | None:
    if call is None:
        return None
    blobs: Mapping[int, bytes] = cache.blobs
    sources = cache.look_up(call.definition).definition.sources
    results = call.bindings.results.values() if call.bindings else ()
    pickles = [call.payload, *(blobs[blob] for blob in (call.shared, *results) if blob)]
    loaded = dict(by_token)
    defined = {token for token in loaded if token in blobs[call.definition]}
    passed = {
        token: value
        for token, value in loaded.items()
        if token not in defined and any(token in data for data in pickles)
    }
    try:
        arguments = dump_for_workers(passed)
    except Exception:  # the task has put something like a lock among their globals
        arguments = dump_for_workers(passed := {})
    needed = {blob: blobs[blob] for blob in (call.definition, sources)}
    return ChildCode(call.definition, needed, arguments, frozenset({*defined, *passed}))


class ChildSupport:
    """Hooks `multiprocessing` in a task's process or in its child. Make only one in a process."""

    def __init__(
        self, code: Callable[[], ChildCode | None], common: frozenset[bytes] = frozenset()
    ):
        self._code = code
        self._common = common  # the tokens that this process and all its relatives know
        self._preparation_data = spawn.get_preparation_data
        spawn.get_preparation_data = self._prepare_spawn
        reduction.ForkingPickler.reducer_override = self._reduce  # type: ignore[assignment]
        os.register_at_fork(before=lambda: self._add_child(frozenset(by_token)))

    def _add_child(self, tokens: frozenset[bytes]) -> None:
        alone = not (multiprocessing.active_children() or multiprocessing.parent_process())
        self._common = tokens if alone else self._common & tokens

    def _prepare_spawn(self, name: str) -> dict[str, Any]:
        data = self._preparation_data(name)
        data.pop("init_main_from_name", None)  # that is the worker's program
        if code := self._code():
            self._add_child(code.tokens)
            uses = recorder.current.for_spawned_child() if recorder.current else None
            settings = dict(os.environb), uses, tensors.rank_device
            data["ranktide"] = PickledCall(_start, code, self._common, *settings)
        return data

    def _reduce(self, value: Any) -> Any:
        if not is_of_script(value):
            return NotImplemented
        token = token_of.get(value)
        if token is None:  # the task has made it
            return pickle.loads, (dump_for_workers(value),)
        copy = None
        if token not in self._common:  # a pool has outlived the call that started it
            with suppress(Exception):
                copy = dump_for_workers(value)
        return _find, (token, value.__qualname__, copy)


_kept: list[object] = []  # tokens keep nothing alive


def _start(
    code: ChildCode,
    common: frozenset[bytes],
    environment: dict[bytes, bytes],
    uses: recorder.ChildRecording | None,
    device: str | None,
) -> None:
    tensors.rank_device = device
    ChildSupport(lambda: code, common)
    cache = CodeCache(print)
    cache.blobs.update(code.blobs)
    try:
        cache.function(cache.look_up(code.definition))
        passed = pickle.loads(code.arguments)
    except Exception:  # a pool would replace a child that died here, for ever
        traceback.print_exc()
        passed = {}
    for token, value in passed.items():
        by_token[token], token_of[value] = value, token
    _kept.extend((cache, passed))
    # A fork server has the environment of the call that first needed it.
    os.environb.clear()
    os.environb.update(environment)
    if uses:
        hooks.install()
        uses.begin()


def _find(token: bytes, name: str, copy: bytes | None) -> Any:
    if (value := by_token.get(token)) is not None:
        return value
    # An error here would lose the message, and its pool would wait for ever.
    return pickle.loads(copy) if copy else partial(_refuse, name)


def _refuse(name: str, *_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        f"This child process could not load {name} from the workflow's script. Start its pool in "
        "the call that uses it, and look for an earlier error in the task's output."
    )
