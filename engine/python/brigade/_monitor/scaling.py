"""The loss scale, from torch's GradScaler or from the optimizer.

Nothing leads from a model or an optimizer to its GradScaler. So while a monitor is open, that
class's `scale` and `update` tell the monitor of each call, and do what they always do.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler, OptState

from brigade import _torch
from brigade._monitor import later
from brigade._monitor.adapters.base import Adapter
from brigade._patches import Patch

_listeners: list["Scaling"] = []
_patches: dict[tuple[type, str], Patch] = {}


@dataclasses.dataclass(frozen=True)
class Scale:
    """One backward's. Its methods may wait for the GPU."""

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
        adapter: Adapter,
        optimizers: list[Any],
        on_scale: Callable[[], None],
        on_skip: Callable[[], None],
    ) -> None:
        """`on_scale` comes before a scaled backward, and `on_skip` after a step was left out."""
        self._adapter = adapter
        self._keys = [id(optimizer) for optimizer in optimizers if optimizer is not None]
        self._on_scale = on_scale
        self._on_skip = on_skip
        self._scaler: GradScaler | None = None  # that has scaled a loss since the last step
        self._scale: float | later.Later | None = None
        self._others: weakref.WeakSet[GradScaler] = weakref.WeakSet()  # of other models
        _listeners.append(self)
        self._releases = [patch.hold(self) for patch in _patches_of(GradScaler)]

    def close(self) -> None:
        _listeners.remove(self)
        for release in self._releases:
            release()

    def now(self) -> Scale:
        return Scale(self._scale, self._adapter.loss_scale(), self._adapter.handles_overflow())

    def of_backward(self) -> float:
        """How many times too large backward makes the gradients."""
        return self.now().value()

    def on_device(self) -> torch.Tensor | None:
        """The GradScaler's part of that, if the host would have to wait for it."""
        return _torch.loss_scale(self._scaler) if isinstance(self._scale, later.Later) else None

    def of_step(self) -> float:
        """How many times too large they are as the optimizer's step begins."""
        unscaled = any(state["stage"] != OptState.READY for state in self._states())
        return self._adapter.loss_scale() if unscaled else self.of_backward()

    def confirm(self) -> bool:
        """At a step. False if the scale that was heard of turns out to be another model's."""
        if self._scaler is None or not self._keys or self._states():
            return True
        self._others.add(self._scaler)
        self.reset()
        return False

    def reset(self) -> None:
        self._scaler = self._scale = None

    def _states(self) -> list[dict[str, Any]]:
        states = _torch.scaler_states(self._scaler) if self._scaler else {}
        return [states[key] for key in self._keys if key in states]

    def _before_scale(self, scaler: GradScaler) -> None:
        if scaler not in self._others:
            scale = _torch.loss_scale(scaler)
            behind = scale is not None and later.runs_behind(scale)
            self._scaler, self._scale = scaler, later.Later(scale) if behind else scaler.get_scale()
            self._on_scale()

    def _before_update(self, scaler: GradScaler) -> None:
        if any(key in _torch.scaler_states(scaler) for key in self._keys):
            self._others.discard(scaler)
            if scaler is self._scaler:  # a step would have reset that
                self._on_skip()


def _patches_of(kind: type[GradScaler]) -> Iterator[Patch]:
    for method, listen in [("scale", Scaling._before_scale), ("update", Scaling._before_update)]:
        if method in vars(kind):
            patch = Patch(kind, method, functools.partial(_told, listen=listen))
            yield _patches.setdefault((kind, method), patch)
    for subclass in kind.__subclasses__():
        yield from _patches_of(subclass)


def _told(original: Any, listen: Callable[[Scaling, GradScaler], None]) -> Any:
    @torch.compiler.disable
    def tell(scaler: GradScaler) -> None:
        for listener in list(_listeners) if scaler.is_enabled() else ():
            listen(listener, scaler)

    @functools.wraps(original)
    def method(scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
        tell(scaler)
        return original(scaler, *args, **kwargs)

    return method
