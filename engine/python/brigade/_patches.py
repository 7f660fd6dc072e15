"""Changes to torch, and hooks, that last only while something needs them: see docs/effects.md."""

import inspect
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_lock = threading.RLock()  # the garbage collector may end a hold in any thread, at any point


class Patch:
    """Puts `replace(the original)` in place of an attribute."""

    def __init__(self, owner: Any, name: str, replace: Callable[[Any], Any]) -> None:
        self._owner, self._name, self._replace = owner, name, replace
        self._holds = 0
        self._original = self._replacement = None

    def hold(self, holder: object) -> Callable[[], object]:
        """Keeps the patch in place until `holder` is freed, or the result is called."""
        with _lock:
            self._holds += 1
            if self._replacement is None:
                self._original = self._present()
                self._replacement = self._replace(self._original)
                setattr(self._owner, self._name, self._replacement)
        release = weakref.finalize(holder, self._release)
        release.atexit = False
        return release

    def _release(self) -> None:
        with _lock:
            self._holds -= 1
            # If another library has wrapped the replacement since, the replacement has to stay.
            if self._holds == 0 and self._present() is self._replacement:
                setattr(self._owner, self._name, self._original)
                self._replacement = None

    def _present(self) -> Any:
        """On a C++ class, getattr() would turn a method into a function that takes no `self`."""
        if isinstance(self._owner, type):
            return vars(self._owner)[self._name]
        return getattr(self._owner, self._name)


class Listeners(Generic[T]):
    """A weak set of objects to call, in the order of `add`. Each keeps its patches in place."""

    def __init__(self) -> None:
        self._releases = weakref.WeakKeyDictionary[T, list[Callable[[], object]]]()

    def add(self, listener: T, patches: Iterable[Patch] = ()) -> None:
        if listener not in self._releases:
            self._releases[listener] = [patch.hold(listener) for patch in patches]

    def discard(self, listener: T) -> None:
        for release in self._releases.pop(listener, ()):
            release()

    def __iter__(self) -> Iterator[T]:
        return iter(list(self._releases) if self._releases else ())


def weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    """For a hook that must not keep its object alive. Once that is freed, a call gives None."""
    reference = weakref.WeakMethod(method)
    return lambda *args: alive(*args) if (alive := reference()) is not None else None


def by_name(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments, each under its name."""
    return dict(**inspect.signature(function).bind_partial(*args).arguments, **kwargs)
