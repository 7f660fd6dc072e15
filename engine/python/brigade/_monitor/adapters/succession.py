"""Follows a script that goes on with another optimizer."""

import functools
from collections.abc import Callable
from typing import Any

from brigade import _torch
from brigade._monitor.adapters import adapter_for, unwrapped
from brigade._monitor.adapters.base import Adapter
from brigade._monitor.adapters.pytorch import TorchAdapter
from brigade._monitor.adapters.several import ListAdapter
from brigade._monitor.adapters.step_hooks import EveryStep, StepHooks, Undo, closure_in, members
from brigade._monitor.weak import weakly


class Succession:
    """Stands for the adapter of the present optimizers, to which it passes all questions.

    A newcomer is an optimizer that has a tensor of theirs. If it is the first to step after a
    backward, it replaces those with which it shares one. Otherwise it joins them, as in a list.
    """

    def __init__(self, adapter: Adapter) -> None:
        self.has_new_gradients: Callable[[], bool] = lambda: False
        self.on_update: Callable[[], None] = lambda: None  # after each of several optimizers' steps
        self.on_found: Callable[[Any], None] = lambda _: None
        self._present = adapter
        self._generation = 0
        self._earlier: set[int] = set()  # the ids of the tensors of those that have been replaced

    @staticmethod
    def suits(adapter: Adapter) -> bool:
        return isinstance(adapter, TorchAdapter | ListAdapter) and adapter._can_skip()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._present, name)

    def attach(self, before: Callable[[], Any], after: Callable[[bool], None]) -> Undo:
        self._calls = before, after
        self._attach()
        steps = EveryStep(weakly(self._notice))

        def undo() -> None:
            steps.close()
            self._detach()

        return undo

    def _attach(self) -> None:
        if isinstance(self._present, ListAdapter):
            self._present.has_new_gradients = self.has_new_gradients
            self._present.on_update = self.on_update
        self._detach = self._present.attach(*self._calls)

    def _notice(self, optimizer: Any, *arguments: Any) -> StepHooks | None:
        given = self._present.optimizer
        present = given if isinstance(given, list) else [given]
        if any(optimizer is each for each in present) or not self._is_newcomer(optimizer, present):
            return None
        self.on_found(optimizer)
        if self.has_new_gradients() or closure_in(*arguments) is not None:
            own = set(map(id, members(optimizer)))
            self._take([p for p in present if own.isdisjoint(map(id, members(p)))] + [optimizer])
            return None
        # The step that it belongs to has ended, so it gets its hooks when its own step is over.
        joins = functools.partial(self._take, [*present, optimizer])
        return StepHooks(optimizer, lambda: False, lambda _: None, when_removed=joins)

    def _is_newcomer(self, optimizer: Any, present: list[Any]) -> bool:
        known = self._earlier | {id(tensor) for each in present for tensor in members(each)}
        if known.isdisjoint(map(id, members(optimizer))) or _torch.backward_id() >= 0:
            return False
        inside = {id(each) for each in (*unwrapped(optimizer), *vars(optimizer).values())}
        outside = set(map(id, _torch.stepping_optimizers()))
        if not (inside | outside).isdisjoint(map(id, present)):
            return False
        return self.suits(adapter := adapter_for(optimizer)) and adapter.optimizer is optimizer

    def _take(self, optimizers: list[Any]) -> None:
        given = self._present.optimizer
        for each in given if isinstance(given, list) else [given]:
            self._earlier.update(map(id, members(each)))
        self._present._end_step()
        self._detach()
        self._present = adapter_for(optimizers)
        self._generation += 1
        self._attach()
