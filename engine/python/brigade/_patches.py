"""Changes to torch that last only while something needs them. docs/effects.md lists them."""

import threading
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
