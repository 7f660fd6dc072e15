"""brigade for Lightning: `Trainer(strategy=brigade.lightning.BrigadeStrategy())`."""

from typing import Any

import torch
from lightning.pytorch.strategies import DDPStrategy

from brigade._ddp.wrapper import DistributedDataParallel

__all__ = ["BrigadeStrategy"]


class BrigadeStrategy(DDPStrategy):
    """Lightning's DDPStrategy on brigade's backend and wrapper.

    It takes DDPStrategy's arguments, and the options of `brigade.DistributedDataParallel`.
    """

    def __init__(self, *, process_group_backend: str = "brigade", **kwargs: Any) -> None:
        super().__init__(process_group_backend=process_group_backend, **kwargs)

    def _setup_model(self, model: torch.nn.Module) -> DistributedDataParallel:
        device_ids = self.determine_ddp_device_ids()
        return DistributedDataParallel(model, device_ids=device_ids, **self._ddp_kwargs)
