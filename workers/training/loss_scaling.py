"""Reports the steps that a GradScaler skips, of which no hook of the optimizer hears."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

_watches: "weakref.WeakSet[SkippedSteps]" = weakref.WeakSet()


class SkippedSteps:
    """Calls `report` in place of each step that a scaler keeps from the optimizer."""

    def __init__(self, optimizer: torch.optim.Optimizer, report: Callable[[], None]) -> None:
        self._optimizer, self._report = optimizer, report
        self._stepped = False
        self._hook = optimizer.register_step_post_hook(self._note_step)
        _watches.add(self)
        _wrap_scalers()

    def remove(self) -> None:
        self._hook.remove()
        _watches.discard(self)

    def _note_step(self, *_: object) -> None:
        self._stepped = True


@functools.cache
def _wrap_scalers() -> None:
    """On the class, since a scaler may be made later, or inside a library."""
    original = torch.amp.GradScaler.step

    @functools.wraps(original)
    def step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        watches = [watch for watch in _watches if watch._optimizer is optimizer]
        for watch in watches:
            watch._stepped = False
        result = original(scaler, optimizer, *args, **kwargs)
        for watch in watches:
            if not watch._stepped:
                watch._report()
        return result

    torch.amp.GradScaler.step = step  # type: ignore[method-assign,assignment]
