"""The kinds that come from the optimizer: parameters, moments, and users' own metrics."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from brigade._C import UsageError
from brigade._monitor import records
from brigade._monitor.adapters.base import Moments
from brigade._monitor.meter import Meter
from brigade._monitor.parameter_table import Held, ParameterTable
from brigade._monitor.records import (
    HISTOGRAM_KINDS,
    MISSING,
    MOMENT_KINDS,
    UNREADABLE,
    Array,
    Block,
)
from brigade._monitor.tensors import is_readable, local, moment_of, values_of

_SOURCES = ("grad", "param", "exp_avg", "exp_avg_sq")


@dataclasses.dataclass(frozen=True)
class Metric:
    of: str
    function: Callable[[Tensor], Any] | None = None  # None: the tensor itself


metrics: dict[str, Metric] = {}


def register_metric(name: str, function: Callable[[Tensor], Any], of: str = "grad") -> None:
    """Adds a kind for `watch`, whose records have the figures of `function(tensor)`.

    `of` is "grad", "param", "exp_avg" or "exp_avg_sq". The function gets a copy of the part of that
    tensor that this rank holds. It returns a value for each element; or any number of values, such
    as one, if the parameter is not sharded.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[a-z]\w*", name) or name != name.lower():
        raise UsageError(
            f"a metric's name is in lower-case letters, digits and _, unlike {name!r}."
        )
    if name in records.KINDS:
        raise UsageError(f'"{name}" is one of the monitor\'s own kinds. Choose another name.')
    if not callable(function):
        raise UsageError(f"a metric is a function of a tensor, not {function!r}.")
    if of not in _SOURCES:
        raise UsageError(f"a metric is of one of {', '.join(_SOURCES)}, not of {of!r}.")
    metrics[name] = Metric(of, function)


