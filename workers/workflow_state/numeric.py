"""The process-wide numeric settings of torch, JAX, numpy, mpmath and decimal.

Nothing here imports them: each table is made from a library that is loaded already.
"""

import re
import sys
from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import partial
from operator import attrgetter, call
from typing import Any, NamedTuple


class Effect(Enum):
    """What a setting does to a result."""

    SLIGHT = auto()  # it changes speed, checks, or the last bits at most
    ON_GPUS = auto()
    REAL = auto()


class Setting(NamedTuple):
    name: str
    read: Callable[[], Any]
    write: Callable[[Any], object]
    defaults: tuple[Any, ...]  # the values that act as the default; none if it is not known
    effect: Effect = Effect.SLIGHT
    words: tuple[str, ...] = ()  # attributes, functions and options by which code sets it


def _attribute(
    library: Any, path: str, default: Any, effect: Effect = Effect.SLIGHT, *words: str
) -> Iterator[Setting]:
    """The setting that an attribute holds, or nothing if this version of the library lacks it."""
    parent, _, name = path.rpartition(".")
    try:
        owner = attrgetter(parent)(library)
        getattr(owner, name)
    except AttributeError:
        return
    read, write = partial(getattr, owner, name), partial(setattr, owner, name)
    yield Setting(path, read, write, (default,), effect, (name, *words))


def _function(
    name: str, read: Callable[[], Any], write: Any, default: Any, effect: Effect = Effect.SLIGHT
) -> Setting:
    return Setting(name, read, write, (default,), effect, (write.__name__,))


def _torch(torch: Any) -> Iterator[Setting]:
    def device() -> str:
        # get_default_device would start CUDA to learn an index, which is each rank's own.
        if torch._C._len_torch_function_stack():
            for mode in reversed(torch.overrides._get_current_function_mode_stack()):
                if type(mode).__name__ == "DeviceContext":
                    return str(mode.device)
        return "cpu"

    def set_default_device(name: str) -> None:
        torch.set_default_device(None if name == "cpu" else name)

    def deterministic() -> tuple[bool, bool]:
        strict = torch.are_deterministic_algorithms_enabled()
        return strict, torch.is_deterministic_algorithms_warn_only_enabled()

    def use_deterministic_algorithms(mode: tuple[bool, bool]) -> None:
        torch.use_deterministic_algorithms(mode[0], warn_only=mode[1])

    def autocast(kind: str) -> Any:
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else False

    def set_autocast(kind: str, dtype: Any) -> None:
        torch.set_autocast_enabled(kind, bool(dtype))
        if dtype:
            torch.set_autocast_dtype(kind, dtype)

    dtype = torch.get_default_dtype, torch.set_default_dtype
    yield _function(DEFAULT_DTYPE, *dtype, torch.float32, Effect.REAL)
    yield _function("default device", device, set_default_device, "cpu", Effect.REAL)
    yield _function("grad mode", torch.is_grad_enabled, torch.set_grad_enabled, True)
    yield _function("anomaly mode", torch.is_anomaly_enabled, torch.set_anomaly_enabled, False)
    yield _function("determinism", deterministic, use_deterministic_algorithms, (False, False))
    yield _function("flushing of denormals", _flushes_denormals, torch.set_flush_denormal, False)
    for kind in ("cpu", "cuda"):
        access = partial(autocast, kind), partial(set_autocast, kind)
        yield Setting(f"{kind} autocast", *access, (False,), Effect.REAL, ("autocast",))
    for kernel in ("flash", "mem_efficient", "math", "cudnn"):
        read = getattr(torch.backends.cuda, f"{kernel}_sdp_enabled")
        write = getattr(torch.backends.cuda, f"enable_{kernel}_sdp")
        yield _function(f"{kernel} attention", read, write, True)
    for path, default in {
        "cudnn.enabled": True,
        "cudnn.benchmark": False,
        "cudnn.deterministic": False,
        "mkldnn.enabled": True,
        "mkldnn.deterministic": False,
        "cuda.matmul.allow_fp16_reduced_precision_reduction": True,
        "cuda.matmul.allow_bf16_reduced_precision_reduction": True,
        "cuda.matmul.allow_fp16_accumulation": False,
    }.items():
        yield from _attribute(torch, f"backends.{path}", default)
    yield from _torch_precisions(torch)


def _torch_precisions(torch: Any) -> Iterator[Setting]:
    """The general precisions come first, since setting one also sets those below it."""
    words = ("set_float32_matmul_precision", "allow_tf32", "fp32_precision")

    def older(name: str, read: Callable[[], Any], write: Any, default: Any) -> Setting:
        def read_unless_mixed() -> Any:
            try:
                return read()
            except RuntimeError:  # fp32_precision has been set, and says it all
                return None

        def write_unless_mixed(value: Any) -> None:
            if value is not None:
                write(value)

        access = read_unless_mixed, write_unless_mixed
        return Setting(name, *access, (default, None), Effect.ON_GPUS, words)

    def newer(backend: str, *operations: str) -> Iterator[Setting]:
        if not hasattr(torch._C, "_get_fp32_precision_getter"):  # before torch 2.9
            return
        for operation in operations:
            yield Setting(
                f"fp32 precision ({backend}, {operation})",
                partial(torch._C._get_fp32_precision_getter, backend, operation),
                partial(torch._C._set_fp32_precision_setter, backend, operation),
                ("tf32",) if backend == "cuda" and operation in ("conv", "rnn") else _FULL,
                Effect.ON_GPUS,
                words,
            )

    for backend in ("generic", "cuda", "mkldnn"):
        yield from newer(backend, "all")
    matmul = torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    yield older("matmul precision", *matmul, "highest")
    cudnn = torch._C._get_cudnn_allow_tf32, torch._C._set_cudnn_allow_tf32
    yield older("backends.cudnn.allow_tf32", *cudnn, True)
    for backend in ("cuda", "mkldnn"):
        yield from newer(backend, "matmul", "conv", "rnn")


