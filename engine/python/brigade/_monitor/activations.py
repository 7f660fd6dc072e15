"""The kinds `activation` and `activation_grad`: modules' outputs, and their gradients."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from brigade import _torch
from brigade._monitor.forward import Forward
from brigade._monitor.meter import Meter
from brigade._monitor.module_hooks import ModuleHook
from brigade._monitor.omissions import Omissions
from brigade._monitor.parameter_table import ParameterTable, can_be_hooked
from brigade._monitor.records import ACTIVATION_KINDS, Block
from brigade._monitor.tensors import is_readable
from brigade._patches import weakly

_SCRIPTED = "TorchScript modules, such as %s, take no hooks, so they have no activations."
_UNREADABLE = (
    "activations leave out a call of %s, and all others under torch.func's transforms or with "
    "tensors that hold no plain values."
)


@dataclasses.dataclass(eq=False)
class _Watched:
    name: str
    module: nn.Module
    row: int  # in the meters
    shape: tuple[int, ...] = ()
    hook: ModuleHook | None = None  # None once the module has left the model


class Activations:
    """A step's figures cover all of a module's calls that had gradients enabled."""

    def __init__(
        self,
        kinds: Sequence[str],
        parameters: ParameterTable,
        omissions: Omissions,
        eps: float,
        wanted: Callable[[], bool],
        loss_scale: Callable[[], float],
    ) -> None:
        self._parameters = parameters
        self._omissions = omissions
        self._wanted = wanted
        self._loss_scale = loss_scale
        self._meters = {kind: Meter(0, eps) for kind in ACTIVATION_KINDS if kind in kinds}
        self._watched: dict[str, _Watched] = {}
        self._free: list[int] = []  # rows of the meters that no module has
        self._in_forward: set[_Watched] = set()
        self._scanned = False  # whether `_rescan` has run in this step
        self._forward = Forward()  # of every step, recorded or not
        self._entry = None
        if self._meters and can_be_hooked(parameters.module):
            self._entry = ModuleHook(parameters.module, self._before_model, before=True)
        if self._meters:
            self._rescan()
            torch.compiler.reset()  # code that is compiled already would ignore the hooks

    def close(self) -> None:
        if self._entry is not None:
            self._entry.remove()
        for name in list(self._watched):
            self._drop(name)

    def forget(self) -> None:
        self._take()

    def take_forward(self) -> Forward:
        forward, self._forward = self._forward, Forward()
        return forward

    def blocks(self, step: int) -> list[Block]:
        """Collective."""
        if not self._meters:
            return []
        self._rescan()
        shapes = [watched.shape for watched in self._watched.values()]
        everyone = self._parameters.peers.confer((list(self._watched), shapes, self._take()))
        return [
            Block(step, kind, rank, names, shapes, table, types, np.ones(len(names), bool), False)
            for kind in self._meters
            for rank, (names, shapes, tables) in everyone.items()
            for table, types in [tables[kind]]
        ]

    def _take(self) -> dict[str, Any]:
        self._in_forward.clear()
        self._scanned = False
        rows = np.array([watched.row for watched in self._watched.values()], int)
        return {kind: [a[rows] for a in meter.take()] for kind, meter in self._meters.items()}

    def _rescan(self) -> None:
        """Hooks the modules that the model has now."""
        self._scanned = True
        modules = self._parameters.modules()
        for name in [name for name, layer in modules.items() if not can_be_hooked(layer)]:
            self._omissions.say(_SCRIPTED, name)
            del modules[name]
        for name in [n for n, old in self._watched.items() if modules.get(n) is not old.module]:
            self._drop(name)
        for name in modules.keys() - self._watched.keys():
            row = self._free.pop() if self._free else len(self._watched)
            watched = self._watched[name] = _Watched(name, modules[name], row)
            watched.hook = ModuleHook(
                watched.module, functools.partial(self._after_module, watched)
            )
            for meter in self._meters.values():
                meter.grow(row + 1)
                meter.clear(row)
        self._watched = {name: self._watched[name] for name in modules}

    def _drop(self, name: str) -> None:
        watched = self._watched.pop(name)
        assert watched.hook is not None
        watched.hook.remove()
        watched.hook = None
        self._free.append(watched.row)

    def _before_model(self, *_: Any) -> None:
        if _is_training() and self._wanted():
            self._rescan()

    def _after_module(self, watched: _Watched, _: nn.Module, inputs: Any, outputs: Any) -> None:
        if not _is_training():
            return
        wanted = self._wanted()
        if wanted and not self._scanned:  # the script calls parts of the model, and never the whole
            self._rescan()
        if watched.hook is None or (output := next(iter(_floats(outputs)), None)) is None:
            return
        if _torch.transforms_are_active() or not is_readable(output):
            return self._omissions.say(_UNREADABLE, watched.name) if wanted else None
        if in_forward := _torch.backward_id() < 0:
            self._forward.add(watched.name, next(iter(_floats(inputs)), None), output)
        if not wanted:
            return
        if in_forward:
            self._in_forward.add(watched)
        elif watched in self._in_forward:  # a checkpoint is repeating the forward
            return
        watched.shape = () if output.is_nested else tuple(output.shape)
        if meter := self._meters.get("activation"):
            meter.add([(watched.row, output)])
        if output.requires_grad and "activation_grad" in self._meters:
            # The module may keep its output, and the collector cannot see through a graph.
            hook = functools.partial(weakly(self._on_gradient), weakref.ref(watched))
            if output.grad_fn is not None:  # a leaf would keep the hook for good
                _tensor_to_hook(output, inputs).register_hook(hook)

    def _on_gradient(
        self, reference: Callable[[], _Watched | None], gradient: Tensor | None
    ) -> None:
        if gradient is None or (watched := reference()) is None or watched.hook is None:
            return
        if is_readable(gradient):
            self._meters["activation_grad"].add([(watched.row, gradient)], self._loss_scale())
        else:
            self._omissions.say(_UNREADABLE, watched.name)


def _is_training() -> bool:
    """A forward that is being traced does not count as training."""
    return torch.is_grad_enabled() and not torch.jit.is_tracing() and get_proxy_mode() is None


def _floats(tree: Any) -> list[Tensor]:
    leaves = _torch.tree_leaves(tree)
    return [
        x for x in leaves if isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())
    ]


def _tensor_to_hook(output: Tensor, inputs: Any) -> Tensor:
    """An edit in place drops a view's hooks. The base of a mere reshape has the same gradient."""
    base = _torch.base_of(output)
    if base is None or base.grad_fn is None or base.numel() != output.numel():
        return output
    return output if any(x is base or _torch.base_of(x) is base for x in _floats(inputs)) else base
