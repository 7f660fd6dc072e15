"""Hooks on parameters and on backward. Copies and pickles of a model do not bring them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from brigade import _torch
from brigade._monitor.module_hooks import Hook
from brigade._monitor.weak import SharedHooks
from brigade._patches import weakly


def hook_parameter(
    parameter: Tensor, before: Callable[[Tensor], None] | None, after: Callable[[Tensor], None]
) -> list[Any]:
    """Hooks before and after a gradient is accumulated, also for a parameter that is frozen now."""
    with _torch.no_subclass_functions():  # or a lazy parameter would refuse
        if (
            not (parameter.is_floating_point() or parameter.is_complex())
            or parameter.is_inference()
        ):
            return []
        trainable = parameter.requires_grad
        parameter.requires_grad_(True)
        handles = [parameter.register_post_accumulate_grad_hook(after)]
        if before is not None:
            handles.append(parameter.register_hook(torch.utils.hooks.unserializable_hook(before)))
        parameter.requires_grad_(trainable)
    return handles


class Newcomers:
    """Calls a function with each parameter that is assigned to a model, before it has a name.

    The call comes in time for the parameter's first backward. There is no call for a parameter that
    bypasses `Module.__setattr__`, as one from `Sequential.insert` does.
    """

    def __init__(self, function: Callable[[Tensor], None]) -> None:
        self._function = function
        self._layers: dict[int, nn.Module] = {}
        self._listener = weakly(self._assigned)
        _registrations.add(self._listener)

    def watch(self, model: nn.Module) -> None:
        self._layers = {id(layer): layer for layer in model.modules()}

    def close(self) -> None:
        _registrations.remove(self._listener)

    def _assigned(self, owner: nn.Module, _: str, member: nn.Module | Tensor | None) -> None:
        if member is None or id(owner) not in self._layers:
            return
        if isinstance(member, nn.Module):
            self._layers |= {id(layer): layer for layer in member.modules()}
        for parameter in member.parameters() if isinstance(member, nn.Module) else [member]:
            self._function(parameter)


def _tell_of_registration(*arguments: Any) -> None:
    for listener in list(_registrations.listeners):
        listener(*arguments)


_registrations: SharedHooks = SharedHooks(
    lambda: [
        modules.register_module_parameter_registration_hook(Hook(_tell_of_registration)),
        modules.register_module_module_registration_hook(Hook(_tell_of_registration)),
    ]
)


class EndOfBackward:
    """Calls a function as the outermost backward ends, once the gradients have been averaged."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function
        self._tasks: set[int] = set()

    def expect(self, *_: Any) -> None:
        """Call it inside that backward, as often as is convenient."""
        if (task := _torch.backward_id()) not in self._tasks and task >= 0:
            self._tasks.add(task)
            # Wrappers finish in such callbacks too, and a callback's callback runs after theirs.
            queue = getattr(*_torch.AUTOGRAD_ENGINE).queue_callback
            queue(lambda: queue(self._ended))

    def _ended(self) -> None:
        if (node := _torch.running_node()) is not None:  # a reentrant checkpoint's inner backward
            node.register_hook(self.expect)
        else:
            self._tasks.clear()
            self._function()
