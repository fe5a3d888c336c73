"""The one file that shows all members to any HDF5 reader, and marks its folder complete."""

from pathlib import Path

import h5py
import numpy as np

from ranktide.common.hdf5_sink import Hdf5Sink
from ranktide.streams.samples import Array
from ranktide.streams.schema import Field

from .. import tables
from ..catalogue import SHARDS, VIRTUAL_FILE, Catalogue
from ..files import creating, link_name
from ..reading import FieldArray, RowLayout
from .columns import stored_type

# HDF5 takes long over many mappings. Past this many, a field whose runs are tiny is copied.
MOST_MAPPINGS = 2000
_SMALLEST_MAPPING_BYTES = 64 << 10
_STEP_BYTES = 16 << 20


def write_virtual_file(folder: Path, catalogue: Catalogue) -> None:
    layout = RowLayout.of(folder, catalogue)
    with creating(folder / VIRTUAL_FILE, "dataset") as (file, sink):
        tables.write_fields(file, catalogue.fields, catalogue.bounds)
        sizes = dict(zip(catalogue.shards, catalogue.shard_bytes, strict=True))
        tables.write_json(file, "shards", sizes)
        tables.write_columns(file, "members", catalogue.table)
        tables.write_parameters(file, catalogue.parameters)
        _write_identities(file, sink, catalogue.table["member"], catalogue.table["length"])
        group, runs = file.create_group("fields"), len(layout.shard)
        for field in catalogue.fields.values():
            run_bytes = len(layout) * field.nbytes / runs
            if not field.nbytes or (runs > MOST_MAPPINGS and run_bytes < _SMALLEST_MAPPING_BYTES):
                _copy(group, sink, FieldArray(layout, field), field)
            else:
                _map(group, layout, field)


def _write_identities(file: h5py.File, sink: Hdf5Sink, members: Array, lengths: Array) -> None:
    stops, count, step = np.cumsum(lengths), int(lengths.sum()), 1 << 17
    packed = {"chunks": (min(count, step),), "shuffle": True, "compression": 1} if count else {}
    member = file.create_dataset("member", (count,), np.int64, **packed)
    index = file.create_dataset("index", (count,), np.int64, **packed)
    for start in range(0, count, step):
        rows = np.arange(start, min(start + step, count))
        low, high = np.searchsorted(stops, rows[[0, -1]], "right")
        ends = stops[low : high + 1].clip(max=rows[-1] + 1)
        places = np.arange(low, high + 1).repeat(np.diff(ends, prepend=start))
        member[start : start + step] = members[places]
        index[start : start + step] = rows - stops[places] + lengths[places]
        sink.check()


def _copy(group: h5py.Group, sink: Hdf5Sink, array: FieldArray, field: Field) -> None:
    copy = group.create_dataset(link_name(field.name), array.shape, stored_type(field))
    if field.nbytes:
        step = max(1, _STEP_BYTES // field.nbytes)
        for start in range(0, len(array), step):
            rows = array[start : start + step]
            copy[start : start + step] = rows.astype(copy.dtype, copy=False)
            sink.check()


def _map(group: h5py.Group, layout: RowLayout, field: Field) -> None:
    name, corner = link_name(field.name).encode(), (0,) * len(field.shape)
    # In the names of sources, HDF5 gives % a meaning.
    source_name = b"fields/" + name.replace(b"%", b"%%")
    mappings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    mappings.set_layout(h5py.h5d.VIRTUAL)
    if field.dtype.kind == "f":
        mappings.set_fill_value(np.array(np.nan, field.dtype))
    whole = h5py.h5s.create_simple((len(layout), *field.shape))
    one_block = (1,) * (1 + len(field.shape))
    runs = layout.shard, layout.start, layout.edges[:-1], np.diff(layout.edges)
    for shard, start, row, count in zip(*(column.tolist() for column in runs), strict=True):
        source = h5py.h5s.create_simple((start + count, *field.shape))
        for space, first in (source, start), (whole, row):
            space.select_hyperslab((first, *corner), one_block, block=(count, *field.shape))
        # HDF5 looks for a relative name beside the virtual file, so the folder may move.
        mappings.set_virtual(
            whole, f"{SHARDS}/{layout.shards[shard]}".encode(), source_name, source
        )
    kind = stored_type(field)
    kind = kind.id if isinstance(kind, h5py.Datatype) else h5py.h5t.py_create(kind, logical=True)
    whole.select_all()
    group[name.decode()] = h5py.Dataset(h5py.h5d.create(group.id, None, kind, whole, dcpl=mappings))
