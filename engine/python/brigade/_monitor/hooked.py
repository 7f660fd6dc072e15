"""Measures the averaged gradients that the fused pass does not see.

A script may clip between backward and the step, which hides spikes and spreads NaNs. So they are
read at the earliest of three moments at which the ranks' replicas agree: as backward ends, as the
script calls one of torch's clipping functions, or as the step begins. The last two are for scripts
that average the gradients themselves.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch.distributed as dist
from torch import Tensor

from brigade import _torch
from brigade._monitor import records
from brigade._monitor.meter import Meter
from brigade._monitor.parameter_table import Held, ParameterTable
from brigade._monitor.records import COUNT, SQUARES, SUM, UNSEEN, Array, not_finite
from brigade._monitor.scaling import Scaling

_ROUNDING = 0.02  # of a gradient's sum, as a share of its norm. It covers 16-bit floats.


class Figures(NamedTuple):
    table: Array
    types: Array
    seen: Array  # for each row, whether this rank has a NaN or an infinity in it
    bad: Array  # for each row, whether any rank has
    agree: bool  # whether all ranks' replicas have the same figures
    as_left: bool = False  # whether the gradients were read as backward ended


class Moment:
    """The figures of some parameters' gradients at one time."""

    def __init__(self, parameters: ParameterTable, eps: float) -> None:
        self._parameters = parameters
        self._meter = Meter(0, eps)
        self.versions: dict[Held, tuple[int, int] | None] | None = None  # None until it is read

    def read(self, parameters: list[Held], scale: Callable[[Tensor], float]) -> None:
        """The parameters fill the meter's rows in order, as a new one has no row of its own yet."""
        self.drop()
        self._meter.grow(len(parameters))
        for factor, alike in itertools.groupby(
            enumerate(parameters), lambda p: scale(p[1].parameter)
        ):
            gradients = ((at, held, self._parameters.gradient(held)) for at, held in alike)
            self._meter.add(((at, g) for at, held, g in gradients if held.has_shard), factor)
        self.versions = _versions(parameters)

    def drop(self) -> None:
        if self.versions is not None:
            self.versions = None
            self._meter.take()

    def take(self) -> tuple[Array, Array]:
        """In the parameter table's rows, and without the parameters that have left it."""
        added, self.versions = self.versions or (), None
        current = set(self._parameters.held)
        places = np.array([(at, h.row) for at, h in enumerate(added) if h in current], int)
        at, rows = places.reshape(-1, 2).T
        table = records.empty_table(len(self._parameters.names))
        types = np.full(len(table), UNSEEN)
        table[rows], types[rows] = (taken[at] for taken in self._meter.take())
        return table, types


class Hooked:
    def __init__(self, parameters: ParameterTable, scaling: Scaling, eps: float) -> None:
        self._peers = parameters.peers
        self._scaling = scaling
        self.final_after_backward = parameters.optimizers.final_after_backward
        self.after_backward = Moment(parameters, eps)
        self.before_clipping = Moment(parameters, eps)
        self._now = Moment(parameters, eps)

    def drop(self) -> None:
        self.after_backward.drop()
        self.before_clipping.drop()

    def measure(self, parameters: list[Held]) -> Figures:
        """Collective."""
        for moment in (self.after_backward, self.before_clipping):
            if (versions := moment.versions) is None:
                continue
            table, types = moment.take()
            is_late = False
            if versions != _versions(parameters) and not not_finite(table).any():
                edited, edited_types = self._measure_now(parameters)
                if is_late := bool(not_finite(edited).any() or (edited_types != types).any()):
                    table, types = edited, edited_types
            figures, any_late = self._merge(parameters, table, types, is_late)
            if figures.agree or any_late:
                self.drop()
                return figures._replace(as_left=moment is self.after_backward)
            self.final_after_backward = False
        return self._merge(parameters, *self._measure_now(parameters), True)[0]

    def are_edited(self, parameters: list[Held], figures: Figures, own: Array) -> bool:
        """Collective. Whether replicas are neither the mean nor the sum of the ranks' `own`.

        Sums of elements show that, since they are linear.
        """
        totals = own[:, [SUM, COUNT]] / [self._scaling.of_backward(), 1]
        self._peers.reduce([totals], dist.ReduceOp.SUM)
        rows = [held.row for held in parameters if held.everywhere and totals[held.row, 1]]
        found, total = figures.table[rows], totals[rows, 0]
        slack = _ROUNDING * np.sqrt(found[:, SQUARES].sum())
        errors = (found[:, SUM] - total / ranks for ranks in (1, len(self._peers.ranks)))
        return figures.agree and all(np.linalg.norm(error) > slack for error in errors)

    def _measure_now(self, parameters: list[Held]) -> tuple[Array, Array]:
        self._now.read(parameters, self._scaling.of_step)
        return self._now.take()

    def _merge(
        self, parameters: list[Held], table: Array, types: Array, is_late: bool
    ) -> tuple[Figures, bool]:
        """Also says whether any rank `is_late`: it has no later moment to fall back on."""
        seen = not_finite(table)
        bad = seen.copy()
        if self._peers.alone:
            return Figures(table, types, seen, bad, True), is_late
        replicas = [held.row for held in parameters if held.everywhere]
        digest = np.array([table[replicas, SQUARES].sum(), seen[replicas].sum()])
        highest, lowest, late = digest.copy(), -digest, np.array([is_late])
        others = [held.row for held in parameters if not held.counts]
        table[others], types[others] = records.empty_table(1), UNSEEN
        self._peers.merge(table, largest=(types, bad, highest, lowest, late))
        agree = np.allclose(highest, -lowest, rtol=1e-5, atol=0)
        return Figures(table, types, seen, bad, agree), bool(late[0])


def _versions(parameters: Iterable[Held]) -> dict[Held, tuple[int, int] | None]:
    gradients = ((held, held.parameter.grad) for held in parameters)
    return {
        held: None if grad is None else (id(grad), _torch.version_of(grad))
        for held, grad in gradients
    }
