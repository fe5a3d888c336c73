"""The buffer behind `Reader.of`, whose samples are all at hand."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..buffers import Fifo
from ..protocol.host import NoHost, StreamProgress
from ..receiving.sample_buffer import SampleBuffer
from ..samples import Sample
from ..schema import Schema
from ..writer import Writer
from .batcher import Batcher
from .distributor import BatchDistributor
from .reader_group import ReaderGroup


def batcher_for(samples: Iterable[Mapping[str, Any]]) -> Batcher:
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
        host=NoHost(),
    )
    # No batch or peek is too large for samples that are all here already.
    return Batcher("of samples", Fifo(2**62), dealer)