class State:
    def __init__(self, kinds: Sequence[str], parameters: ParameterTable, eps: float) -> None:
        self._parameters = parameters
        self._optimizers, self._peers = parameters.optimizers, parameters.peers
        self._fused = [kind for kind in kinds if kind in MOMENT_KINDS]
        self._plain = {kind: metrics[kind] for kind in kinds if kind in metrics}
        if "param" in kinds:
            self._plain["param"] = Metric("param")
        if len(self._fused) == 1 and self._fused[0] in _SOURCES:  # the other moment is not needed
            moment = self._fused.pop()
            self._plain[moment] = Metric(moment)
        self._eps = eps
        self._meter, self._rows = Meter(0, eps), 0
        self._gradients: dict[int, Tensor | None] = {}
        self._tables: dict[str, tuple[Array, Array]] = {}
        self._groups = self._count_groups()

    def before_update(self, scale: Callable[[Tensor], float]) -> None:
        """`scale` says how many times too large a parameter's gradient is."""
        if not self._fused and not self._plain:
            return
        if self._rows != (rows := len(self._parameters.names)):
            self._meter, self._rows = Meter(rows, self._eps), rows
        if self._groups != (groups := self._count_groups()) and not self._peers.apart:
            self._groups = groups
            self._parameters.assign()
        for part in self._optimizers.parts() if self._fused else ():
            part._measure_in_update(self._eps)
        of_gradients = {kind: m for kind, m in self._plain.items() if m.of == "grad"}
        if not of_gradients and "direction" not in self._fused:
            return
        wanted = (held for held in self._parameters.held if self._parameters.wanted[held.row])
        every = [(held, self._parameters.gradient(held)) for held in wanted]
        mine = [(held, gradient) for held, gradient in every if self._parameters.counted(held)]
        for kind, metric in of_gradients.items():
            self._measure(kind, metric, iter(mine), scale)
        if "direction" in self._fused:
            keeps = self._optimizers.keep_gradients
            self._gradients = {
                held.row: gradient if keeps or gradient is None else gradient.detach().clone()
                for held, gradient in mine
            }

    def forget(self) -> None:
        self._gradients, self._tables = {}, {}

    def after_update(self, step: int) -> list[Block]:
        """Collective."""
        if not self._fused and not self._plain:
            return []
        parameters = self._parameters
        mine = [h for h in parameters.held if parameters.wanted[h.row] and parameters.counted(h)]
        for kind, metric in self._plain.items():
            if metric.of != "grad":
                self._measure(kind, metric, ((h, self._source(h, metric.of)) for h in mine))
        histograms = self._measure_moments(self._add_figures(mine)) if self._fused else {}

        kinds = list(self._tables)
        tables, types = (np.stack(arrays) for arrays in zip(*self._tables.values(), strict=True))
        self.forget()
        self._peers.merge(tables, largest=(types,), sums=tuple(histograms.values()))
        blocks = []
        for kind, table, codes in zip(kinds, tables, types, strict=True):
            blocks.append(block := parameters.block(step, kind, None, table, codes, all_rows=False))
            block.histograms = histograms.get(kind)
        return blocks

    def _count_groups(self) -> object:
        """A new group or a new optimizer may move the state between ranks."""
        moments = self._fused or any(metric.of in MOMENT_KINDS for metric in self._plain.values())
        groups = (part._count_groups() for part in self._optimizers.parts())
        return moments and (sum(groups), self._optimizers.generation)

    def _source(self, held: Held, of: str) -> Tensor | None:
        adapter = self._optimizers.of(held.parameter)
        if of == "param":
            return adapter.master(held.parameter)
        return getattr(adapter.moments(held.parameter), of, None)

    def _measure(
        self,
        kind: str,
        metric: Metric,
        tensors: Iterator[tuple[Held, Tensor | None]],
        scale: Callable[[Tensor], float] = lambda _: 1.0,
    ) -> None:
        unreadable = []

        def values(held: Held, tensor: Tensor | None) -> Tensor | None:
            if tensor is not None and (tensor := _values(held, tensor, metric.of)) is None:
                unreadable.append(held.row)
            if tensor is None or metric.function is None:
                return tensor
            copy = tensor.detach().to_dense().clone()
            if (factor := scale(held.parameter)) != 1:
                copy = copy.to(torch.promote_types(copy.dtype, torch.float32)) / factor
            result = metric.function(copy)
            result = (
                result if isinstance(result, Tensor) else torch.from_numpy(np.array(result, float))
            )
            if held.split and result.numel() != copy.numel():
                raise UsageError(
                    f'the metric "{kind}" must give a value for each element, because '
                    f"{self._parameters.names[held.row]} is sharded and no rank has all of it."
                )
            return result

        self._meter.add((held.row, values(held, tensor)) for held, tensor in tensors)
        _, types = self._tables[kind] = self._meter.take()
        types[unreadable] = UNREADABLE

    def _add_figures(self, mine: list[Held]) -> list[Held]:
        """Takes what the update has measured itself. Returns the rest of this rank's work."""
        parameters, done = self._parameters, set()
        together = [] if self._peers.apart else sorted(self._peers.ranks)
        for held in parameters.held:
            if not parameters.wanted[held.row]:
                continue
            if (found := self._optimizers.of(held.parameter)._figures(held.parameter)) is None:
                continue
            (figures, ranks), moment = found
            if sorted(ranks) == together if ranks else parameters.counted(held):
                self._meter.add_figures(held.row, figures, moment.dtype)
                done.add(held)
        return [held for held in mine if held not in done]

    def _measure_moments(self, mine: list[Held]) -> dict[str, Array]:
        lacking: dict[str, dict[int, int]] = {kind: {} for kind in MOMENT_KINDS}  # codes by row

        def states() -> Iterator[tuple[int, Moments | None, Tensor | None]]:
            for held in mine:
                if (moments := self._optimizers.of(held.parameter).moments(held.parameter)) is None:
                    yield held.row, None, None
                    continue
                moments, gradient, codes = _readable(held, moments, self._gradients.get(held.row))
                for kind, code in codes.items():
                    lacking[kind][held.row] = code
                yield held.row, moments, gradient

        self._meter.add_moments(states())
        tables, histograms, types = self._meter.take_moments()
        for kind in self._fused:
            self._tables[kind] = tables[MOMENT_KINDS.index(kind)], (codes := types.copy())
            codes[list(lacking[kind])] = list(lacking[kind].values())
        return {k: h for k, h in zip(HISTOGRAM_KINDS, histograms, strict=True) if k in self._fused}


def _values(held: Held, tensor: Tensor, of: str) -> Tensor | None:
    if of in MOMENT_KINDS:
        return moment_of(tensor, held.parameter, held.elements)
    return values_of(tensor)


def _readable(
    held: Held, moments: Moments, gradient: Tensor | None
) -> tuple[Moments | None, Tensor | None, dict[str, int]]:
    """The moments and gradient as the kernel takes them, and a code for each kind left out."""
    m, v = (_values(held, getattr(moments, of), of) for of in ("exp_avg", "exp_avg_sq"))
    codes = {} if moments.complete else dict.fromkeys(HISTOGRAM_KINDS, MISSING)
    # The step came from the moments before they were quantized, and a small v may now be zero.
    if m is None or v is None or not all(map(is_readable, (moments.exp_avg, moments.exp_avg_sq))):
        codes = dict.fromkeys(HISTOGRAM_KINDS, UNREADABLE)
    if gradient is None or not is_readable(gradient) or local(gradient).numel() != held.elements:
        gradient, codes["direction"] = None, MISSING
    if m is None:
        codes["exp_avg"] = codes["direction"] = UNREADABLE
    if v is None:
        codes["exp_avg_sq"] = UNREADABLE
    m, v = (v if m is None else m), (m if v is None else v)  # the kernel takes a pair
    if m is None or v is None:
        return None, None, codes
    return dataclasses.replace(moments, exp_avg=m, exp_avg_sq=v), gradient, codes
