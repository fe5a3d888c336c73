"""Finds the digest, code, futures and stream ends of a call's arguments."""

from collections.abc import Sequence
from typing import Any

from ..control.controller import Controller
from ..futures import FutureOwner, TaskFuture
from ..keys.additions import merge_additions
from ..keys.value_digest import Walker
from ..randomness.random_use import RandomUse
from ..workflow_state.modules.module_globals import GlobalsUsed
from .definitions import Definitions, unpicklable
from .stream_handle import StreamEnd, StreamHandle


class Arguments:
    """What a walk over some arguments found."""

    def __init__(
        self, controller: Controller, definitions: Definitions, what: str, value: Any
    ) -> None:
        walker = Walker(as_format_1=controller.has_format_1)
        try:
            self.digest = walker.digest(value)
        except Exception as error:
            raise unpicklable(what, error) from error
        self.plain = walker.plain
        self.objects = [] if walker.plain else walker.objects()
        self.code = list(map(definitions.fingerprint, walker.code))
        self.code_digest = b"".join(one.digest for one in self.code) if self.code else b""
        self.additions = walker.additions
        for code in walker.code_in_options:
            self.code.append(fingerprint := definitions.fingerprint(code))
            self.additions = merge_additions(self.additions, fingerprint.as_additions())
        if self.code:
            self.additions = merge_additions(self.additions, *(f.additions for f in self.code))
        self.needs: tuple[FutureOwner, ...] = ()
        self.inherited: Sequence[GlobalsUsed] = ()
        self.ends: list[StreamEnd] = []
        for found in walker.placeholders:
            assert isinstance(found, TaskFuture | StreamEnd)
            owner = found.owner if isinstance(found, TaskFuture) else found.stream
            if owner.controller is not controller:
                raise ValueError(f"{found!r} belongs to another Run. Pass a result instead.")
            if isinstance(found, StreamEnd):
                self.ends.append(found)
        if walker.placeholders:
            self.needs = tuple(f.owner for f in walker.placeholders if isinstance(f, TaskFuture))
            self.inherited = definitions.inherited(c for f in self.needs for c in f.code)

    def streams(self, kind: str) -> list[StreamHandle]:
        return [end.stream for end in self.ends if end.kind == kind]

    def rng_use(self, label: str, value: Any) -> RandomUse:
        """`value` holds the arguments as their user knows them. It uses up `objects`."""
        rng_use = RandomUse()
        rng_use.add(label, value, self.objects)
        self.objects = []  # some are the walk's own copies, which a long map must not keep
        for fingerprint in self.code:
            rng_use.merge(fingerprint.rng_use)
        return rng_use
