"""brigade for Hugging Face's Trainer: `Trainer(callbacks=[MonitorCallback(out="runs/a")])`."""

from typing import Any

from transformers import TrainerCallback

from brigade._monitor.callback import MonitorOwner

__all__ = ["MonitorCallback"]


class MonitorCallback(MonitorOwner, TrainerCallback):
    """Runs a `brigade.Monitor`, with these options, during `train`. It is in `.monitor`."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._start(kwargs["model"], kwargs["optimizer"], state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop()
