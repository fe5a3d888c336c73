"""A reader of samples that are all at hand, for calling a task directly."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from ..buffers import Fifo
from ..protocol.checkpoint_parts import GIVEN_FORMAT, Part, Parts, foreign
from ..protocol.host import StreamProgress
from ..reader import Reader
from ..receiving.sample_buffer import SampleBuffer
from ..samples import Sample
from ..schema import Schema
from ..writer import Writer
from .distributor import BatchDistributor
from .reader_group import ReaderGroup


class ListReader(Reader):
    """Its checkpoint is a place in the list, as the samples' identities need not be distinct."""

    def __init__(self, samples: Iterable[Mapping[str, Any]]) -> None:
        given, checked = list(samples), Writer.collect(finite=False)
        for sample in given:
            checked.put(**sample)
        store = SampleBuffer(Fifo(max(1, len(given))), rank=0)
        with store.lock:
            if given:
                store.adopt(schema := Schema.of(checked.samples[0]))
            for original, sample in zip(given, checked.samples, strict=True):
                record = np.empty((1, schema.record_bytes), np.uint8)
                for name, column in schema.columns(record).items():
                    column[0] = sample[name]
                identity = original if isinstance(original, Sample) else sample
                store.add(record, identity.member, identity.index)
        dealer = BatchDistributor(
            store,
            receive=lambda enough, timeout_s: enough(),
            team=ReaderGroup(None),
            supply=lambda: StreamProgress(1, 1, ended=True),
            host=_NoHost(),
        )
        # No batch or peek is too large for samples that are all here already.
        super().__init__("of samples", Fifo(2**62), dealer)

    def checkpoint_part(self) -> Part:
        in_doubt = len(self._latest[0]) if self._latest_in_doubt and self._latest else 0
        return {
            "format": GIVEN_FORMAT,
            "samples": self._store.received,
            "given": self._store.policy.used - in_doubt,
            "progress": self.progress,
            "step": self._batcher.step - self._latest_in_doubt,
            "peeked_for": self._peeked_for,
        }

    def accepts_parts(self, parts: Parts) -> str | None:
        self._check_restorable()
        if reason := foreign(parts, GIVEN_FORMAT):
            return reason
        if len({(part["samples"], part["given"]) for part in parts}) > 1:
            return "its ranks were at different places in the samples of Reader.of"
        if parts and parts[0]["samples"] != self._store.received:
            return f"Reader.of had {parts[0]['samples']} samples, and has {self._store.received}"
        return None

    def restore_parts(self, parts: Parts) -> None:
        self._check_restorable()
        store = self._store
        with store.lock:
            store.settle()
            if parts:
                self._resume(parts)
                if self._peeked_for:
                    self._peeked = store.oldest(self._peeked_for)
                self._consuming = bool(store.policy.draw(int(parts[0]["given"])))


class _NoHost:
    def waiting(self) -> AbstractContextManager[None]:
        return nullcontext()

    def stopping(self) -> bool:
        return False

    def saves_at_stop(self) -> None:
        pass

    def notify(self, text: str) -> None:
        warnings.warn(text, stacklevel=2)

    def differs(self, text: str) -> None:
        self.notify(text)

    def roster(self, members: Iterable[int]) -> bytes:
        return b""

    def check_rosters(self, tokens: Sequence[bytes]) -> str | None:
        return None

    def announce(self, complete: Sequence[tuple[int, int]]) -> None:
        pass
