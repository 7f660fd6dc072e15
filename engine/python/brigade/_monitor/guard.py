"""`on_nonfinite="raise"` and `"skip"`: looks at what each update is about to read.

The figures of a step are those that backward left. The script may have edited the gradients since,
and may update the model with optimizers that the monitor was never given. So the guard reads the
gradients again, after all other hooks of every optimizer that has a parameter of the model.
"""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from brigade import _torch
from brigade._monitor.adapters.step_hooks import EveryStep, StepHooks, closure_in, members, trains
from brigade._monitor.gradients import Reading
from brigade._monitor.meter import Meter
from brigade._monitor.parameter_table import ParameterTable
from brigade._monitor.records import INFS, NANS, not_finite
from brigade._monitor.tensors import values_of
from brigade._patches import weakly

MOST_SKIPS = 10  # in a row


@dataclasses.dataclass
class Fault:
    """A NaN or an infinity that an update would have read."""

    name: str
    place: str  # in words
    nans: bool
    infs: bool
    ranks: tuple[int, ...] = ()  # that have found a fault
    shared: bool = True  # whether all ranks know of it
    in_a_row: int = 0  # how many updates have had a fault, this one included


class Guard:
    def __init__(
        self,
        parameters: ParameterTable,
        backwards: Callable[[], object],
        in_step: Callable[[], bool],
        stop: Callable[[Fault], None],
    ) -> None:
        """What `backwards` returns changes with each backward.

        `in_step` says whether an optimizer that is not torch's is in a step that has been checked.
        `stop` gets the faults of all other updates, and if it returns, the update is skipped.
        """
        self._parameters = parameters
        self._backwards = backwards
        self._in_step = in_step
        self._stop = stop
        self._meter = Meter(0, 0.0)
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()  # optimizers of the model
        # By the id of an optimizer, or None for `check_step`.
        self._in_a_row: dict[int | None, int] = {}
        self._skipped: set[int | None] = set()  # the same keys, since the last backward
        self._last_backward = backwards()
        self._checked = False  # whether `check_step` has seen the update that is about to begin
        self._steps = EveryStep(weakly(self._gate_for))

    def close(self) -> None:
        self._steps.close()

    def check_step(self, scaled: bool, refused: Reading | None = None) -> Fault | None:
        """Collective. For a step of the monitor's, which is stopped as a whole.

        `scaled` says that a loss scaler handles overflows. Then only the gradients count that the
        scaler has passed on to an update. A `refused` reading is that of a step that an exhausted
        scaler has left out.
        """
        stepping = _torch.stepping_optimizers()
        if refused is not None:
            name = self._parameters.names[np.flatnonzero(refused.bad)[0]]
            fault: Fault | None = Fault(name, f"the gradient of {name}", True, True)
        elif scaled:
            passed = [] if any(map(_has_own_check, stepping)) else stepping[-1:]
            fault = self._find(passed, {})
        else:
            every = [(held, self._parameters.gradient(held)) for held in self._parameters.held]
            gradients = {held.parameter: gradient for held, gradient in every if held.has_shard}
            fault = self._find(self._given(), gradients)
        self._checked = True
        return self._count(None, self._confer(fault))

    def is_skipping(self, key: int | None = None) -> bool:
        """Whether another optimizer's update from the same gradients has been skipped."""
        now = self._backwards()
        if now != self._last_backward or key in self._skipped:
            self._skipped.clear()
        self._last_backward = now
        skips = bool(self._skipped) or self._steps.any_skips()
        if skips:
            self._skipped.add(key)
        return skips

    def note_skip(self, key: int | None = None) -> None:
        self._skipped |= {key, *map(id, _torch.stepping_optimizers())}

    def _given(self) -> list[Any]:
        optimizers = self._parameters.optimizers.present
        return [each for each in optimizers if isinstance(each, torch.optim.Optimizer)]

    def _gate_for(self, optimizer: Any, *_: Any) -> StepHooks | None:
        if optimizer not in self._known:
            is_given = any(each is optimizer for each in self._given())
            if not (is_given or trains(optimizer, self._parameters.module)):
                return None
            self._known.add(optimizer)
        # An optimizer that another one steps, or that steps in backward, may not on every rank.
        outer = _torch.stepping_optimizers()[1:]
        inner = self._in_step() or any(each in self._known for each in outer)
        self._checked = False
        StepHooks.put_last(optimizer)
        check = functools.partial(weakly(self._check), weakref.ref(optimizer))
        return _Gate(
            optimizer, check, not inner and _torch.backward_id() < 0, self._has_new_backward()
        )

    def _has_new_backward(self) -> bool:
        return self._backwards() != self._last_backward

    def _check(self, reference: Callable[[], Any], shared: bool) -> bool:
        """Returns whether to skip the update."""
        optimizer = reference()
        if self._checked:
            self._checked = False
            return False
        skips = self.is_skipping(id(optimizer))
        overflowed = any(
            bool(getattr(each, "found_inf", False)) for each in _torch.stepping_optimizers()
        )
        fault = None if overflowed or skips else self._find([optimizer], {})
        if shared:
            fault = self._confer(fault)
        elif fault is not None:
            fault.ranks, fault.shared = (self._parameters.peers.rank,), False
        if not skips and (fault := self._count(id(optimizer), fault)) is not None:
            self._stop(fault)
            self.note_skip(id(optimizer))
        return skips or fault is not None

    def _count(self, key: int | None, fault: Fault | None) -> Fault | None:
        before = self._in_a_row.pop(key, 0)
        if fault is not None:
            fault.in_a_row = before + 1
            self._in_a_row[key] = fault.in_a_row % (MOST_SKIPS + 1)
        return fault

    def _confer(self, mine: Fault | None) -> Fault | None:
        peers = self._parameters.peers
        if not peers.any_rank(mine is not None):
            return None
        faults = {rank: fault for rank, fault in peers.confer(mine).items() if fault is not None}
        return dataclasses.replace(next(iter(faults.values())), ranks=tuple(faults))

    @torch.no_grad()
    def _find(self, optimizers: Sequence[Any], gradients: dict[Any, Any]) -> Fault | None:
        """The first fault in these gradients, or in the optimizers' other gradients or settings."""
        gradients = {p: p.grad for each in optimizers for p in members(each)} | gradients
        values = (None if each is None else values_of(each) for each in gradients.values())
        self._meter.grow(len(gradients))
        self._meter.add(enumerate(values))
        table, _ = self._meter.take()
        if (rows := np.flatnonzero(not_finite(table))).size:
            name = self._name_of(list(gradients)[rows[0]], optimizers)
            return Fault(name, f"the gradient of {name}", *(table[rows[0], [NANS, INFS]] > 0))
        return next(_bad_settings(optimizers), None)

    def _name_of(self, parameter: Tensor, optimizers: Sequence[Any]) -> str:
        for held in self._parameters.held:
            if held.parameter is parameter:
                return held.name
        return next(
            f'{name}["params"][{place}]'
            for name, group in _groups(optimizers)
            for place, member in enumerate(group["params"])
            if member is parameter
        )


