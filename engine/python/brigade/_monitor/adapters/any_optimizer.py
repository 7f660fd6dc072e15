"""For a monitor that is told of no optimizer, and goes by those that step."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from brigade._C import UsageError
from brigade._monitor.adapters import adapter_for, register_adapter
from brigade._monitor.adapters.base import Adapter
from brigade._monitor.adapters.pytorch import TorchAdapter
from brigade._monitor.adapters.step_hooks import EveryStep, StepHooks, Undo, trains
from brigade._monitor.weak import weakly


class AnyOptimizer(TorchAdapter):
    """Give it to a monitor of gradients as the optimizer.

    A step is the first, after a backward, of any optimizer that has a parameter of the model.
    It keeps no optimizer between steps, and does nothing in a forked child.
    """

    _keeps_gradients = False

    def __init__(self, model: nn.Module, on_step: Callable[[Any], None]) -> None:
        """`on_step` is given the optimizer, before each step."""
        super().__init__(None)
        self.has_new_gradients: Callable[[], bool] = lambda: False
        self.on_found: Callable[[Any], None] = lambda _: None
        self._model = model
        self._on_step = on_step
        self._latest: Adapter = Adapter(None)
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()  # optimizers of the model
        self._pid = os.getpid()

    def attach(self, before: Callable[[], Any], after: Callable[[bool], None]) -> Undo:
        self._before, self._after = weakly(before), weakly(after)
        return EveryStep(weakly(self._hook)).close

    def steps_taken(self) -> int:
        return self._latest.steps_taken()

    def _states(self, may_wait: bool) -> Iterator[Iterable[Any]]:
        return self._latest._states(may_wait)

    def _is_unused(self) -> bool:
        return self._latest._is_unused()

    def _hook(self, optimizer: Any, *_: Any) -> StepHooks | None:
        if os.getpid() != self._pid:
            return None
        if optimizer not in self._known:
            if not trains(optimizer, self._model):
                return None
            self._known.add(optimizer)
            self.on_found(optimizer)
        reference = weakref.ref(optimizer)
        enter, leave = weakly(self._enter), weakly(self._leave)
        return StepHooks(optimizer, lambda: enter(reference()), lambda did: leave(reference(), did))

    def _enter(self, optimizer: Any) -> object:
        if not self.has_new_gradients():
            return False
        self.optimizer, self._latest = optimizer, Adapter(optimizer)
        with contextlib.suppress(UsageError):  # its state cannot be read, but the gradients can
            self._latest = adapter_for(optimizer)
        self._on_step(optimizer)
        return self._before()

    def _leave(self, optimizer: Any, updated: bool) -> None:
        if optimizer is self.optimizer:
            self._after(updated)
            self.optimizer, self._latest = None, Adapter(None)


register_adapter(AnyOptimizer, lambda adapter: adapter)
