"""Hooks on a model that leave it as it was: copies and pickles of it do not bring the monitor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Variable


class ModuleHook:
    def __init__(self, function: Callable[..., None]) -> None:
        self._function = torch.compiler.disable(function)

    def __call__(self, *args: Any) -> None:
        self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ignoring, ()


def _ignoring() -> Callable[..., None]:
    return _ignore


def _ignore(*_: Any) -> None:
    """What a copy of a monitored model has in place of the monitor's hooks."""


def hook_parameter(
    parameter: Tensor, before: Callable[[Tensor], None] | None, after: Callable[[Tensor], None]
) -> list[Any]:
    """Hooks before and after a gradient is accumulated, also for a parameter that is frozen now."""
    if not (parameter.is_floating_point() or parameter.is_complex()):
        return []
    trainable = parameter.requires_grad
    parameter.requires_grad_(True)
    handles = [parameter.register_post_accumulate_grad_hook(after)]
    if before is not None:
        handles.append(parameter.register_hook(torch.utils.hooks.unserializable_hook(before)))
    parameter.requires_grad_(trainable)
    return handles


class EndOfBackward:
    """Calls a function as the outermost backward ends, once the gradients have been averaged."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function
        self._tasks: set[int] = set()

    def expect(self, *_: Any) -> None:
        """Call it inside that backward, as often as is convenient."""
        if (task := torch._C._current_graph_task_id()) not in self._tasks and task >= 0:
            self._tasks.add(task)
            # Wrappers finish in such callbacks too, and one queued by another comes after those.
            queue = Variable._execution_engine.queue_callback
            queue(lambda: queue(self._ended))

    def _ended(self) -> None:
        if (node := torch._C._current_autograd_node()) is not None:  # a reentrant checkpoint's
            node.register_hook(self.expect)
        else:
            self._tasks.clear()
            self._function()
