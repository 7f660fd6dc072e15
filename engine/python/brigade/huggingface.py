"""brigade for Hugging Face's Trainer: `Trainer(callbacks=[MonitorCallback(out="runs/a")])`."""

import functools
from typing import Any

from transformers import Trainer, TrainerCallback

from brigade._monitor.callback import MonitorOwner
from brigade._patches import Patch

__all__ = ["MonitorCallback"]


class MonitorCallback(MonitorOwner, TrainerCallback):
    """Runs a `brigade.Monitor`, with these options, during `train`. It is in `.monitor`."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._start(kwargs["model"], kwargs["optimizer"], state.global_step)
        assert self.monitor is not None
        self.monitor._recorder.undo.append(_log_with_headlines.hold(self.monitor))

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._log_learning_rate(kwargs["optimizer"])

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **kwargs: Any) -> None:
        self._log(**{name: logs[name] for name in ("loss", "eval_loss") if name in logs})

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop()


def _adding_headlines(log: Any) -> Any:
    """A callback is not given its trainer, and sees a log only after the trainer's loggers have."""

    @functools.wraps(log)
    def call(trainer: Any, logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        for callback in trainer.callback_handler.callbacks if "loss" in logs else ():
            if isinstance(callback, MonitorCallback):
                logs = {**logs, **callback._headlines()}
        return log(trainer, logs, *args, **kwargs)

    return call


_log_with_headlines = Patch(Trainer, "log", _adding_headlines)
