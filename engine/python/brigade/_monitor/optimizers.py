"""The script's optimizers: which adapter answers for a parameter, and when a step begins and ends.

Several optimizers count as one. A step then begins with the first optimizer's `step()`, and ends
with the last one's. If the script leaves an optimizer out, the step ends when the next step begins:
with an optimizer that has had its turn, or after another backward.

A newcomer is a later optimizer that shares a tensor with the present ones. If it is the first to
step after a backward, it replaces those with which it shares a tensor. Otherwise it joins them.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from brigade import _torch
from brigade._monitor.adapters import adapter_for, adapters_for, unwrapped
from brigade._monitor.adapters.base import Adapter
from brigade._monitor.adapters.pytorch import TorchAdapter
from brigade._monitor.adapters.step_hooks import EveryStep, StepHooks, Undo, closure_in, members
from brigade._patches import weakly


class StepEvents(NamedTuple):
    """What `Optimizers` calls."""

    before: Callable[[], Any]  # a step begins; if this returns True, the update is skipped
    after: Callable[[Any], None]  # the step ends; it is told whether there was an update
    has_new_gradients: Callable[[], bool]  # whether a backward has run since the step began
    on_update: Callable[[], None]  # one of several optimizers has stepped
    on_found: Callable[[Any], None]  # an optimizer that was not given is in its first step


class Optimizers:
    independent = False  # whether one rank may take a step that another does not

    def __init__(self, given: Any) -> None:
        """`given` is one optimizer, a list of them, or None."""
        self.adapters = [adapter_for(None)] if given is None else adapters_for(listed(given))
        self.generation = 0  # how often a newcomer has changed the adapters
        self._former_tensors: set[int] = set()  # the ids of those of earlier generations
        self._owners: dict[int, Adapter] = {}  # by the id of a parameter
        self._group_sizes: list[int] = []  # when `_owners` was made
        self._updated: dict[Adapter, Any] | None = None  # so far in this step; None between steps
        self._skips: object = False
        self._undo: list[Undo] = []

    @property
    def present(self) -> list[Any]:
        return [adapter.optimizer for adapter in self.adapters if adapter.optimizer is not None]

    @property
    def final_after_backward(self) -> bool:
        return all(adapter._final_after_backward for adapter in self.adapters)

    @property
    def keep_gradients(self) -> bool:
        """A script may clear one optimizer's gradients before the next optimizer's step."""
        return len(self.adapters) == 1 and all(part._keeps_gradients for part in self.parts())

    def can_skip(self) -> bool:
        return all(adapter._can_skip() for adapter in self.adapters)

    def parts(self) -> list[Adapter]:
        """The adapters of the optimizers that have the state, also of those inside a chain."""
        return [part for adapter in self.adapters for part in adapter._parts()]

    def of(self, parameter: Tensor) -> Adapter:
        """The adapter of the optimizer that updates the parameter, or else the first."""
        if len(self.adapters) > 1 and id(parameter) not in self._owners:
            lists = [(a, g["params"]) for a in self.adapters for g in a.optimizer.param_groups]
            if (sizes := [len(tensors) for _, tensors in lists]) != self._group_sizes:
                self._group_sizes = sizes
                self._owners = {id(p): owner for owner, tensors in lists[::-1] for p in tensors}
        return self._owners.get(id(parameter), self.adapters[0])._owner(parameter)

    def states(self, may_wait: bool) -> Iterator[Iterable[Any]]:
        """See `Adapter._states`."""
        for part in self.parts():
            yield from part._states(may_wait)

    def attach(self, events: StepEvents) -> Undo:
        """Puts the hooks on, by which the optimizers keep the owner of the `events` alive."""
        self._events = events
        self._hook()
        follows = all(map(_steps_as_torchs, self.adapters))
        newcomers = EveryStep(weakly(self._follow_newcomer)) if follows else None

        def undo() -> None:
            if newcomers is not None:
                newcomers.close()
            self._unhook()

        return undo

    def end_step(self) -> bool:
        """Ends a step that is still waiting for one of several optimizers, and says if it has."""
        updated, self._updated = self._updated, None
        if updated is not None:
            self._events.after(any(updated.values()))
        return updated is not None

    def _hook(self) -> None:
        for adapter in self.adapters:
            before, after = self._events.before, self._events.after
            if len(self.adapters) > 1:
                before = functools.partial(self._before_one, adapter)
                after = functools.partial(self._after_one, adapter)
            self._undo.append(adapter.attach(before, after))

    def _unhook(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _before_one(self, adapter: Adapter) -> object:
        if self._updated is None or adapter in self._updated or self._events.has_new_gradients():
            self.end_step()
            self._skips, self._updated = self._events.before(), {}
        return self._skips

    def _after_one(self, adapter: Adapter, updated: Any) -> None:
        if self._updated is not None:
            self._updated[adapter] = updated
            self._events.on_update()
            if len(self._updated) == len(self.adapters):
                self.end_step()

    def _follow_newcomer(self, optimizer: Any, *arguments: Any) -> StepHooks | None:
        present = self.present
        if any(optimizer is each for each in present) or not self._is_newcomer(optimizer):
            return None
        self._events.on_found(optimizer)
        if self._events.has_new_gradients() or closure_in(*arguments) is not None:
            own = set(map(id, members(optimizer)))
            self._replace([p for p in present if own.isdisjoint(map(id, members(p)))] + [optimizer])
            return None
        # The monitor's step has ended, so the newcomer gets its hooks when its own step is over.
        joins = functools.partial(self._replace, [*present, optimizer])
        return StepHooks(optimizer, lambda: False, lambda _: None, when_removed=joins)

    def _is_newcomer(self, optimizer: Any) -> bool:
        """An optimizer that wraps a present one, or that a present one steps, is none."""
        if self._tensors().isdisjoint(map(id, members(optimizer))) or _torch.backward_id() >= 0:
            return False
        inside = {id(each) for each in (*unwrapped(optimizer), *vars(optimizer).values())}
        outside = set(map(id, _torch.stepping_optimizers()))
        if not (inside | outside).isdisjoint(map(id, self.present)):
            return False
        return (
            _steps_as_torchs(adapter := adapter_for(optimizer)) and adapter.optimizer is optimizer
        )

    def _tensors(self) -> set[int]:
        """The ids of all that the optimizers update, or have updated."""
        return self._former_tensors | {id(p) for each in self.present for p in members(each)}

    def _replace(self, optimizers: list[Any]) -> None:
        self._former_tensors = self._tensors()
        self.end_step()
        self._unhook()
        self.adapters, self._owners, self._group_sizes = adapters_for(optimizers), {}, []
        self.generation += 1
        self._hook()


def listed(given: Any) -> list[Any]:
    """A monitor's argument `optimizer`, as a list."""
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]


def _steps_as_torchs(adapter: Adapter) -> bool:
    return isinstance(adapter, TorchAdapter) and adapter._can_skip()
