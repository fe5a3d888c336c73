"""Turning what is put into plain arrays, and refusing whatever would lose its meaning by that.

Values are known by their attributes, so that no library is imported, and unknown ones are served.
"""

import sys
from collections.abc import Iterable, Mapping
from inspect import ismemberdescriptor
from typing import Any, NoReturn

import numpy as np

from ranktide.common.optional import is_a

from ..errors import StreamError
from ..samples import Array
from ..schema import MAX_AXES

_NUMBERS = frozenset({bool, int, float, complex, *np.sctypeDict.values()})
_PLAIN = _NUMBERS | {np.ndarray, np.matrix, np.memmap, range, str, bytes}
_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__array_struct__")
_AXES_ATTRIBUTES = ("dims", "dimensions", "axes", "names", "columns")
# A unit and a mask are judged apart, and a field has a name of its own.
_KNOWN_ATTRIBUTES = ("unit", "units", "mask", "name")
_BOOKKEEPING = {np.memmap: ("_mmap", "filename", "offset", "mode"), np.matrix: ("_getitem",)}


def as_array(name: str, value: Any) -> Array:
    """A field's value as an array in this machine's byte order, not copied if it is one."""
    if type(value) in _NUMBERS:
        return np.asarray(value)
    if type(value) is not np.ndarray:
        try:
            value = np.asarray(_bare(name, value, 0))
        except (TypeError, ValueError) as error:
            raise StreamError(f"Field {name!r} is not a rectangular array: {error}") from error
    array: Array = value if value.dtype.isnative else value.astype(value.dtype.newbyteorder("="))
    return array


def _bare(name: str, value: Any, depth: int) -> Any:
    """The same numbers, in a form that numpy converts with no loss."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is getattr(sys.modules.get("torch"), "Tensor", None) and not any(
        getattr(value, "names", ())
    ):
        return _from_tensor(value)  # the commonest value but for arrays, so it goes first
    if depth > 2 * MAX_AXES:
        raise ValueError("it is nested too deeply, or holds itself")
    if kind is not list and kind is not tuple:
        _check_description(name, value)
        if (inner := _unwrapped(name, value)) is not value:
            return _bare(name, inner, depth + 1)
        if not _is_sequence(value):
            return value
    if _PLAIN.issuperset(map(type, value)):
        return value
    return [_bare(name, item, depth + 1) for item in value]


def _check_description(name: str, value: Any) -> None:
    if unit := _unit_of(value):
        _refuse(
            name,
            f"its unit, {unit}",
            "convert it to one unit in every member, and put the bare numbers, as with "
            "value.to('m').magnitude in pint or value.to_value('m') in astropy and unyt",
        )
    mask = getattr(value, "mask", None)
    if mask is not None and not callable(mask) and np.count_nonzero(mask):
        _refuse(name, "its mask", "put value.filled(0), and value.mask as a field of its own")
    if labels := _labels_of(value):
        _refuse(
            name,
            f"the names of its axes or entries ({labels})",
            "bring them into one order in every member, and put the bare numbers, as with "
            "value.transpose('x', 'y').values in xarray or value[['a', 'b']].to_numpy() in pandas",
        )
    if _has_missing(value):
        _refuse(name, "its mask of missing values", "fill them, and put the mask as its own field")


def _attributes_of(value: Any, *keys: str) -> list[Any]:
    """These attributes of an xarray or h5py variable, whose files spell the keys in any case."""
    attributes = getattr(value, "attrs", None)
    if not isinstance(attributes, Mapping):
        return []
    return [attributes[key] for key in attributes if str(key).lower() in keys]


def _unit_of(value: Any) -> str:
    units = [getattr(value, "units", None), getattr(value, "unit", None)]
    units += _attributes_of(value, "units", "unit")
    texts = (str(unit) for unit in units if unit is not None)
    return next((text for text in texts if text not in ("", "1", "dimensionless")), "")


def _labels_of(value: Any) -> str:
    """The names of a value's axes or entries, less those that its library made up."""
    names: list[Any] = []
    if is_a(value, "pandas", "Series") or is_a(value, "pandas", "DataFrame"):
        for axis in value.axes:
            if axis.name is not None:
                names.append(axis.name)
            # A slice or a filter leaves row numbers with gaps, but in their order.
            elif not (axis.dtype.kind in "iu" and axis.is_monotonic_increasing):
                names += list(axis[:4])
    elif is_a(value, "h5py", "Dataset"):
        names += [axis.label for axis in value.dims if axis.label]
    else:
        for attribute in _AXES_ATTRIBUTES:
            found: Any = getattr(value, attribute, None)
            if isinstance(found, list | tuple) or is_a(found, "pandas", "Index"):
                names += [
                    n for at, n in enumerate(found) if isinstance(n, str) and n != f"dim_{at}"
                ]
        if not names and is_a(value, "xarray", "DataArray"):
            names += value.indexes
    return ", ".join(map(str, names[:8]))


