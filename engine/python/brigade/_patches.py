"""Changes to torch that last only while something needs them. docs/effects.md lists them."""

import inspect
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

_lock = threading.RLock()  # the garbage collector may end a hold in any thread, at any point


class Patch:
    """Puts `replace(the original)` in place of an attribute."""

    def __init__(self, owner: Any, name: str, replace: Callable[[Any], Any]) -> None:
        self._owner, self._name, self._replace = owner, name, replace
        self._holds = 0
        self._original = self._replacement = None

    def hold(self, holder: object) -> Callable[[], object]:
        """Keeps it in place until `holder` is freed, or the result is called."""
        with _lock:
            self._holds += 1
            if self._replacement is None:
                self._original = getattr(self._owner, self._name)
                self._replacement = self._replace(self._original)
                setattr(self._owner, self._name, self._replacement)
        release = weakref.finalize(holder, self._release)
        release.atexit = False
        return release

    def _release(self) -> None:
        with _lock:
            self._holds -= 1
            # If someone else has wrapped it since, it has to stay.
            if self._holds == 0 and getattr(self._owner, self._name) is self._replacement:
                setattr(self._owner, self._name, self._original)
                self._replacement = None


class Body:
    """An owner whose attribute `runs` is what a function does, under whatever name it is called."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = bare = inspect.unwrap(function)
        self._signature = inspect.signature(bare)
        self._original = types.FunctionType(
            bare.__code__, bare.__globals__, None, bare.__defaults__, bare.__closure__
        )
        self._original.__kwdefaults__ = bare.__kwdefaults__

    @property
    def runs(self) -> Any:
        return (self._function.__kwdefaults__ or {}).get("_runs", self._original)

    @runs.setter
    def runs(self, function: Any) -> None:
        bare = self._function
        if function is self._original:
            bare.__code__, bare.__kwdefaults__ = function.__code__, function.__kwdefaults__
        else:
            bare.__code__ = _pass_on.__code__.replace(co_freevars=bare.__code__.co_freevars)
            bare.__kwdefaults__, bare.__signature__ = {"_runs": function}, self._signature


def _pass_on(*args: Any, _runs: Any, **kwargs: Any) -> Any:
    return _runs(*args, **kwargs)


def by_name(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments, each under its name."""
    return dict(**inspect.signature(function).bind_partial(*args).arguments, **kwargs)
