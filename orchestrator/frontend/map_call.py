"""Turns the items of one map into calls."""

import pickle
import threading
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from msgspec.msgpack import encode
from xxhash import xxh3_128_digest

from ranktide.streams.datasets.parameters import describe, describe_batch
from ranktide.streams.errors import StreamError

from ..control.calls.call import Call, Plan
from ..control.calls.failure import CallFailure
from ..ensemble import Ensemble
from ..futures import TaskFuture
from ..keys.additions import KeyAdditions, merge_additions
from ..keys.call_key import KeyBasis
from ..keys.seeds import Seeds
from ..randomness.generator_lists import GeneratorList
from ..randomness.random_use import RandomUse
from ..randomness.workflow_seed import seed_additions, workflow_seed
from ..scheduling.events import Demand
from .arguments import Arguments
from .batching import Packed
from .deadlock_check import StreamDependencies
from .definitions import dump

if TYPE_CHECKING:
    from .call_builder import CallBuilder

SCALARS = frozenset({int, float, str})
EncodedItem = tuple[
    bytes, bytes, bytes, tuple[TaskFuture[Any], ...], bytes, KeyAdditions, RandomUse
]
"""Its pickle, the digests of its value and code, its futures, parameters, additions and reach."""


@dataclass
class SeedGroup:
    """The submitted calls of one task, or its maps with the same shared arguments."""

    seeds: Seeds = field(default_factory=Seeds)
    last_feeding: dict[Demand, threading.Event] = field(default_factory=dict)


class MapCall:
    def __init__(
        self,
        preparer: "CallBuilder",
        plan: Plan,
        ties: StreamDependencies,
        basis: KeyBasis,
        shared: Arguments,
        rng_use: RandomUse,
        family: SeedGroup,
        rng_lists: list[GeneratorList],
    ) -> None:
        self.plan, self.ties, self.family = plan, ties, family
        self._preparer = preparer
        self._basis = basis
        self._shared = shared
        self._kept = any(stream._shelf for stream in shared.streams("writer"))
        self._what = f"An item for {plan.name}"
        self._rng_use, self._rng_lists = rng_use, rng_lists
        self._seeding = workflow_seed()  # now, since items are read while the workflow goes on
        self._seed_additions = seed_additions(self._seeding)

    def expect(self, size: int | None) -> None:
        """Refuse what this many items must not share, before any of them runs."""
        if self._rng_use.draws and size != 0:
            to_many = size is None or size > (self.plan.batch or 1)
            rng_use = self._rng_use
            self._preparer.generators.register(
                self.plan.name, rng_use.generators, rng_use.reseeded, to_many
            )

    def encode(self, item: Any) -> EncodedItem | CallFailure:
        for rng_list in self._rng_lists:
            try:
                chosen = rng_list.chosen({rng_list.parameter: item})
                self._preparer.generators.register(self.plan.name, chosen, self._rng_use.reseeded)
            except ValueError as error:
                return CallFailure(error)
        if type(item) in SCALARS:  # their pickles are as stable as any digest
            payload = pickle.dumps(item, 5)
            return payload, payload, b"", (), self._parameters(item), {}, self._rng_use
        try:
            value, canonical = (item[1:], item.canonical()) if self.plan.batch else (item, item)
            arguments = Arguments(self._preparer, self._what, canonical)
            if arguments.ends:
                raise StreamError("Pass a stream's writer as a keyword of map, not in an item.")
            if needs := arguments.needs:
                writes = {*self._shared.streams("writer")}
                StreamDependencies.of_task(self.plan.name, (f._ties for f in needs), set(), writes)
            if arguments.code or arguments.inherited:
                value, added = self._preparer.definitions.with_globals(
                    self.plan.definition, value, arguments.code, arguments.inherited
                )
                if added:
                    arguments.additions = merge_additions(arguments.additions, added)
            payload = dump(value, self._what, arguments.plain)
            parameters = self._parameters(item)
            rng_use = self._rng_use if arguments.plain else self._rng_use_with(arguments, item)
        except Exception as error:
            return CallFailure(error)
        return (
            payload,
            arguments.digest,
            arguments.code_digest,
            needs,
            parameters,
            arguments.additions,
            rng_use,
        )

    def call(
        self, item: EncodedItem | CallFailure, ensemble: Ensemble[Any, Any], index: int
    ) -> Call:
        number = next(self._preparer.numbers)
        if isinstance(item, CallFailure):
            return Call(number, self.plan, b"", 0, bytes(16), ensemble, index, (), stillborn=item)
        payload, digest, code, needs, parameters, additions, rng_use = item
        identity = xxh3_128_digest(self._shared.digest + digest)
        seed = self.family.seeds.draw(identity)
        needs = self._shared.needs + needs
        seeding = self._seeding if rng_use.draws or needs else b""
        if seeding and self._seed_additions:
            additions = additions | self._seed_additions
        key, former = self._basis.keys(identity + seed.to_bytes(4) + code, additions)
        return Call(
            number, self.plan, payload, seed, key, ensemble, index, needs, None, parameters, former,
            seeding, rng_use if needs else None,
        )  # fmt: skip

    def _rng_use_with(self, arguments: Arguments, item: Any) -> RandomUse:
        if type(item) is Packed:
            columns = dict(zip(item.names, item.values, strict=True)) if item.names else item.values
            rng_use = arguments.rng_use("the items", columns)
        else:
            rng_use = arguments.rng_use("the item", item)
        own = rng_use.generators[:]
        rng_use.merge(self._rng_use)
        if rng_use.draws:
            generators = own if self._rng_use.draws else rng_use.generators  # see `expect`
            self._preparer.generators.register(self.plan.name, generators, rng_use.reseeded)
        return rng_use

    def _parameters(self, item: Any) -> bytes:
        if not self._kept:
            return b""
        return encode(describe_batch(*item[1:]) if type(item) is Packed else describe(item))
