"""Reports the steps that a GradScaler skips, for which the optimizer calls no hook."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

_watchers: "weakref.WeakSet[SkippedSteps]" = weakref.WeakSet()


class SkippedSteps:
    """Calls `report` in place of each step that a scaler keeps from the optimizer."""

    def __init__(self, optimizer: torch.optim.Optimizer, report: Callable[[], None]) -> None:
        self.optimizer, self.report = optimizer, report
        self.stepped = False
        self._hook = optimizer.register_step_post_hook(self._note_step)
        _watchers.add(self)
        _wrap_scalers()

    def remove(self) -> None:
        self._hook.remove()
        _watchers.discard(self)

    def _note_step(self, *_: object) -> None:
        self.stepped = True


@functools.cache
def _wrap_scalers() -> None:
    """Wrap `GradScaler.step` on the class, as a scaler may be made later, or inside a library."""
    original = torch.amp.GradScaler.step

    @functools.wraps(original)
    def step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        watchers = [watcher for watcher in _watchers if watcher.optimizer is optimizer]
        for watcher in watchers:
            watcher.stepped = False
        result = original(scaler, optimizer, *args, **kwargs)
        for watcher in watchers:
            if not watcher.stepped:
                watcher.report()
        return result

    torch.amp.GradScaler.step = step  # type: ignore[method-assign,assignment]
