"""The loss scale, from torch's GradScaler or from the optimizer.

Nothing leads from a model or an optimizer to its GradScaler. So while a monitor that was not given
a scaler is open, the methods `scale`, `step` and `update` of that class are wrapped. If the monitor
was given a scaler, only the methods of that object are.
"""

import contextvars
import dataclasses
import functools
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler, OptState

from brigade import _torch
from brigade._monitor import later
from brigade._monitor.adapters import unwrapped
from brigade._monitor.optimizers import Optimizers
from brigade._patches import Listeners, Patch

_listeners: "Listeners[Scaling]" = Listeners()
_patches: dict[tuple[type, str], Patch] = {}
_METHODS = {"scale", "step", "update"}
# The ids of the optimizers of all calls of `GradScaler.step` that this thread is in.
_in_scaler_step = contextvars.ContextVar[tuple[int, ...]]("in_scaler_step", default=())


@dataclasses.dataclass(frozen=True)
class Scale:
    """The loss scale of one backward. Its methods may wait for the GPU."""

    of_scaler: float | later.Later | None  # None without a GradScaler
    of_optimizer: float
    optimizer_handles_overflow: bool

    def value(self) -> float:
        """How many times too large backward makes the gradients."""
        of_scaler = 1.0 if self.of_scaler is None else float(self.of_scaler)
        return of_scaler * self.of_optimizer or 1.0  # a scale can decay to nothing

    def handles_overflow(self) -> bool:
        """What is still not finite at a scale below 1 is no overflow, and would never end."""
        scaled = self.of_scaler is not None and float(self.of_scaler) >= 1
        return scaled or self.optimizer_handles_overflow


class Scaling:
    def __init__(
        self,
        optimizers: Optimizers,
        given: Sequence[Any],
        scaler: GradScaler | None,
        on_scale: Callable[[], None],
        on_skip: Callable[[], None],
    ) -> None:
        """`on_scale` comes before a scaled backward, and `on_skip` after a step was left out.

        `given` are the optimizers as the script gave them, with any wrappers.
        """
        self._optimizers = optimizers
        # A scaler knows an optimizer by the id of whichever layer it was given.
        keys = [[id(layer) for layer in unwrapped(optimizer)] for optimizer in given]
        self._keys = [key for own in keys for key in own]
        self._keys_of = {key: own for own in keys for key in own}
        self._given = scaler
        self._on_scale = on_scale
        self._on_skip = on_skip
        self._scaler: GradScaler | None = None  # the latest to scale a loss since the last step
        self._scale: float | later.Later | None = None
        # The scale of each scaler that has scaled a loss since the last step.
        self._scales: dict[GradScaler, float | later.Later] = {}
        self._of_other_models: weakref.WeakSet[GradScaler] = weakref.WeakSet()
        _listeners.add(self, () if scaler else _patches_of(GradScaler))
        if scaler is not None:
            _listen_to(scaler)

    def close(self) -> None:
        _listeners.discard(self)
        if self._given is not None and all(other._given is not self._given for other in _listeners):
            for method in _METHODS:
                vars(self._given).pop(method, None)

    def add_optimizer(self, optimizer: Any) -> None:
        """Call it in the optimizer's first step. A scaler may have been given a wrapper of it."""
        self._keys_of[id(optimizer)] = own = [id(optimizer), *_in_scaler_step.get()]
        self._keys += own

    def now(self) -> Scale:
        adapter = self._optimizers.adapters[0]
        return Scale(self._scale, adapter.loss_scale(), adapter.handles_overflow())

    def of_backward(self) -> float:
        """How many times too large backward makes the gradients."""
        return self.now().value()

    def on_device(self) -> torch.Tensor | None:
        """The GradScaler's part of the loss scale, if the host would have to wait for it."""
        return _torch.loss_scale(self._scaler) if isinstance(self._scale, later.Later) else None

    def of_step(self, parameter: torch.Tensor) -> float:
        """How many times too large a parameter's gradient is as the optimizer's step begins."""
        keys = self._keys_of.get(id(self._optimizers.of(parameter).optimizer), [])
        unscaled = any(state["stage"] != OptState.READY for state in self._states(keys))
        return self.now().of_optimizer if unscaled else self.of_backward()

    def confirm(self) -> bool:
        """At a step. False if the latest scale turns out to be another model's."""
        if self._scaler is None or not self._keys or self._states(self._keys):
            return True
        scales = self._scales
        self.reset()
        for scaler, scale in scales.items():
            if _torch.scaler_states(scaler).keys().isdisjoint(self._keys):
                self._of_other_models.add(scaler)
            else:
                self._scaler, self._scale = scaler, scale
        return False

    def reset(self) -> None:
        self._scaler, self._scale, self._scales = None, None, {}

    def _states(self, keys: list[int]) -> list[dict[str, Any]]:
        states = _torch.scaler_states(self._scaler) if self._scaler else {}
        return [states[key] for key in keys if key in states]

    def _before_scale(self, scaler: GradScaler) -> None:
        if scaler not in self._of_other_models:
            scale = _torch.loss_scale(scaler)
            behind = scale is not None and later.runs_behind(scale)
            self._scaler, self._scale = scaler, later.Later(scale) if behind else scaler.get_scale()
            self._scales[scaler] = self._scale
            self._on_scale()

    def _before_update(self, scaler: GradScaler) -> None:
        awaits_optimizer = self._optimizers.independent and not self._keys
        if awaits_optimizer or any(key in _torch.scaler_states(scaler) for key in self._keys):
            self._of_other_models.discard(scaler)
            if scaler is self._scaler:  # an update would have called reset()
                self._on_skip()


def _patches_of(kind: type[GradScaler]) -> Iterator[Patch]:
    for method in _METHODS.intersection(vars(kind)):
        patch = Patch(kind, method, functools.partial(_told, method=method, given=False))
        yield _patches.setdefault((kind, method), patch)
    for subclass in kind.__subclasses__():
        yield from _patches_of(subclass)


def _listen_to(scaler: GradScaler) -> None:
    """Wraps one object's methods. They go by way of its class, so a copy calls its own."""

    def own(method: str) -> Any:
        @functools.wraps(getattr(GradScaler, method))
        def original(scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
            return getattr(type(scaler), method)(scaler, *args, **kwargs)

        return types.MethodType(_told(original, method, given=True), scaler)

    vars(scaler).update({method: own(method) for method in _METHODS})


def _told(original: Any, method: str, given: bool) -> Any:
    """Wraps a method of a scaler that a monitor was `given`, or else of the scaler's class."""
    if method == "step":
        return _noting_optimizer(original)
    event = Scaling._before_scale if method == "scale" else Scaling._before_update

    @torch.compiler.disable
    def tell(scaler: GradScaler) -> None:
        for listener in _listeners if scaler.is_enabled() else ():
            if listener._given is (scaler if given else None):
                event(listener, scaler)

    @functools.wraps(original)
    def wrapper(scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
        tell(scaler)
        return original(scaler, *args, **kwargs)

    return wrapper


def _noting_optimizer(step: Any) -> Any:
    @functools.wraps(step)
    def wrapper(scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
        optimizer = args[0] if args else kwargs.get("optimizer")
        token = _in_scaler_step.set((*_in_scaler_step.get(), id(optimizer)))
        try:
            return step(scaler, *args, **kwargs)
        finally:
            _in_scaler_step.reset(token)

    return wrapper
