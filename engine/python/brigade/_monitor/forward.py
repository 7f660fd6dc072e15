"""Finds where in forward a NaN or an infinity first showed. It costs a read of each activation."""

import math
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from brigade._monitor.tensors import FLOATS, is_readable, local

_MOST_UNREAD = 1 << 14  # bounds the memory of a script that never steps


class Finding(NamedTuple):
    module: str
    side: str  # "input" or "output"
    is_nan: bool  # or else an infinity


class Forward:
    """The extremes of one step's activations. They are read only if the step has gone wrong."""

    def __init__(self) -> None:
        self._unread: list[tuple[str, str, Any]] = []
        self._read = 0
        self._findings: dict[Finding, int] = {}  # with the place in the order of calls
        self._last_output: weakref.ref[Tensor] | None = None

    def add(self, module: str, first_input: Tensor | None, output: Tensor) -> None:
        last = self._last_output and self._last_output()
        if first_input is not None and first_input is not last and first_input is not output:
            self._add(module, "input", first_input)
        self._add(module, "output", output)
        self._last_output = weakref.ref(output)

    def __bool__(self) -> bool:
        return bool(self._unread or self._read)

    def origin(self, healthy: "Forward | None") -> tuple[int, Finding] | None:
        """The first finding that a `healthy` step lacks, since masks hold infinities by design."""
        usual = healthy._find() if healthy is not None else {}
        for finding, place in self._find().items():
            if finding not in usual and (finding.is_nan or healthy is not None):
                return place, finding
        return None

    def _add(self, module: str, side: str, tensor: Tensor) -> None:
        if not is_readable(tensor) or (tensor := local(tensor)).is_nested:
            return
        if tensor.layout == torch.strided and tensor.dtype in FLOATS and tensor.numel() > 0:
            self._unread.append((module, side, tensor.detach().aminmax()))
        if len(self._unread) == _MOST_UNREAD:
            self._find()

    def _find(self) -> dict[Finding, int]:
        for place, (module, side, extremes) in enumerate(self._unread, self._read):
            lowest, highest = map(float, extremes)
            if not (math.isfinite(lowest) and math.isfinite(highest)):
                self._findings.setdefault(Finding(module, side, math.isnan(lowest)), place)
        self._read += len(self._unread)
        self._unread = []
        return self._findings
