"""Writes datasets as a keeper does, with no run."""

import numpy as np

from ranktide.streams.datasets.settings import Keep
from ranktide.streams.datasets.writing.folder import finish
from ranktide.streams.datasets.writing.shard_writer import ShardWriter
from ranktide.streams.samples import Batch


def add(writer, delivery, fields, first=0):
    count = len(next(iter(fields.values())))
    writer.add(Batch.of(fields, np.full(count, delivery), np.arange(first, first + count)))


def write(folder, members, keep=None, parameters=lambda member: {"n": member}, key="key", **sizes):
    """`members` gives pairs of a number and its stacked fields. Returns their keys."""
    writer, keys = ShardWriter(folder, keep or Keep(), **sizes), {}
    for member, fields in members:
        add(writer, member, fields)
        writer.accept(member, member, key, parameters(member))
        keys[member] = key
        if writer.full:
            writer.seal()
    writer.seal()
    writer.close()
    return keys


def make(folder, members, keep=None, **options):
    finish(folder, write(folder, members, keep, **options))
    return folder


def ramp(member, length=4):
    """Values that tell their member and index."""
    t = member * 1000 + np.arange(length)
    return {"t": t, "u": np.add.outer(t, np.arange(6).reshape(2, 3) / 8).astype(np.float32)}


def ramps(members, length=4):
    return [(member, ramp(member, length)) for member in members]
