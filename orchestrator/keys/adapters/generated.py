"""Describes the classes and functions that a library has made or filled in for the user."""

import dataclasses
import enum
import sys
from numbers import Number
from types import FunctionType
from typing import Any

from ranktide.common.introspection import closure_of

from ..user_modules import is_users
from .inner_functions import variant_of, writes_of_function
from .options import text_of, wrapped_by_library
from .recognition import UNREADABLE, is_librarys_own, on_failure, package_of
from .state import without_addresses, without_counters

_MAKERS_OF_CLASSES = ("abc", "builtins", "types")
_PYDANTIC_DECORATORS = (
    *("validators", "field_validators", "root_validators", "model_validators"),
    *("field_serializers", "model_serializers", "computed_fields"),
)


@on_failure({})
def replaced_attributes(kind: type, as_format_1: bool) -> dict[str, Any]:
    """Stable stand-ins for the attributes of a class that differ from start to start."""
    attributes = vars(kind)
    replaced: dict[str, Any] = {}
    if "__pydantic_decorators__" in attributes:
        replaced |= _pydantic_class(kind)
    if "__attrs_attrs__" in attributes and not (as_format_1 and has_fixed_hash(kind.__name__)):
        code = getattr(attributes.get("__hash__"), "__code__", None)
        if code and code.co_filename.startswith("<attrs generated"):
            replaced["__hash__"] = "generated"  # its code holds the hash of a text
    if "_prop_handler" in attributes and not (as_format_1 and has_fixed_hash(kind.__name__)):
        # sympy fills them from sets of texts.
        for name in ("_prop_handler", "_explicit_class_assumptions", "default_assumptions"):
            replaced[name] = sorted(attributes[name].items())
    if type(kind).__name__ == "JitClassType":
        fields = attributes["class_type"].struct.items()
        replaced["class_type"] = [(name, text_of(numba_type)) for name, numba_type in fields]
    if issubclass(kind, enum.Flag) and not as_format_1:
        # It remembers each combination that has been made.
        members = attributes["_value2member_map_"].items()
        replaced["_value2member_map_"] = {v: m for v, m in members if m.name in kind.__members__}
    return replaced


def has_fixed_hash(value: Any) -> bool:
    """Whether the value has one hash in every start, and so a stable place in a set."""
    if isinstance(value, Number) or not sys.flags.hash_randomization:
        return True
    if isinstance(value, tuple | frozenset):
        return all(map(has_fixed_hash, value))
    if not dataclasses.is_dataclass(value) or type(value).__hash__ in (object.__hash__, None):
        return False
    fields = (field for field in dataclasses.fields(value) if field.compare)
    return all(has_fixed_hash(getattr(value, field.name)) for field in fields)


def _pydantic_class(kind: Any) -> dict[str, Any]:
    """Replaces a model's schema and validator, which hold addresses, by their sources."""
    if not kind.__pydantic_complete__ and hasattr(kind, "model_rebuild"):
        kind.model_rebuild(raise_errors=False, _parent_namespace_depth=0)  # as its first use would
    attributes = vars(kind)
    built = (name for name in attributes if name.startswith(("__pydantic_", "__signature__")))
    decorators = [
        (name, decorator.func, decorator.info)
        for group in _PYDANTIC_DECORATORS
        for name, decorator in getattr(kind.__pydantic_decorators__, group).items()
    ]
    kept = ("__pydantic_config__", "__pydantic_fields__", "__pydantic_generic_metadata__")
    return {
        **dict.fromkeys(built),
        **{name: attributes[name] for name in kept if name in attributes},
        "__pydantic_decorators__": decorators,
    }


@on_failure(UNREADABLE)
def hidden_attributes(kind: Any) -> Any:
    """The settings that a msgspec class keeps outside its dict. None for any other class."""
    if package_of(type(kind)) != "msgspec":
        return None
    config = kind.__struct_config__
    options = [(name, getattr(config, name)) for name in dir(config) if name[0] != "_"]
    defaults = [getattr(default, "factory", default) for default in kind.__struct_defaults__]
    return kind.__struct_encode_fields__, defaults, kind.__annotations__, options


def is_made_for_user(kind: type) -> bool:
    """Whether `make_dataclass`, `exec` or a library's decorator made the class for the user."""
    module = kind.__module__
    return (
        (module in _MAKERS_OF_CLASSES or module not in sys.modules or _is_third_party(module))
        and any(isinstance(member, FunctionType | staticmethod) for member in vars(kind).values())
        and not is_librarys_own(kind)
    )


def transformation_of(function: FunctionType) -> str | None:
    """Names the library's inner function behind a wrapper, as from `grad`, that hides its name."""
    if not _is_third_party(function.__globals__["__name__"]) or is_librarys_own(function):
        return None
    variant = variant_of(function)
    if not variant and "__wrapped__" not in vars(function):
        return None
    return f"{function.__code__.co_qualname} {variant}"


def is_from_text(function: FunctionType) -> bool:
    """Whether a library generated the function's source, which may spell out the user's options."""
    module = function.__globals__["__name__"]
    return (
        _is_third_party(module)
        and function.__globals__ is not getattr(sys.modules[module], "__dict__", None)
        and not is_librarys_own(function)
    )


@on_failure({})
def replaced_parts(function: FunctionType, as_format_1: bool) -> dict[str, Any]:
    """Stable stand-ins for the function's `__dict__` and closure variables, by their names."""
    module, attributes = str(function.__globals__.get("__name__")), vars(function)
    replaced: dict[str, Any] = {}
    if module == "functools":
        if "_clear_cache" in attributes and not as_format_1:
            attributes["_clear_cache"]()  # singledispatch's, of the types that it has been given
        if closure_of(function).get("cache_token") is not None:
            replaced["cache_token"] = 0  # it counts the abstract classes of the whole process
    elif module == "torch._dynamo.eval_frame" and "_torchdynamo_orig_callable" in attributes:
        closure = closure_of(function)
        replaced |= dict.fromkeys(closure.keys() - {"fn", "callback"})
        replaced["callback"] = _backend_of(closure["callback"])
    own = without_addresses(_without_copied(attributes, as_format_1))
    if not as_format_1 and module in sys.modules and _is_third_party(module):
        closure, writes = closure_of(function), writes_of_function(function)
        own, unused = without_counters(own, writes), without_counters(closure, writes).items()
        replaced |= {name: value for name, value in unused if value is not closure[name]}
    return replaced if own is attributes else replaced | {"__dict__": own}


def _is_third_party(module: str) -> bool:
    package = module.partition(".")[0]
    return package not in sys.stdlib_module_names and package != "ranktide" and not is_users(module)


def _backend_of(callback: Any) -> Any:
    """The user's backend, inside the layers that torch.compile puts around it."""
    while (inner := getattr(callback, "_torchdynamo_orig_backend", None)) is not None:
        callback = inner
    return callback


def _without_copied(attributes: dict[str, Any], as_format_1: bool) -> dict[str, Any]:
    """`functools.wraps` copies a compiler's attributes, which hold its caches and source lines."""
    wrapped = attributes.get("__wrapped__")
    while isinstance(wrapped, FunctionType):
        wrapped = vars(wrapped).get("__wrapped__")
    compilers = ("numba",) if as_format_1 else ("numba", "jax", "jaxlib")
    if wrapped_by_library(wrapped) is None or package_of(type(wrapped)) not in compilers:
        return attributes
    copied = vars(wrapped).keys() - {"__wrapped__"}
    return {name: value for name, value in attributes.items() if name not in copied}
