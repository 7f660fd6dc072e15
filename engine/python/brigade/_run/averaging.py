"""Warns if a job of several ranks takes optimizer steps, and nothing was ever averaged.

A script averages by a wrapper, by DTensors, or by moving about as many numbers in a step as it
updates, as FSDP and DeepSpeed do. A barrier, a broadcast or a mean of the loss moves too few.
"""

import contextlib
import os
import zlib
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from brigade import _torch
from brigade._ddp import tracker
from brigade._group import our_backends
from brigade._patches import Patch
from brigade._run.outcome import ALONE, events, note, say

# A script may fit something small first, or average only every few steps.
_STEPS = 10


class Averaging:
    def __init__(self, several: bool) -> None:
        self._steps = 0 if several else _STEPS
        self._settled = False
        self._exchanged = 0
        self._process = os.getpid()
        register_optimizer_step_post_hook(self._after_step)
        for method in "send", "recv", "recv_anysource":
            Patch(dist.ProcessGroup, method, self._settling).hold(dist)

    def begin(self) -> None:
        """The default group has been started."""
        if dist.get_world_size() > 1:
            note("ranks")
            self._steps, self._exchanged, self._process = 0, 0, os.getpid()

    def _settling(self, transfer: Any) -> Any:
        """Ranks that send each other messages may be stages of one model."""

        def call(*args: Any, **kwargs: Any) -> Any:
            self._settle()
            return transfer(*args, **kwargs)

        return call

    def _settle(self) -> None:
        self._settled = True
        note("settled")

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if self._steps < _STEPS and not self._settled:
            self._check(optimizer)

    @_torch.not_compiled
    def _check(self, optimizer: Any) -> None:
        self._steps += 1
        if not dist.is_initialized() or dist.get_world_size() == 1:
            if self._steps == _STEPS and os.environ.get("RANK") == "0" and "ranks" not in events():
                say(f"warning: {_STEPS} optimizer steps without starting a process group. {ALONE}")
                note("settled")
        elif os.getpid() == self._process:
            note("stepped")
            weights = [p for one in optimizer.param_groups for p in one["params"]]
            if self._has_averaged([p for p in weights if p.grad is not None] or weights):
                self._settle()
            elif self._steps == _STEPS:
                self._settle()
                if _differ_between_ranks(weights):
                    say(f"warning: {_STEPS} optimizer steps, and nothing was averaged. {ALONE}")

    def _has_averaged(self, weights: list[torch.Tensor]) -> bool:
        before, backends = self._exchanged, our_backends()
        self._exchanged = sum(backend.exchanged for backend in backends.values())
        return (
            dist.group.WORLD not in backends  # so its calls are not seen
            or any(one.native.rounds and one.group.size() > 1 for one in tracker.connected())
            or any(type(p) not in (torch.Tensor, torch.nn.Parameter) for p in weights)
            or 2 * (self._exchanged - before) >= sum(p.numel() for p in weights) > 0
        )


def _differ_between_ranks(weights: list[torch.Tensor]) -> bool:
    """True on one rank at most, which waits for no other. Compressed gradients leave them equal."""
    world: Any = dist.group.WORLD
    store = dist.PrefixStore("brigade run", _torch.store_of(world))
    with contextlib.suppress(RuntimeError):  # the store's host may have ended
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return False
        samples = [p.detach().flatten()[:: p.numel() // 64 + 1].tolist() for p in weights]
        silent = not any(map(_torch.collectives_of, our_backends().values()))
        own = str(zlib.crc32(repr([samples, silent and dist.get_rank()]).encode()))
        model = str(zlib.crc32(repr([p.shape for p in weights]).encode()))
        return store.compare_set(model, "", own).decode() != own and store.add("said", 1) == 1
    return False