def _flushes_denormals() -> bool:
    return sys.float_info.min / 2 == 0


def _jax(jax: Any) -> Iterator[Setting]:
    for name in jax.config.values:
        if hasattr(jax.config, name) and not _JAX_LOCAL.search(name):
            defaults, effect = _JAX_KNOWN.get(name, ((), Effect.SLIGHT))
            access = partial(getattr, jax.config, name), partial(jax.config.update, name)
            yield Setting(name, *access, defaults, effect, (name, name.removeprefix("jax_")))


def _numpy(numpy: Any) -> Iterator[Setting]:
    def seterr(modes: dict[str, str]) -> None:
        numpy.seterr(**modes)

    def printing() -> tuple[Any, ...]:
        return tuple(map(numpy.get_printoptions().get, _PRINTING))

    def set_printoptions(values: tuple[Any, ...]) -> None:
        numpy.set_printoptions(**dict(zip(_PRINTING, values, strict=True)))

    modes = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
    yield _function("error handling", numpy.geterr, seterr, modes)
    yield _function("error callback", numpy.geterrcall, numpy.seterrcall, None)
    yield _function("print options", printing, set_printoptions, tuple(_PRINTING.values()))


def _mpmath(mpmath: Any) -> Iterator[Setting]:
    for context, name in (("mp", "precision"), ("iv", "interval precision")):
        for setting in _attribute(mpmath, f"{context}.prec", 53, Effect.REAL, "dps"):
            yield setting._replace(name=name)
    yield from _attribute(mpmath, "mp.rounding", "n", Effect.REAL)
    yield from _attribute(mpmath, "mp.trap_complex", False)
    yield from _attribute(mpmath, "mp.pretty", False)


def _decimal(decimal: Any) -> Iterator[Setting]:
    fields = {"prec": 28, "rounding": decimal.ROUND_HALF_EVEN, "Emin": -999999, "Emax": 999999}
    fields |= {"capitals": 1, "clamp": 0}
    values, current = attrgetter(*fields), decimal.getcontext

    def set_values(new: tuple[Any, ...]) -> None:
        for name, value in zip(fields, new, strict=True):
            setattr(current(), name, value)

    def set_traps(traps: dict[type, bool]) -> None:
        current().traps = traps

    default, words = tuple(fields.values()), (*fields, "setcontext", "localcontext")
    yield Setting("context", lambda: values(current()), set_values, (default,), Effect.REAL, words)
    trapped = (decimal.InvalidOperation, decimal.DivisionByZero, decimal.Overflow)
    traps = {signal: signal in trapped for signal in current().traps}
    yield Setting("traps", lambda: current().traps.copy(), set_traps, (traps,))


DEFAULT_DTYPE = "default dtype"
_FULL = ("none", "ieee")
_PRINTING = {"precision": 8, "threshold": 1000, "edgeitems": 3, "linewidth": 75}
_PRINTING |= {"suppress": False}
_JAX_LOCAL = re.compile("platform|default_device|backend|_cache|distributed|collectives")
"""Options that say where a process computes. Workers have other devices than the workflow."""
_JAX_KNOWN: dict[str, tuple[tuple[Any, ...], Effect]] = {
    "jax_enable_x64": ((False,), Effect.REAL),
    "jax_default_matmul_precision": ((None, "default"), Effect.ON_GPUS),
    "jax_default_prng_impl": (("threefry2x32",), Effect.REAL),
    "jax_random_seed_offset": ((0,), Effect.REAL),
    "jax_threefry_partitionable": ((), Effect.REAL),
    "jax_numpy_rank_promotion": (("allow",), Effect.SLIGHT),
    "jax_numpy_dtype_promotion": (("standard",), Effect.SLIGHT),
    "jax_debug_nans": ((False,), Effect.SLIGHT),
    "jax_debug_infs": ((False,), Effect.SLIGHT),
    "jax_disable_jit": ((False,), Effect.SLIGHT),
}
TABLES: dict[str, Callable[[Any], Iterator[Setting]]] = {
    "torch": _torch,
    "jax": _jax,
    "numpy": _numpy,
    "mpmath": _mpmath,
    "decimal": _decimal,
}


class NumericSettings:
    """Reads and writes the settings of one loaded library."""

    def __init__(self, library: str) -> None:
        self.table = list(TABLES[library](sys.modules[library]))
        self._readers = [setting.read for setting in self.table]

    def read(self) -> list[Any]:
        return list(map(call, self._readers))

    def write(self, values: list[Any]) -> None:
        for setting, value in zip(self.table, values, strict=True):
            if setting.read() != value:  # read now, since an earlier one may have set it
                setting.write(value)
