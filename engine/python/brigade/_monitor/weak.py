"""A monitor lives as long as its model does, so all else that calls it must not keep it alive."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn


def weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    """Once the method's object has been freed, a call does nothing and gives None."""
    reference = weakref.WeakMethod(method)
    return lambda *args: alive(*args) if (alive := reference()) is not None else None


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
