"""A monitor lives as long as its model does, so all else that calls it must not keep it alive."""

import inspect
import traceback
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn


def weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    """Once the method's object has been freed, a call does nothing and gives None."""
    reference = weakref.WeakMethod(method)
    return lambda *args: alive(*args) if (alive := reference()) is not None else None


class SharedHooks:
    """Global hooks of torch's that are in place while there are listeners.

    The collector may close a monitor while torch is going through those hooks, when none may be
    taken out. They then stay, with nobody to tell, until a later monitor closes.
    """

    def __init__(self, register: Callable[[], list[Any]]) -> None:
        """`register` puts the hooks on, and returns their handles."""
        self.listeners: list[Any] = []
        self._register = register
        self._handles: list[Any] = []

    def add(self, listener: object) -> None:
        self.listeners.append(listener)
        self._handles = self._handles or self._register()

    def remove(self, listener: object) -> None:
        self.listeners.remove(listener)
        stack = traceback.walk_stack(inspect.currentframe())
        callers = (frame.f_code.co_name for frame, _ in stack)
        if not self.listeners and "__del__" not in callers:
            while self._handles:
                self._handles.pop().remove()


class Anchor:
    """An attribute by which a module keeps an object alive. In a copy or a pickle it is None."""

    def __init__(self, module: nn.Module, kept: object) -> None:
        self._kept = kept
        self._attributes = vars(module)
        self._attribute = f"_monitor_{id(self)}"
        self._attributes[self._attribute] = self

    def remove(self) -> None:
        self._attributes.pop(self._attribute, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()
