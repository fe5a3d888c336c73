from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

VECTORS: str

def kernel_named(name: str, /) -> int: ...
def reduce(kernel: int, parts: list[NDArray[Any]], out: NDArray[Any], divisor: int, /) -> None: ...
def encode(
    int8: bool, values: NDArray[Any], residual: NDArray[Any] | None, message: NDArray[Any], /
) -> None: ...
def decode(
    int8: bool, message: NDArray[Any], values: NDArray[Any], accumulate: bool, /
) -> None: ...

class Board:
    barriers: int
    calls: int
    digest: int
    busy: bool
    def __new__(
        cls,
        headers: NDArray[Any],
        staging: NDArray[Any],
        rank: int,
        size: int,
        nap: Callable[[float], None],
        /,
    ) -> Board: ...
    def sign(self, digest: bytes, /) -> None: ...
    def arrive(self) -> None: ...
    def ready(self) -> bool: ...
    def agreed(self) -> bool: ...
    def run(self, order: tuple[Any, ...], x: NDArray[Any], out: NDArray[Any], /) -> bool:
        """A whole collective. Tells whether the ranks made the same call."""
    def repeat(self, collective: int, x: object, out: object, setting: object, /) -> Any:
        """The result of a call like one that was run before, False on a mismatch, or else None."""
    def add_region(self, number: int, own_row: NDArray[Any], /) -> None: ...
    def drop_region(self, number: int, /) -> None: ...
