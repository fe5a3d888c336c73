"""The names, shapes and dtypes of a stream's fields, and their places in a record."""

import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .errors import StreamError
from .samples import Array

MAX_FIELDS = 256
MAX_NAME_BYTES = 255
MAX_AXES = 16
MAX_SAMPLE_BYTES = 1 << 30

# A dtype's code on the wire is its place here.
DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128", "bfloat16"),
)
_FIELD = struct.Struct("<BBB")
MAX_ENCODED_BYTES = MAX_FIELDS * (_FIELD.size + 8 * MAX_AXES + MAX_NAME_BYTES)


@dataclass(frozen=True)
class Field:
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype} of shape {self.shape}"


class Schema:
    """A record is a sample's fields in order of name, each in C order, with no padding."""

    def __init__(self, fields: Sequence[Field]) -> None:
        _check_limits(fields)
        self.fields = {field.name: field for field in fields}
        #: Where each field starts in a record, in the record's order.
        self.offsets: dict[str, int] = {}
        self.record_bytes = 0
        for name in sorted(self.fields):
            self.offsets[name] = self.record_bytes
            self.record_bytes += self.fields[name].nbytes

    @classmethod
    def of(cls, arrays: Mapping[str, Array], leading_axes: int = 0) -> "Schema":
        return cls([Field(name, a.dtype, a.shape[leading_axes:]) for name, a in arrays.items()])

    def columns(self, records: Array) -> dict[str, Array]:
        """Each field of a two-dimensional array of records' bytes, as a typed view."""
        return {
            name: records[:, self.offsets[name] : self.offsets[name] + field.nbytes]
            .view(field.dtype)
            .reshape(len(records), *field.shape)
            for name, field in self.fields.items()
        }

    def split(self, record: Array, copy_below: int) -> dict[str, Array]:
        """One record's fields. Small ones are copies, so that keeping one does not keep it all."""
        arrays = {}
        for name, field in self.fields.items():
            view = np.ndarray(field.shape, field.dtype, record, self.offsets[name])
            arrays[name] = view if view.nbytes >= copy_below and view.flags.aligned else view.copy()
        return arrays

    def check_same(self, other: "Schema", whose: str, preface: str = "") -> None:
        """Raise if `other` departs from this schema, which is `whose`."""
        for name in {**other.fields, **self.fields}:
            ours, theirs = self.fields.get(name), other.fields.get(name)
            if ours != theirs:
                raise StreamError(
                    f"{preface}Field {name!r} is {theirs or 'missing'}, but is {ours or 'absent'} "
                    f"in {whose}. All samples of a stream need the same names, shapes and dtypes; "
                    "convert the value, or use a second stream."
                )

    def encode(self) -> bytes:
        encoded = bytearray()
        for field in self.fields.values():
            name = field.name.encode()
            encoded += _FIELD.pack(DTYPES.index(field.dtype.name), len(field.shape), len(name))
            encoded += struct.pack(f"<{len(field.shape)}Q", *field.shape) + name
        return bytes(encoded)

    @classmethod
    def decode(cls, encoded: bytes) -> "Schema":
        fields, at = [], 0
        try:
            while at < len(encoded):
                code, axes, name_bytes = _FIELD.unpack_from(encoded, at)
                rest = struct.Struct(f"<{axes}Q{name_bytes}s")
                *shape, name = rest.unpack_from(encoded, at + _FIELD.size)
                fields.append(Field(name.decode(), dtype_named(DTYPES[code]), tuple(shape)))
                at += _FIELD.size + rest.size
        except (struct.error, IndexError, UnicodeDecodeError) as error:
            raise StreamError(f"The description of the fields is malformed: {error}") from error
        return cls(fields)


def dtype_named(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401 (teaches numpy the name, and takes half a second)
    return np.dtype(name)


def _check_limits(fields: Sequence[Field]) -> None:
    if not 1 <= len(fields) <= MAX_FIELDS:
        raise StreamError(
            f"A sample needs 1 to {MAX_FIELDS} named fields, as in put(x=x, y=y), "
            f"not {len(fields)}."
        )
    if len({field.name for field in fields}) < len(fields):
        raise StreamError("Two fields of a sample have the same name.")
    for field in fields:
        if not 1 <= len(field.name.encode()) <= MAX_NAME_BYTES:
            raise StreamError(
                f"A field's name takes 1 to {MAX_NAME_BYTES} bytes; rename {field.name[:40]!r}."
            )
        if field.dtype.name not in DTYPES:
            raise StreamError(
                f"Field {field.name!r} has dtype {field.dtype}, which streams do not carry; "
                f"convert it to one of {', '.join(DTYPES)}."
            )
        if len(field.shape) > MAX_AXES:
            raise StreamError(
                f"Field {field.name!r} has {len(field.shape)} axes; reshape it to {MAX_AXES} "
                "at most."
            )
        # An axis of length 0 would hide the others from the limit on bytes.
        if not field.nbytes and math.prod(filter(None, field.shape)) > MAX_SAMPLE_BYTES:
            raise StreamError(f"Field {field.name!r} is empty, but its shape is too large.")
        if min(field.shape, default=0) < 0:
            raise StreamError(f"Field {field.name!r} cannot have the shape {field.shape}.")
    if not 1 <= (size := sum(field.nbytes for field in fields)) <= MAX_SAMPLE_BYTES:
        raise StreamError(
            f"A sample must hold between 1 byte and 1 GiB, not {size:,} bytes; its largest field "
            f"is {max(fields, key=lambda field: field.nbytes).name!r}."
        )
