"""brigade for Hugging Face's Trainer: `Trainer(callbacks=[MonitorCallback(out="runs/a")])`."""

import traceback
from typing import Any

from transformers import Trainer, TrainerCallback

from brigade._monitor.callback import MonitorOwner

__all__ = ["MonitorCallback"]


class MonitorCallback(MonitorOwner, TrainerCallback):
    """Runs a `brigade.Monitor`, with these options, during `train`. It is in `.monitor`."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._start(kwargs["model"], kwargs["optimizer"], state.global_step)
        # Callbacks are not given the trainer, and hear of its logs only after its loggers have.
        callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
        if trainer := next((each for each in callers if isinstance(each, Trainer)), None):
            self._add_headlines(trainer)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._log_learning_rate(kwargs["optimizer"])

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **kwargs: Any) -> None:
        self._log(**{name: logs[name] for name in ("loss", "eval_loss") if name in logs})

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop()

    def _add_headlines(self, trainer: Any) -> None:
        original = vars(trainer).get("log")

        def log(logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
            logs = {**logs, **self._headlines()} if "loss" in logs else logs
            return (original or type(trainer).log.__get__(trainer))(logs, *args, **kwargs)

        def undo() -> None:
            if vars(trainer).get("log") is log:
                setattr(trainer, "log", original) if original else delattr(trainer, "log")

        trainer.log = log
        assert self.monitor is not None
        self.monitor._undo.append(undo)
