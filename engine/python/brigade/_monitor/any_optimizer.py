"""For `brigade run --monitor`, which is told of no optimizer, and goes by those that step."""

import contextlib
import os
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from brigade._C import UsageError
from brigade._monitor.adapters import adapter_for
from brigade._monitor.adapters.base import Adapter
from brigade._monitor.adapters.step_hooks import EveryStep, StepHooks, Undo, trains
from brigade._monitor.optimizers import Optimizers, StepEvents
from brigade._patches import weakly


class AnyOptimizer(Optimizers):
    """Give it to a monitor of gradients as the optimizer.

    A step is the first, after a backward, of any optimizer that has a parameter of the model.
    This class keeps no optimizer between steps, and does nothing in a forked child.
    """

    independent = True  # the script has asked for no monitor, so its ranks step as they like

    def __init__(self, model: nn.Module, on_step: Callable[[Any], None]) -> None:
        """`on_step` is given the optimizer, before each step."""
        super().__init__(None)
        self._model = model
        self._on_step = on_step
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()  # optimizers of the model
        self._pid = os.getpid()

    def parts(self) -> list[Adapter]:
        with contextlib.suppress(UsageError):  # its state cannot be read, but the gradients can
            return [adapter_for(self.adapters[0].optimizer)]
        return self.adapters

    def attach(self, events: StepEvents) -> Undo:
        self._events = StepEvents._make(weakly(event) for event in events)  # type: ignore[arg-type]
        return EveryStep(weakly(self._hook_step)).close

    def _hook_step(self, optimizer: Any, *_: Any) -> StepHooks | None:
        if os.getpid() != self._pid:
            return None
        if optimizer not in self._known:
            if not trains(optimizer, self._model):
                return None
            self._known.add(optimizer)
            self._events.on_found(optimizer)
        reference = weakref.ref(optimizer)
        enter, leave = weakly(self._enter), weakly(self._leave)
        return StepHooks(optimizer, lambda: enter(reference()), lambda did: leave(reference(), did))

    def _enter(self, optimizer: Any) -> object:
        if not self._events.has_new_gradients():
            return False
        self.adapters[0].optimizer = optimizer
        self._on_step(optimizer)
        return self._events.before()

    def _leave(self, optimizer: Any, updated: bool) -> None:
        if optimizer is self.adapters[0].optimizer:
            self._events.after(updated)
            self.adapters[0].optimizer = None
