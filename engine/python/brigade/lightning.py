"""brigade for Lightning: a strategy and a callback for its `Trainer`."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy

from brigade._C import UsageError
from brigade._ddp.wrapper import DistributedDataParallel
from brigade._monitor.callback import MonitorOwner

__all__ = ["BrigadeStrategy", "MonitorCallback"]


class BrigadeStrategy(DDPStrategy):
    """Lightning's DDPStrategy on brigade's backend and wrapper.

    It takes DDPStrategy's arguments, and the options of `brigade.DistributedDataParallel`.
    """

    def __init__(self, *, process_group_backend: str = "brigade", **kwargs: Any) -> None:
        super().__init__(process_group_backend=process_group_backend, **kwargs)

    def _setup_model(self, model: torch.nn.Module) -> DistributedDataParallel:
        device_ids = self.determine_ddp_device_ids()
        return DistributedDataParallel(model, device_ids=device_ids, **self._ddp_kwargs)


class MonitorCallback(MonitorOwner, Callback):
    """Runs a `brigade.Monitor`, with these options, during `fit`. It is in `.monitor`.

    Of several optimizers, `optimizer_index` says whose steps to follow.
    """

    def __init__(self, *, optimizer_index: int | None = None, **options: Any) -> None:
        super().__init__(**options)
        self._index = optimizer_index

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        count = len(trainer.optimizers)
        if (count > 1 and self._index is None) or (self._index or 0) not in range(max(count, 1)):
            raise UsageError(
                f"the model has {count} optimizers, so optimizer_index must be from 0 to "
                f"{count - 1}, not {self._index}."
            )
        optimizer = trainer.optimizers[self._index or 0] if count else None
        # global_step adds up the steps of all optimizers.
        self._start(trainer.strategy.model, optimizer, trainer.global_step if count == 1 else 0)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._stop()
