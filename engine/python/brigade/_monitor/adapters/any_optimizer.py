"""For a monitor that is told of no optimizer, and goes by those that step."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from brigade._monitor.adapters import adapter_for, register_adapter
from brigade._monitor.adapters.base import Adapter
from brigade._monitor.adapters.pytorch import TorchAdapter
from brigade._monitor.adapters.step_hooks import StepHooks, Undo


class AnyOptimizer(TorchAdapter):
    """Give it to a monitor of gradients as the optimizer.

    A step is the first, after a backward, of any optimizer that has a parameter of the model.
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
        self._stepping: int | None = None  # the id of the optimizer whose step counts
        self._hooks: weakref.WeakKeyDictionary[Any, StepHooks] = weakref.WeakKeyDictionary()

    def attach(self, before: Callable[[], Any], after: Callable[[bool], None]) -> Undo:
        @torch.compiler.disable
        def notice(optimizer: Any, *_: Any) -> None:  # it runs before the optimizer's own hooks
            if optimizer not in self._hooks and self._trains(optimizer):
                self._hooks[optimizer] = self._hook(weakref.ref(optimizer), before, after)
                self.on_found(optimizer)

        handle = register_optimizer_step_pre_hook(notice)

        def undo() -> None:
            handle.remove()
            for hooks in self._hooks.values():
                hooks.remove()

        return undo

    def steps_taken(self) -> int:
        return self._latest.steps_taken()

    def _states(self) -> Iterator[Iterable[Any]]:
        return self._latest._states()

    def _is_unused(self) -> bool:
        return self._latest._is_unused()

    def _trains(self, optimizer: Any) -> bool:
        own = set(self._model.parameters())
        return any(not own.isdisjoint(group["params"]) for group in optimizer.param_groups)

    def _hook(
        self, optimizer: Callable[[], Any], before: Callable[[], Any], after: Callable[[bool], None]
    ) -> StepHooks:
        def enter() -> object:
            if not self.has_new_gradients():
                return False
            if self.optimizer is not optimizer():
                self.optimizer, self._latest = optimizer(), adapter_for(optimizer())
            self._stepping = id(self.optimizer)
            self._on_step(self.optimizer)
            return before()

        def leave(updated: bool) -> None:
            if self._stepping == id(optimizer()):
                self._stepping = None
                after(updated)

        return StepHooks(optimizer(), enter, leave)


register_adapter(AnyOptimizer, lambda adapter: adapter)
