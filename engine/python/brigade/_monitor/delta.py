"""The kinds `delta` and `delta_ratio`: the parameters after an update, less those before it."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from brigade._monitor import records
from brigade._monitor.meter import Meter
from brigade._monitor.parameter_table import Held, ParameterTable
from brigade._monitor.records import MISSING, SQUARES, UNREADABLE, UNSEEN, Array, Block
from brigade._monitor.tensors import values_of


class Delta:
    """Through a recorded step it keeps a copy of this rank's share of the trainable weights."""

    def __init__(self, parameters: ParameterTable, eps: float) -> None:
        self._parameters = parameters
        self._eps = eps
        self._before: dict[Held, Tensor] = {}
        self._lacking: dict[int, int] = {}  # codes by row

    def before_update(self) -> None:
        self.forget()
        parameters = self._parameters
        for held in parameters.held:
            may_change = held.parameter.requires_grad or held.parameter.grad is not None
            counted = may_change and parameters.wanted[held.row] and parameters.counted(held)
            if counted and (weights := self._weights(held)) is not None:
                wide = torch.promote_types(weights.dtype, torch.float32)
                self._before[held] = weights.detach().to(wide, copy=True)

    def forget(self) -> None:
        self._before, self._lacking = {}, {}

    def after_update(self, step: int) -> list[Block]:
        """Collective."""
        parameters = self._parameters
        meter = Meter(len(parameters.names), self._eps)
        meter.add((held.row, before) for held, before in self._before.items())
        weights, _ = meter.take()
        meter.add((held.row, self._change(held, before)) for held, before in self._before.items())
        changes, types = meter.take()
        types[list(self._lacking)] = list(self._lacking.values())
        self.forget()
        squares = weights[:, SQUARES].copy()
        parameters.peers.merge(changes, largest=(types,), sums=(squares,))

        delta = parameters.block(step, "delta", None, changes, types, all_rows=False)
        there = records.present(types)
        ratio = dataclasses.replace(
            delta,
            kind="delta_ratio",
            table=_over(changes, squares),
            wanted=delta.wanted & (squares > 0),
            whole=delta.whole and squares[there].sum() > 0,
            total=_over(records.total_of(changes[there])[None], squares[there].sum()[None])[0],
            types=np.where(types == MISSING, UNSEEN, types),
        )
        return [delta, ratio]

    def _weights(self, held: Held) -> Tensor | None:
        master = self._parameters.optimizers.of(held.parameter).master(held.parameter)
        if master is None or (values := values_of(master)) is None:
            self._lacking[held.row] = MISSING if master is None else UNREADABLE
            return None
        return values

    def _change(self, held: Held, before: Tensor) -> Tensor | None:
        if (after := self._weights(held)) is None:
            return None
        return before.neg_().add_(after.to(before.device).reshape(before.shape))


def _over(table: Array, squares: Array) -> Array:
    """The figures of each row's tensor, divided by the root of that row of `squares`."""
    squares = np.where(squares > 0, squares, 1)
    result = table.copy()
    result[:, :SQUARES] /= np.sqrt(squares)[:, None]
    result[:, SQUARES] /= squares
    return result
