"""Wrappers of a library that no adapter knows, and adapters that meet another version."""

import functools
import importlib.util
import struct
import sys

import pytest

from ranktide.orchestrator.keys.adapters.options import options_of
from ranktide.orchestrator.keys.adapters.recognition import UNREADABLE
from ranktide.orchestrator.keys.additions import digest_additions
from ranktide.orchestrator.keys.fingerprint import Fingerprint

LIBRARY = """
import functools

class Unpicklable:
    def __init__(self, function, option):
        self._function, self._option = function, option

    def __call__(self, x):
        return self._function(x) + self._option

    def __reduce__(self):
        raise TypeError("it holds a device")

class Slotted(Unpicklable):
    __slots__ = ("_function", "_option")

class PickledByName(Unpicklable):
    def __reduce__(self):
        return self._function.__name__

class Repeated:
    def __init__(self, function, calls):
        functools.update_wrapper(self, function)
        self.calls = calls

    def __call__(self, x):
        return sum(self.__wrapped__(x) for _ in range(self.calls))

def repeated(function, calls):
    return functools.wraps(function)(lambda x: sum(function(x) for _ in range(calls)))

def tabulated(function, option):
    cache = {0: option}
    return functools.wraps(function)(lambda x: cache.get(x) or function(x))

def one_of_two_lambdas(function, option):
    return (lambda x: function(x) + 1) if option else (lambda x: function(x) - 1)

def one_of_two_names(function, option):
    def above(x):
        return function(x) + 1

    def below(x):
        return function(x) - 1

    return functools.wraps(function)(above if option else below)

def inner_class(function, option):
    class Wrapper:
        def __call__(self, x):
            return function(x) + option

    return Wrapper()

def subclass(function, option):
    return type("Rule", (), {"apply": staticmethod(function), "order": option})

def from_text(function, option):
    namespace = {"__name__": __name__, "function": function}
    exec(f"def wrapper(x): return function(x) + {option}", namespace)
    return namespace["wrapper"]
"""
WRAPPERS = """
Unpicklable Slotted PickledByName Repeated repeated tabulated one_of_two_lambdas one_of_two_names
inner_class subclass from_text
"""


def key(thing):
    fingerprint = Fingerprint(thing)
    return fingerprint.digest + digest_additions(fingerprint.additions)


def times(factor):
    return lambda x: factor * x


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(path, source):
        (path := tmp_path / path).parent.mkdir(exist_ok=True)
        path.write_text(source)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        monkeypatch.setitem(sys.modules, path.stem, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module

    return load


@pytest.mark.parametrize("name", WRAPPERS.split())
def test_the_option_and_the_function_of_a_wrapper_count(name, load):
    wrap = getattr(load("site-packages/wrapping.py", LIBRARY), name)
    keys = [key(wrap(times(factor), option)) for factor, option in [(2, 0), (2, 1), (3, 0), (2, 0)]]
    assert len(set(keys)) == 3 and keys[0] == keys[-1]


def test_unpicklable_objects_of_the_standard_library_count():
    assert key(struct.Struct("<f")) == key(struct.Struct("<f")) != key(struct.Struct(">f"))
    one, same, other = (key(functools.cmp_to_key(times(factor))) for factor in (1, 1, -1))
    assert one == same != other


@pytest.mark.slow
def test_an_edit_of_a_parallel_ufunc_counts(load):
    source = """
import numba

@numba.vectorize(["f8(f8)"], target="parallel")
def scale(x):
    return {} * x
"""
    one, other = (key(load(f"{n}/kernels.py", source.format(n)).scale) for n in (2, 3))
    assert one != other


class Circle:
    def __init__(self, radius):
        self.radius = radius

    @functools.cached_property
    def radius(self):
        return self.diameter / 2

    @functools.cached_property
    def diameter(self):
        return self.radius * 2


def test_of_two_cached_values_that_follow_from_each_other_one_counts():
    small, large = Circle(1.0), Circle(2.0)
    assert (small.diameter, large.diameter) == (2, 4)
    assert key(Circle(1.0)) == key(small) != key(large)


def of_another_version(name, **attributes):
    """It has the name of a library's class, and none of its private attributes."""
    package, _, kind = name.partition(".")
    thing = type(kind, (), {"__module__": package})()
    vars(thing).update(attributes)
    return thing


@pytest.mark.parametrize(
    "name", ["pint.GenericPlainRegistry", "pydantic.TypeAdapter", "torch.Distribution"]
)
def test_all_of_an_object_counts_if_its_adapter_cannot_read_it(name):
    one, other = (of_another_version(name, renamed=value) for value in (1, 2))
    assert key(one) != key(other)


@pytest.mark.parametrize("name", ["numba.Dispatcher", "numba.GUFunc", "jaxlib.PjitFunction"])
def test_options_that_cannot_be_read_differ_in_each_start(name):
    assert options_of(of_another_version(name)) == {"unreadable": UNREADABLE}
