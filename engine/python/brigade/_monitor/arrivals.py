"""This rank's own gradients, measured by hooks as autograd hands them over."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from brigade import _torch
from brigade._monitor import records
from brigade._monitor.meter import Meter
from brigade._monitor.module_hooks import ModuleHook
from brigade._monitor.parameter_hooks import hook_parameter
from brigade._monitor.parameter_table import Held
from brigade._monitor.records import Array
from brigade._monitor.tensors import is_readable
from brigade._patches import weakly


class Arrivals:
    """Parameters are known by identity, so one that has no row yet can be watched too."""

    def __init__(
        self, measures: bool, follows_grad: bool, eps: float, on_arrival: Callable[..., None]
    ) -> None:
        """Unless `measures` is set, only the order is noted. With `follows_grad`, a `.grad` of
        None means that the script has cleared the gradient, perhaps without a step.
        """
        self._measures = measures
        self._follows_grad = follows_grad
        self._on_arrival = on_arrival
        self._meter = Meter(0, eps)
        self._slots: dict[int, tuple[int, Tensor]] = {}  # by id: the meter's row, the parameter
        self._next_free_slot = itertools.count().__next__
        self._order: dict[int, None] = {}  # the slots, in the order of arrival
        self._handles: list[Any] = []
        self._hooked: dict[int, tuple[Tensor, Tensor, Any]] = {}  # by slot: see _hook_tensor

    def watch(self, module: nn.Module, parameters: Sequence[Tensor]) -> None:
        """Watches these parameters and no others. Their figures so far are kept."""
        self.close()
        kept = {id(parameter) for parameter in parameters}
        for key in self._slots.keys() - kept:
            slot, _ = self._slots.pop(key)
            self._meter.clear(slot)
            self._order.pop(slot, None)
        used = {slot for slot, _ in self._slots.values()}
        self._next_free_slot = itertools.filterfalse(used.__contains__, itertools.count()).__next__
        for parameter in parameters:
            self._hook(parameter)
        self._hook_gathered_copies(module, {id(p) for p in parameters if hasattr(p, "placements")})

    def add(self, parameter: Tensor) -> None:
        if id(parameter) not in self._slots:
            self._hook(parameter)

    def close(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._hooked.clear()

    def any(self) -> bool:
        return bool(self._order)

    def take(self, parameters: Sequence[Held], rows: int) -> tuple[Array, list[int]]:
        """A table of so many `rows`, and the rows in the order of arrival. Starts afresh."""
        row_of = {self._slots[id(held.parameter)][0]: held.row for held in parameters}
        table = records.empty_table(rows)
        table[np.fromiter(row_of.values(), int)] = self._meter.take()[0][np.fromiter(row_of, int)]
        order, self._order = self._order, {}
        return table, [row_of[slot] for slot in order if slot in row_of]

    def _hook(self, parameter: Tensor) -> None:
        if id(parameter) not in self._slots:
            slot = self._next_free_slot()
            self._slots[id(parameter)] = slot, parameter
            self._meter.grow(slot + 1)
        if hasattr(parameter, "placements"):  # a DTensor without FSDP2 is what autograd knows
            self._handles += hook_parameter(parameter, None, weakly(self._arrived))
        else:
            self._hook_tensor(parameter, parameter)

    def _hook_gathered_copies(self, module: nn.Module, unhooked: set[int]) -> None:
        """Under FSDP2, autograd knows only the whole copies that stand in during a forward."""

        def hook(places: list[tuple[dict[str, Any], str, Any]], *_: Any) -> None:
            for members, key, shard in places if unhooked else ():
                if members.get(key, shard) is not shard and id(shard) in unhooked:
                    unhooked.remove(id(shard))
                    self._hook_tensor(shard, members[key])

        for unit in module.modules() if unhooked else ():
            if hasattr(unit, _torch.FSDP_STATE):
                places = [
                    (_torch.own_parameters(layer), key, parameter)
                    for layer in unit.modules()
                    for key, parameter in _torch.own_parameters(layer).items()
                    if id(parameter) in unhooked
                ]
                self._handles.append(ModuleHook(unit, functools.partial(hook, places), before=True))

    def _hook_tensor(self, parameter: Tensor, tensor: Tensor) -> None:
        """The collector cannot see through a tensor's hooks, so they refer to nothing strongly."""
        slot, _ = self._slots[id(parameter)]
        arrives = functools.partial(weakly(self._arrives), slot) if self._measures else None
        self._hooked[slot] = parameter, tensor, arrives
        accumulated = functools.partial(weakly(self._accumulated), slot)
        self._handles += hook_parameter(tensor, arrives, accumulated)

    def _arrives(self, slot: int, gradient: Tensor | None) -> None:
        parameter, tensor, _ = self._hooked[slot]
        if self._follows_grad and parameter.grad is None:
            self._meter.clear(slot)
        # Megatron's fused layers add to main_grad themselves, and give autograd junk.
        if not getattr(tensor, "grad_added_to_main_grad", False):
            self._measure(slot, gradient)

    def _accumulated(self, slot: int, tensor: Tensor) -> None:
        self._order.setdefault(slot)
        self._on_arrival()
        arrives = self._hooked[slot][2]
        if arrives and next(reversed(_torch.backward_hooks(tensor).values())) is not arrives:
            self._measure(slot, tensor.grad)  # a later hook may have changed the gradient

    def _arrived(self, _: Tensor) -> None:
        self._on_arrival()

    def _measure(self, slot: int, gradient: Tensor | None) -> None:
        if gradient is not None and is_readable(gradient):
            self._meter.add([(slot, gradient)])
