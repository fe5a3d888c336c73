"""Things whose keys must follow their meaning. Each is made by a function of one flag.

The flag changes what the thing computes. `use` does to it what a workflow might.
"""

import collections.abc
import contextlib
import dataclasses
import enum
import functools
import logging
import threading
import typing
import weakref

import attrs
import jax
import jax.numpy as jnp
import msgspec
import networkx
import numba
import numba.experimental
import numpy as np
import pandas as pd
import pint
import pydantic
import scipy.interpolate
import scipy.sparse
import scipy.spatial
import scipy.stats
import toolz
import torch
from sympy.utilities.lambdify import implemented_function

from ranktide.orchestrator.keys.additions import digest_additions
from ranktide.orchestrator.keys.fingerprint import Fingerprint

CASES = {}


def key(thing):
    fingerprint = Fingerprint(thing)
    return (fingerprint.digest + digest_additions(fingerprint.additions)).hex()


def case(name, make, use=None):
    CASES[name] = make, use


def made_by(use=None):
    return lambda make: case(make.__name__, make, use)


def double(x):
    return 2 * x


def triple(x):
    return 3 * x


def product(x, y):
    return x * y


def first(x, out):
    out[0] = x[0]


def on_number(function):
    function(1.0)


def on_array(function):
    function(np.ones(2))


def on_tensor(function):
    function(torch.ones(2))


@contextlib.contextmanager
def timed():
    yield


def linear(weight=1.0):
    layer = torch.nn.Linear(2, 2, bias=False)
    torch.nn.init.constant_(layer.weight, weight)
    return layer


def real(other):
    return "f4" if other else "f8"


case("njit", lambda other: numba.njit(fastmath=other)(double), on_number)
case("njit signature", lambda other: numba.njit(f"f8({real(other)})")(double))
case("njit in a decorator", lambda other: timed()(numba.njit(fastmath=other)(double)), on_number)
case("numba ufunc", lambda other: numba.vectorize(fastmath=other)(double), on_number)
case("numba gufunc", lambda other: numba.guvectorize("(n)->(n)" if other else "(n)->()")(first))
case("numba stencil", lambda other: numba.stencil(cval=float(other))(lambda a: a[-1] + a[1]))
case("jax jit", lambda other: jax.jit(double, static_argnums=(0,) * other), on_number)
case("jax grad of jit", lambda other: jax.grad(jax.jit(product), argnums=int(other)))
case("jax grad of its own", lambda other: jax.grad(jnp.arctan2, argnums=int(other)))
case("jax transformation", lambda other: (jax.vmap if other else jax.grad)(jnp.sin))
case("torch compile", lambda other: torch.compile(double, mode="max-autotune" if other else None))
case("torch compiled code", lambda other: torch.compile(triple if other else double))
case("torch grad", lambda other: (torch.func.grad_and_value if other else torch.func.grad)(double))
case("torch autocast", lambda other: torch.autocast("cpu", enabled=other)(double), on_tensor)
case("torch script", lambda other: torch.jit.script(linear(1.0 + other)), on_tensor)
case("vectorize", lambda other: np.vectorize(double, otypes=[real(other)]), on_array)
case("frompyfunc", lambda other: np.frompyfunc(triple if other else double, 1, 1), on_array)
case("errstate", lambda other: np.errstate(all="raise" if other else "ignore")(double), on_number)
case("lru_cache", lambda other: functools.lru_cache(typed=other)(double), on_number)
case("validate_call", lambda other: pydantic.validate_call(validate_return=other)(double))
case("make_dataclass", lambda other: dataclasses.make_dataclass("Made", [("x", int, int(other))]))
case("long doubles", lambda other: np.arange(50, dtype=np.longdouble) / (3 + other))
case("masked array", lambda other: np.ma.array([1, 2], mask=[False, other]), repr)
case("sparse", lambda other: scipy.sparse.csr_array(np.eye(2 + other)), lambda m: m + m)
case("tree", lambda other: scipy.spatial.KDTree(np.eye(30 + other)))
case("distribution", lambda other: scipy.stats.Normal(mu=1, sigma=2 + other), lambda d: d.mean())
case("weak set", lambda other: weakref.WeakSet([double, product, triple if other else first]))
case("sympy function", lambda other: implemented_function("rate", triple if other else double))
case("curry", lambda other: toolz.curry(product, y=other), lambda curried: curried()(1))
case("quantised", lambda o: torch.quantize_per_tensor(torch.ones(2) + o, 1.0 + o, 0, torch.qint8))
case(
    "torch distribution",
    lambda other: torch.distributions.Bernoulli(**{"logits" if other else "probs": 0.25}),
    lambda distribution: (distribution.mean, distribution.entropy()),
)
case("graph", lambda other: networkx.path_graph(3 + other), lambda graph: graph.degree)
case(
    "interpolator",
    lambda other: scipy.interpolate.LinearNDInterpolator([[0, 0], [0, 1], [1, 0]], [1, 2, other]),
    lambda interpolate: interpolate(0.1, 0.1),
)
case(
    "time series",
    lambda other: pd.Series([1, 2 + other], index=pd.date_range("2020", periods=2)),
    lambda series: series.loc["2020"],
)


