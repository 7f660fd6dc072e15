"""The user's own numbers, and the step that each belongs to."""

import numbers
from collections.abc import Callable
from typing import Any, SupportsFloat

import numpy as np
from torch import Tensor

from brigade._C import UsageError
from brigade._monitor import later
from brigade._monitor.progress import Progress
from brigade._monitor.records import Scalar
from brigade._monitor.tensors import local


class Scalars:
    """A step lasts from its first training forward until the next step's."""

    def __init__(self, progress: Progress, emit: Callable[[list[Scalar]], None]):
        self._progress = progress
        self._emit = emit
        self._step: int | None = None  # the last step whose update has ended, or was left out
        # Numbers that wait for their step's number, each with whether that step had begun.
        self._waiting: list[tuple[bool, str, SupportsFloat]] = []
        self._updating: list[tuple[bool, str, SupportsFloat]] | None = None

    def add(self, values: dict[str, Any]) -> None:
        checked = {name: _number(name, value) for name, value in values.items()}
        begun = self._progress.has_begun()
        if self._updating is not None and not begun:
            self._updating += [(True, *pair) for pair in checked.items()]
        elif self._step is not None and not begun:
            self._emit([Scalar(self._step, *pair) for pair in checked.items()])
        else:
            self._waiting += [(begun, *pair) for pair in checked.items()]

    def __bool__(self) -> bool:
        """Whether any numbers are waiting for the end of a step."""
        return bool(self._waiting)

    def note_update(self) -> None:
        """One of several optimizers has stepped. The step may end only after the next forward."""
        self._updating = [*(self._updating or ()), *self._waiting]
        self._waiting = []
        self._progress.mark()

    def end_step(self, step: int) -> list[Scalar]:
        """Returns the numbers that have waited for this step to end."""
        if self._updating is None:
            self.note_update()
        ended, self._updating, self._step = self._updating or [], None, step
        return [Scalar(step if begun else step - 1, name, value) for begun, name, value in ended]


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
