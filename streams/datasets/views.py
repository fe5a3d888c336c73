"""A dataset as Dask arrays and as an xarray Dataset."""

from functools import partial
from typing import Any

import dask.array
import numpy as np
from dask.base import tokenize

from ranktide.common.optional import require

from ..schema import Field
from .catalogue import Catalogue
from .reading import RowLayout


def as_dask(stretches: list[RowLayout], field: Field) -> dask.array.Array:
    """A Dask array with a chunk for each layout, whose task carries only that layout."""
    array: Any
    if not stretches:
        array = dask.array.empty((0, *field.shape), dtype=field.dtype)
    else:
        name, corner = f"ranktide-read-{tokenize(stretches, field)}", (0,) * len(field.shape)
        graph = {(name, n, *corner): (partial(s.read, field),) for n, s in enumerate(stretches)}
        chunks = (tuple(map(len, stretches)), *((n,) for n in field.shape))
        array = dask.array.Array(graph, name, chunks, dtype=field.dtype)  # type: ignore[no-untyped-call]
    return array  # type: ignore[no-any-return]


def as_xarray(catalogue: Catalogue, layout: RowLayout, chunk_bytes: int) -> Any:
    xarray = require("xarray", extra="analysis")
    lengths, taken = catalogue.table["length"], set(catalogue.fields)

    def unused(name: str, suffix: str = "_") -> str:
        while name in taken:
            name += suffix
        taken.add(name)
        return name

    member, index = unused("member"), unused("index")
    length = int(lengths[0]) if len(set(lengths.tolist())) == 1 else 0
    coordinates: dict[str, Any]
    if length:
        axes = [member, index]
        coordinates = {member: catalogue.table["member"].copy(), index: np.arange(length)}
    else:
        axes = [unused("sample")]
        coordinates = {member: (axes, catalogue.sample_members())}
        coordinates[index] = axes, catalogue.sample_indices()
    for name, column in catalogue.parameters.items():
        name = unused(name, "_parameter")
        inner = [unused(f"{name}_{axis}") for axis in range(column.ndim - 1)]
        coordinates[name] = [axes[0], *inner], column.repeat(1 if length else lengths, axis=0)
    variables = {}
    for name, field in catalogue.fields.items():
        step = max(1, chunk_bytes // max(8, field.nbytes))
        if length > step:  # chunks that end where members do
            starts = [
                row + at for row in range(0, len(layout), length) for at in range(0, length, step)
            ]
        else:  # chunks of whole members, if all have one length
            starts = list(range(0, len(layout), step - step % (length or 1)))
        array: Any = as_dask(layout.split(starts), field)
        if length:
            array = array.reshape((len(lengths), length, *field.shape))
        inner = [unused(f"{name}_{axis}") for axis in range(len(field.shape))]
        variables[name] = [*axes, *inner], array
    return xarray.Dataset(variables, coordinates)
