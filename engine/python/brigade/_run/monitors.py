"""`--monitor`: a monitor for each model that a script wraps."""

from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn

from brigade import _torch
from brigade._ddp.wrapper import DistributedDataParallel, on_takeover
from brigade._monitor.adapters.any_optimizer import AnyOptimizer
from brigade._monitor.callback import MonitorOwner
from brigade._run.outcome import note


class Monitors:
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._watched: list[_Watched] = []
        on_takeover.append(self._follow)

    def watch(self, wrapper: DistributedDataParallel) -> None:
        """Collective, in the wrapper's group."""
        if (known := next((one for one in self._watched if one.is_for(wrapper)), None)) is None:
            folder = self._folder
            if first := dist.get_global_rank(wrapper.process_group, 0):
                folder /= f"rank-{first}"
            if self._watched:
                folder /= f"model-{len(self._watched) + 1}"
            self._watched.append(known := _Watched(out=folder))
        if known.group is not wrapper.process_group:
            known.start(wrapper)

    def _follow(self) -> None:
        for watched in self._watched:
            if watched.monitor is not None:
                watched.monitor._gradients.follow_wrapper()


class _Watched(MonitorOwner):
    """A model in one process group, or in the one that follows when that has been destroyed."""

    module: nn.Module | None = None
    group: dist.ProcessGroup | None = None

    def is_for(self, wrapper: DistributedDataParallel) -> bool:
        elsewhere = (
            self.group is not wrapper.process_group and self.group in _torch.process_groups()
        )
        return self.module is wrapper.module and not elsewhere

    def start(self, wrapper: DistributedDataParallel) -> None:
        self._start(wrapper, AnyOptimizer(wrapper.module, self._on_step), None)
        self.module, self.group = wrapper.module, wrapper.process_group
        assert self.monitor is not None
        self.monitor._at_exit(self.monitor._finish)

    def _on_step(self, optimizer: Any) -> None:
        note("monitored")
        self._log_learning_rate(optimizer)