class _Gate(StepHooks):
    """Checks whenever a step may have gradients that have not been checked."""

    def __init__(
        self, optimizer: Any, check: Callable[[bool], bool], shared: bool, follows_backward: bool
    ) -> None:
        super().__init__(optimizer, lambda: check(shared), lambda _: None)
        self._check = check
        # Unlike torch's optimizers, SAM moves the weights before it calls its closure.
        is_known = type(optimizer).step.__module__.startswith(("torch.", "brigade."))
        self._reads_before_closure = follows_backward and not is_known

    def _on_entry(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._reads_before_closure and closure_in(args, kwargs) is not None:
            self._begin(optimizer)
        return super()._on_entry(optimizer, args, kwargs)

    def _on_closure(self, optimizer: Any, calls: int) -> None:
        self._begin(optimizer)

    def _on_reentry(self, optimizer: Any, has_closure: bool) -> None:
        if not has_closure and self._check(False):
            self._hide(optimizer)


def _has_own_check(optimizer: Any) -> bool:
    """Whether a scaler has called its step despite an overflow, or has left the check to it."""
    return bool(getattr(optimizer, "found_inf", getattr(optimizer, _torch.UNSCALES, False)))


def _groups(optimizers: Iterable[Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    for optimizer in optimizers:
        for index, group in enumerate(optimizer.param_groups):
            yield f"{type(optimizer).__name__}.param_groups[{index}]", group


def _bad_settings(optimizers: Sequence[Any]) -> Iterator[Fault]:
    """A schedule can spoil these three. Other settings may be infinite or NaN to mean "off"."""
    for name, group in _groups(optimizers):
        for key in ("lr", "weight_decay", "momentum"):
            value = group.get(key)
            is_number = isinstance(value, float) or (torch.is_tensor(value) and value.numel() == 1)
            if is_number and not math.isfinite(number := float(value)):  # type: ignore[arg-type]
                yield Fault(key, f'{name}["{key}"]', math.isnan(number), math.isinf(number))
