"""`--monitor`: a monitor for each model that a script wraps."""

from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn

from brigade._ddp.wrapper import DistributedDataParallel
from brigade._monitor.adapters.any_optimizer import AnyOptimizer
from brigade._monitor.callback import MonitorOwner
from brigade._run.outcome import note


class Monitors:
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._watched: dict[nn.Module, _Watched] = {}

    def watch(self, wrapper: DistributedDataParallel) -> None:
        """Collective, in the wrapper's group."""
        if (known := self._watched.get(wrapper.module)) is None:
            folder = self._folder
            if first := dist.get_global_rank(wrapper.process_group, 0):
                folder /= f"rank-{first}"
            if self._watched:
                folder /= f"model-{len(self._watched) + 1}"
            known = self._watched[wrapper.module] = _Watched(out=folder)
        known.follow(wrapper)


class _Watched(MonitorOwner):
    _group: object = None

    def follow(self, wrapper: DistributedDataParallel) -> None:
        if self.monitor is not None and wrapper.process_group is self._group:
            return self.monitor._gradients.follow_wrapper()
        self._start(wrapper, AnyOptimizer(wrapper.module, self._on_step), None)
        self._group = wrapper.process_group
        assert self.monitor is not None
        self.monitor._at_exit(self.monitor._finish)

    def _on_step(self, optimizer: Any) -> None:
        note("monitored")
        self._log_learning_rate(optimizer)
