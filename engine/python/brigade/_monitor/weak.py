"""A monitor lives as long as its model does, so all else that calls it must not keep it alive."""

import contextlib
import contextvars
import multiprocessing.util
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from brigade._patches import weakly

_in_finalizer = contextvars.ContextVar("in_finalizer", default=False)


@contextlib.contextmanager
def in_finalizer() -> Iterator[None]:
    """Marks code that the garbage collector may run in the middle of any other code."""
    token = _in_finalizer.set(True)
    try:
        yield
    finally:
        _in_finalizer.reset(token)


def at_exit(method: Callable[[], None], priority: int) -> Callable[[], None]:
    """Calls a method as the process ends, if its object lives. Returns what cancels that.

    Unlike atexit, this also works in a child that was forked. Higher priorities run first.
    """
    return multiprocessing.util.Finalize(None, weakly(method), (), None, priority).cancel


class SharedHooks:
    """Global hooks of torch's that are in place while there are listeners.

    The collector may close a monitor while torch is going through those hooks, when none may be
    taken out. The hooks then stay, with no listener, until a later monitor closes.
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
        if not self.listeners and not _in_finalizer.get():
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
