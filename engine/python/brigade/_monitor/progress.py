"""Tells whether the step after the last update has begun, which it does with a training forward."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from brigade import _torch
from brigade._monitor.gradients import Gradients
from brigade._monitor.module_hooks import ModuleHook
from brigade._monitor.parameter_table import ParameterTable, can_be_hooked


@dataclasses.dataclass
class _Forwards:
    """The training forwards since the last update."""

    any: bool = False
    of_whole: bool = False  # outside compiled code


class Progress:
    """brigade's wrapper counts its forwards. Any other model gets hooks.

    The hooks see nothing of TorchScript, or of a script that uses the weights without calling a
    module. After such a step, all that autograd records counts as a forward.
    """

    def __init__(self, model: Any, parameters: ParameterTable, gradients: Gradients) -> None:
        """`model` is as the script gave it, with any wrappers."""
        self._gradients = gradients
        self._peers = parameters.peers
        self._forwards = _Forwards()
        self._hooks: dict[str, list[ModuleHook]] = {"whole": [], "part": []}
        self._hooks_suffice = False
        if gradients.reducer is None:
            module, wrapper = parameters.module, parameters.peers.wrapper
            outer = (model, module if wrapper is None else wrapper)
            self._hook("whole", {id(m): m for m in outer if isinstance(m, nn.Module)}.values())
            self._hook("part", parts_of(module) if wrapper is None else ())
        self._counts, self._node = self._count(), _torch.next_node_number()

    def close(self) -> None:
        for kind in self._hooks:
            self._unhook(kind)

    def mark(self) -> None:
        """An update has ended."""
        forwards = self._forwards
        if forwards.any or self._count() != self._counts:
            self._hooks_suffice = forwards.any
        if forwards.of_whole:
            self._unhook("part")
        forwards.any = forwards.of_whole = False
        self._counts, self._node = self._count(), _torch.next_node_number()

    def has_begun(self) -> bool:
        if self._forwards.any or self._count() != self._counts:
            return True
        observed = self._hooks_suffice or self._gradients.reducer is not None
        return not observed and _torch.next_node_number() != self._node

    def has_averaged(self) -> bool:
        """Whether the backward that has just ended has averaged. Without a wrapper, all count."""
        if self._gradients.reducer is not None:
            return self._gradients.backwards()[0] != self._counts[0]
        if (wrapper := self._peers.wrapper) is None:
            return True
        went_around = self._hooks_suffice and not self._forwards.any
        return bool(wrapper.require_forward_param_sync) and not went_around  # False under no_sync

    def _count(self) -> tuple[int, ...]:
        reducer = self._gradients.reducer
        return *self._gradients.backwards(), 0 if reducer is None else reducer.training_forwards

    def _hook(self, kind: str, modules: Any) -> None:
        forwards, is_whole = self._forwards, kind == "whole"

        def note(module: nn.Module, _: Any) -> None:
            if not (torch.is_grad_enabled() and module.training):
                return
            if not torch.compiler.is_compiling():
                forwards.any, forwards.of_whole = True, forwards.of_whole or is_whole
            elif is_whole:  # a part may be in a checkpoint, where compiled code may change nothing
                forwards.any = True

        hookable = filter(can_be_hooked, modules)
        self._hooks[kind] = [ModuleHook(m, note, before=True, traced=True) for m in hookable]

    def _unhook(self, kind: str) -> None:
        while self._hooks[kind]:
            self._hooks[kind].pop().remove()


def parts_of(module: nn.Module) -> Iterator[nn.Module]:
    """The module's children that have parameters. A mere container stands for its own children."""
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from parts_of(child)
        elif next(child.parameters(), None) is not None:
            yield child
