"""Hooks on modules that nothing else sees: not a copy, a pickle, an export or TorchScript."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from brigade import _torch
from brigade._patches import Patch


class Hook:
    """A function that torch.compile leaves out of its graphs, and torch.export leaves out."""

    def __init__(self, function: Callable[..., None], traced: bool = False) -> None:
        """torch.compile traces a `traced` function instead, and so keeps its graph whole."""
        self._function = function if traced else torch.compiler.disable(function)

    def __call__(self, *args: Any) -> None:
        # Dynamo lists is_exporting() among its constants, and the flag is what it stands for.
        flag = getattr(torch.compiler, _torch.EXPORTING_FLAG, True)
        if not (flag and torch.compiler.is_exporting()):
            self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, ()  # which stays only until the copy's ModuleHook deletes it


class ModuleHook:
    """Calls a function before or after each forward of a module.

    This object is an attribute of the module, so a copy or a pickle restores it after the module's
    hooks. As it is restored, it takes its hook out of the copy, and becomes None.
    """

    def __init__(
        self,
        module: nn.Module,
        function: Callable[..., None],
        before: bool = False,
        traced: bool = False,
    ) -> None:
        register = module.register_forward_pre_hook if before else module.register_forward_hook
        self._handle = register(Hook(function, traced))
        self._hooks = (_torch.forward_pre_hooks if before else _torch.forward_hooks)(module)
        self._attributes = vars(module)
        self._attribute = f"_monitor_hook_{self._handle.id}"
        self._attributes[self._attribute] = self
        self._release = _script_without_hooks.hold(self)

    def remove(self) -> None:
        if self._attributes.pop(self._attribute, None) is not None:
            self._handle.remove()
            self._release()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._handle.id not in self._hooks:  # the script has cleared the module's hooks
            return type(None), ()
        return operator.delitem, (self._hooks, self._handle.id)


def _without_hooks(create: Any) -> Any:
    """torch.jit.script would compile a module's hooks, so ours are out while it runs."""

    @functools.wraps(create)
    def wrapper(nn_module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        saved = [
            (hooks, dict(hooks))
            for layer in nn_module.modules()
            for hooks in (_torch.forward_pre_hooks(layer), _torch.forward_hooks(layer))
            if any(isinstance(hook, Hook) for hook in hooks.values())
        ]
        try:
            for hooks, every in saved:
                hooks.clear()
                hooks.update({k: hook for k, hook in every.items() if not isinstance(hook, Hook)})
            return create(nn_module, *args, **kwargs)
        finally:
            for hooks, every in saved:
                hooks.clear()
                hooks.update(every)

    return wrapper


_script_without_hooks = Patch(*_torch.CREATE_SCRIPT_MODULE, _without_hooks)
