"""The user's own numbers, and the step that each belongs to."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from brigade._C import UsageError
from brigade._monitor import later
from brigade._monitor.adapters.base import local
from brigade._monitor.records import Scalar


class Scalars:
    """A step lasts from its first training forward until the next step's."""

    def __init__(self, progress: Callable[[], object], emit: Callable[[list[Scalar]], None]):
        """What `progress` returns changes with each training forward."""
        self._progress = progress
        self._emit = emit
        self._step: int | None = None  # the last whose update has ended, or was left out
        self._progress_then = progress()
        self._waiting: list[tuple[bool, str, float | later.Later]] = []  # for the step's number

    def add(self, values: dict[str, Any]) -> None:
        checked = {name: _number(name, value) for name, value in values.items()}
        begun = self._progress() != self._progress_then
        if self._step is not None and not begun:
            self._emit([Scalar(self._step, *pair) for pair in checked.items()])
        else:
            self._waiting += [(begun, *pair) for pair in checked.items()]

    def __bool__(self) -> bool:
        """Whether any are waiting for the end of a step."""
        return bool(self._waiting)

    def end_step(self, step: int) -> list[Scalar]:
        """Returns those that have waited for it."""
        self._step, self._progress_then = step, self._progress()
        waiting, self._waiting = self._waiting, []
        return [Scalar(step if begun else step - 1, *pair) for begun, *pair in waiting]  # type: ignore[arg-type]


def _number(name: str, value: Any) -> float | later.Later:
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
        value = local(value).detach()
        return later.Later(value) if later.runs_behind(value) else float(value)
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise UsageError(
            f"log takes real numbers and tensors of one element, but {name} is {value!r:.80}."
        )
    return float(value)