def _has_missing(value: Any) -> bool:
    """Whether any cell holds a file's fill value, or a null of pandas, Arrow or Polars."""
    if any(np.isin(value, x).any() for x in _attributes_of(value, "_fillvalue", "missing_value")):
        return True
    if is_a(value, "pandas.api.extensions", "ExtensionArray"):
        plain = is_a(value, "pandas.arrays", "NumpyExtensionArray")
        return not plain and bool(value.isna().any())
    count = getattr(value, "null_count", 0)
    count = count() if callable(count) else count
    return isinstance(count, int) and count > 0


def _unwrapped(name: str, value: Any) -> Any:
    """The array within a wrapper, which may have a description of its own; or else the value."""
    if is_a(value, "torch.masked", "MaskedTensor"):
        if not value.get_mask().all():
            _refuse(name, "its mask", "put value.to_tensor(0), and value.get_mask() as a field")
        return value.get_data()
    if is_a(value, "torch", "Tensor"):
        if not is_a(value, "torch.nn", "Parameter"):
            _check_attributes(name, value, "value.as_subclass(torch.Tensor)")
        return _from_tensor(value)
    if is_a(value, "numpy.ma", "MaskedArray"):
        usual = [*vars(np.ma.masked_array(0)), *_BOOKKEEPING.get(value.baseclass, ())]
        _check_attributes(name, value, "value.data", usual)
        return value.data
    if isinstance(value, np.ndarray):
        _check_attributes(name, value, "np.asarray(value)")
        return np.asarray(value)
    if is_a(value, "xarray", "DataArray") or is_a(value, "xarray", "Variable"):
        return value.data
    if is_a(value, "pandas", "Series"):
        return value.array
    if is_a(value, "pandas", "DataFrame"):
        for _, column in value.items():
            _check_description(name, column.array)
    if is_a(value, "dask.array", "Array"):
        return value.compute()  # its own conversion drops what its chunks are
    if is_a(value, "pint", "Quantity"):
        return value.magnitude
    if any(hasattr(value, protocol) for protocol in _ARRAY_PROTOCOLS):
        return np.asanyarray(value)
    return value


def _from_tensor(tensor: Any) -> Any:
    import torch

    if tensor.dtype == torch.bfloat16:
        import ml_dtypes

        return tensor.detach().view(torch.int16).numpy(force=True).view(ml_dtypes.bfloat16)
    return tensor.numpy(force=True)


def _check_attributes(name: str, value: Any, conversion: str, usual: Iterable[str] = ()) -> None:
    """Refuse an array's subclass that adds attributes, since they could mean anything."""
    classes = [kind for kind in type(value).__mro__ if "__slots__" in vars(kind)]
    slots = [n for kind in classes for n, entry in vars(kind).items() if ismemberdescriptor(entry)]
    known = [n for n in _KNOWN_ATTRIBUTES if hasattr(value, n)]
    harmless = {*usual, *known, *(f"_{n}" for n in known)}
    added = [n for n in (*getattr(value, "__dict__", ()), *slots) if n not in harmless]
    if found := [n for n in added if not _is_empty(getattr(value, n, None))]:
        _refuse(
            name,
            f"what its class {type(value).__name__} holds beside the numbers ({', '.join(found)})",
            f"put {conversion} if that is the same in every member, or else put it as fields",
        )


def _is_empty(entry: Any) -> bool:
    return entry is None or (isinstance(entry, list | dict) and not entry)


def _is_sequence(value: Any) -> bool:
    """Whether numpy would go through the value's items."""
    if isinstance(value, str | Mapping | bytearray | memoryview):
        return False
    return hasattr(value, "__len__") and hasattr(value, "__getitem__")


def _refuse(name: str, what: str, remedy: str) -> NoReturn:
    raise StreamError(f"Field {name!r} would lose {what}. Streams carry plain arrays, so {remedy}.")
