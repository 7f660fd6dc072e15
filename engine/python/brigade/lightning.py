"""brigade for Lightning: a strategy and a callback for its `Trainer`."""

from collections.abc import Mapping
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

    Several optimizers count as one, unless `optimizer_index` says whose steps to follow.
    """

    def __init__(self, *, optimizer_index: int | None = None, **options: Any) -> None:
        super().__init__(**options)
        self._index = optimizer_index

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        count = len(trainer.optimizers)
        if (self._index or 0) not in range(max(count, 1)):
            raise UsageError(
                f"the model has {count} optimizers, so optimizer_index must be from 0 to "
                f"{count - 1}, not {self._index}."
            )
        chosen = trainer.optimizers
        if count and self._index is not None:
            chosen = [chosen[self._index]]
        # global_step adds up the steps of all optimizers.
        steps = trainer.global_step if count == 1 or trainer.global_step == 0 else None
        self._start(trainer.strategy.model, chosen or None, steps)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Any
    ) -> None:
        if getattr(optimizer, "optimizer", optimizer) is trainer.optimizers[self._index or 0]:
            self._log_learning_rate(optimizer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            # Lightning has divided it by this.
            self._log(loss=loss.detach() * trainer.accumulate_grad_batches)
        if trainer.loggers:
            pl_module.log_dict(self._headlines(), batch_size=1)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._stop()
