"""The kinds `activation` and `activation_grad`: modules' outputs, and their gradients."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree

from brigade._monitor.hooks import ModuleHook
from brigade._monitor.meter import Meter
from brigade._monitor.peers import Peers
from brigade._monitor.records import ACTIVATION_KINDS, Block


class Activations:
    """A step's figures cover all of a module's calls that had gradients enabled."""

    def __init__(
        self,
        kinds: Sequence[str],
        modules: dict[str, nn.Module],
        peers: Peers,
        eps: float,
        wanted: Callable[[], bool],
        loss_scale: Callable[[], float],
    ) -> None:
        self._peers = peers
        self._wanted = wanted
        self._loss_scale = loss_scale
        self._names = list(modules)
        self._shapes: list[tuple[int, ...]] = [()] * len(modules)
        self._meters = {k: Meter(len(modules), eps) for k in ACTIVATION_KINDS if k in kinds}
        self._in_forward: set[int] = set()
        self._handles = [
            module.register_forward_hook(ModuleHook(functools.partial(self._ran, row)))
            for row, module in enumerate(modules.values() if self._meters else ())
        ]

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def forget(self) -> None:
        self._take()

    def blocks(self, step: int) -> list[Block]:
        """Collective."""
        if not self._meters:
            return []
        everyone = self._peers.gather((self._names, list(self._shapes), self._take()))
        return [
            Block(step, kind, rank, names, shapes, table, types, np.ones(len(names), bool), False)
            for kind in self._meters
            for rank, (names, shapes, tables) in everyone.items()
            for table, types in [tables[kind]]
        ]

    def _take(self) -> dict[str, Any]:
        self._in_forward.clear()
        return {kind: meter.take() for kind, meter in self._meters.items()}

    def _ran(self, row: int, _: nn.Module, inputs: Any, outputs: Any) -> None:
        if not torch.is_grad_enabled() or not self._wanted():
            return
        if torch._C._current_graph_task_id() < 0:
            self._in_forward.add(row)
        elif row in self._in_forward:  # a checkpoint computes it once more
            return
        if (output := next(iter(_floats(outputs)), None)) is None:
            return
        self._shapes[row] = () if output.is_nested else tuple(output.shape)
        if meter := self._meters.get("activation"):
            meter.add([(row, output)])
        if output.requires_grad and "activation_grad" in self._meters:
            hook = functools.partial(self._flowed, row)
            if output.grad_fn is not None:  # a leaf would keep the hook for good
                _lasting(output, inputs).register_hook(hook)

    def _flowed(self, row: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._meters["activation_grad"].add([(row, gradient)], self._loss_scale())


def _floats(tree: Any) -> list[Tensor]:
    leaves = _pytree.tree_leaves(tree)
    return [
        x for x in leaves if isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())
    ]


def _lasting(output: Tensor, inputs: Any) -> Tensor:
    """An edit in place drops a view's hooks. The base of a mere reshape has the same gradient."""
    base = output._base
    if base is None or base.grad_fn is None or base.numel() != output.numel():
        return output
    return output if any(x is base or x._base is base for x in _floats(inputs)) else base
