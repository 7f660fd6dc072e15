"""A migration for stored files. Only pickle imports this module, and by this name.

A model that an earlier release pickled while a monitor was open has a call of `_ignoring` in place
of each of the monitor's hooks. Once loaded it has `_ignore` there, which its next pickle names.
"""

from collections.abc import Callable
from typing import Any


def _ignoring() -> Callable[..., None]:
    return _ignore


def _ignore(*_: Any) -> None:
    """A hook that does nothing."""
