"""Pickles values for another process, and holds the functions that such pickles name."""

import functools
import io
import marshal
import sys
import threading
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from ..calls.randomness import reduce_global
from ..children.tokens import reduce_cached, with_token
from . import classes
from .special_cases import reduce_by_name, reduce_part, with_own_globals
from .tensors import reduce_argument

LARGEST_VALUE = 2**31 - 2**20


def check_size(data: bytes, what: str) -> bytes:
    if len(data) > LARGEST_VALUE:
        raise ValueError(
            f"{what} takes {len(data) / 2**30:.1f} GiB, and the limit is 2 GiB. "
            "Send the data through a stream, or save it to a file and pass the path."
        )
    return data


def workflow_attribute(qualified_name: str) -> Any:
    """A class or function of the workflow's script."""
    return functools.reduce(getattr, qualified_name.split("."), sys.modules["__main__"])


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:  # cloudpickle drops the file's name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        if part := reduce_part(value):
            return part
        reduced = reduce_global(value) or reduce_by_name(value) or super().reducer_override(value)
        if type(value) is FunctionType:
            return with_own_globals(value, reduced)
        return classes.guard(value, reduced) if isinstance(value, type) else reduced


class WorkerPickler(Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is threading.local:  # the task's thread takes the place of the workflow's
            return threading.local, (), vars(value)
        reduction = (
            reduce_argument(value) or reduce_cached(value) or super().reducer_override(value)
        )
        return with_token(value, reduction)


def dump_for_workers(value: Any) -> bytes:
    """Pickle a value. Functions and classes of the workflow's script go by value."""
    file = io.BytesIO()
    WorkerPickler(file, 5).dump(value)
    return file.getvalue()


def rebuild_exception(
    kind: type[BaseException], args: tuple[Any, ...], state: Any
) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    error.__dict__.update(state)
    return error