@made_by(lambda units: units("3 mile").to("nanofurlong"))
def unit_registry(other):
    units = pint.UnitRegistry()
    units.define(f"span = {2 + other} * meter")
    return units


@made_by(lambda function: jax.grad(function)(1.0))
def custom_derivative(other):
    function = jax.custom_jvp(double)
    function.defjvp(lambda primals, tangents: (primals[0], (2 + other) * tangents[0]))
    return function


@made_by()
def tensor_with_attribute(other):
    tensor = torch.ones(2)
    tensor.scale, tensor.itself = 1 + other, tensor
    return tensor


@made_by()
def tensor_with_gradient(other):
    tensor = torch.ones(2, requires_grad=True)
    tensor.grad = torch.ones(2) + other
    return tensor


@made_by()
def advanced_generator(other):
    generator = (double(x) for x in range(9))
    for _ in range(1 + other):
        next(generator)
    return generator


case("generator", lambda other: (triple(x) for x in "a") if other else (double(x) for x in "a"))
case("weak reference", lambda other: weakref.ref(triple if other else double))
case("weak values", lambda other: weakref.WeakValueDictionary(flux=triple if other else double))


@made_by()
def jitclass(other):
    @numba.experimental.jitclass([("x", numba.float32 if other else numba.float64)])
    class Particle:
        def __init__(self):
            self.x = 1

    return Particle


@made_by(lambda function: (function([1]), function(1.0)))
def singledispatch(other):
    function = functools.singledispatch(double)
    function.register(collections.abc.Sequence, triple if other else double)
    return function


def use_model(model):
    model.cells = model.cells
    return model.width, model.model_dump(), model.model_json_schema()


def model_with(scale=1, default=8, least=0):
    class Wall(pydantic.BaseModel):
        names: set[str] = {"north", "south", "east"}

    class Case(pydantic.BaseModel):
        rate: typing.Annotated[float, pydantic.Field(gt=least)]
        cells: int = default
        wall: Wall | None = None

        @pydantic.field_validator("rate")
        @classmethod
        def scaled(cls, rate):
            return rate * scale

        @functools.cached_property
        def width(self):
            return 1 / self.cells

    return Case


case("pydantic model", lambda other: model_with()(rate=1 + other, wall={}), use_model)


@made_by()
def pydantic_fields_that_were_set(other):
    model = model_with()(rate=1, **{"cells": 8} if other else {})
    return lambda: model.model_dump(exclude_unset=True)


case("pydantic validator", lambda other: model_with(scale=1 + other), lambda kind: kind(rate=1))
case("pydantic default", lambda other: model_with(default=8 + other))
case("pydantic bound", lambda other: model_with(least=int(other)))
case("pydantic adapter", lambda other: pydantic.TypeAdapter(list[model_with(scale=1 + other)]))


@made_by()
def pydantic_dataclass(other):
    @pydantic.dataclasses.dataclass(config={"strict": other})
    class Case:
        cells: int = 8

    return Case()


def attrs_with(other, **options):
    @attrs.frozen(**options)
    class Case:
        name: str = attrs.field(default="wall", validator=attrs.validators.in_({"wall", *"abcd"}))
        cells: int = attrs.field(default=8, converter=triple if other else double)

        @functools.cached_property
        def width(self):
            return 1 / self.cells

    return Case()


for slots in (False, True):
    make = functools.partial(attrs_with, slots=slots, cache_hash=True)
    case(f"attrs with slots={slots}", make, lambda value: (hash(value), value.width))


@made_by()
def struct(other):
    class Case(msgspec.Struct):
        cells: int = 8 + other

    return Case


@made_by(lambda side: (side.NORTH | side.EAST, ~side.NORTH))
def flag(other):
    return enum.Flag("Side", ["NORTH", "EAST", "WEST" if other else "SOUTH"], module=__name__)


@made_by()
def nested_sets(other):
    a, b, c = (enum.Enum(name, ["ON", "OFF"], module=__name__) for name in "ABC")
    return {a.ON, b.ON, frozenset({"x", c.OFF if other else c.ON, (b.OFF, "y")}), double, triple}


@made_by()
def trained_state(other):
    @dataclasses.dataclass
    class Config:
        names: frozenset = frozenset("abcdef")

    class Net(torch.nn.Linear):
        @torch.no_grad()
        def forward(self, x):
            return super().forward(x) if x in {"p", "q", "r"} else None

    torch.nn.init.constant_((net := Net(2, 2, bias=False)).weight, 1 + other)
    state = Config(), enum.Enum("E", "A B").A, {"x", "y", "z"}, net, threading.Lock()
    state += torch.ones(3, dtype=torch.bfloat16), logging.getLogger("x")
    return functools.cache(lambda: state)


class Cell:
    def __init__(self, name):
        self.name, self.neighbours = name, set()

    def __hash__(self):
        return hash(self.name)


@made_by()
def cycles_through_sets(other):
    cells = [Cell(name) for name in "abcdef"]
    for number, cell in enumerate(cells):
        cell.neighbours |= {cells[number - 1], cells[number - 2 - other]}
    return set(cells)


@made_by()
def set_of_closures(other):
    def scaler(factor):
        return lambda x: factor * x

    return {scaler(factor) for factor in range(6 + other)}
