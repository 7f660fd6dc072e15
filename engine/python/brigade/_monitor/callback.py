"""What the frameworks' callbacks share."""

import contextlib
import inspect
from typing import Any

from brigade._C import UsageError
from brigade._ddp.wrapper import DistributedDataParallel
from brigade._monitor.monitor import Monitor

_HEADLINES = {"grad": "grad_norm", "delta_ratio": "delta_ratio", "noise_scale": "noise_scale"}


class MonitorOwner:
    """Makes a monitor once a framework has built the optimizer."""

    def __init__(self, **options: Any) -> None:
        inspect.signature(Monitor).bind(None, None, **options)  # an unknown option fails now
        self._options = options
        self.monitor: Monitor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "monitor": None}

    def _start(self, model: Any, optimizer: Any, steps_taken: int | None) -> None:
        self._stop()
        self.monitor = Monitor(model, optimizer, **self._options)
        self.monitor._recorder.steps.of_framework = steps_taken

    def _log(self, **scalars: Any) -> None:
        if self.monitor is not None and self.monitor._recorder.is_open:
            self.monitor.log(**scalars)

    def _log_learning_rate(self, optimizer: Any) -> None:
        """Logs the learning rate of the first group."""
        groups = getattr(optimizer, "param_groups", None)
        if groups and groups[0].get("lr") is not None:
            with contextlib.suppress(UsageError):  # some optimizers take a function for it
                self._log(lr=groups[0]["lr"])

    def _headlines(self) -> dict[str, float]:
        """The latest figures for the framework's logger. It never waits for a GPU."""
        if (monitor := self.monitor) is None or not monitor._recorder.is_open:
            return {}
        recorder = monitor._recorder
        blocks = (block for block in recorder.publisher.blocks if block.kind in _HEADLINES)
        figures = {_HEADLINES[block.kind]: block.norm_of_whole() for block in blocks}
        if isinstance(wrapper := recorder.peers.wrapper, DistributedDataParallel):
            timings = wrapper.timings()
            figures |= timings._asdict() if timings.slowest_rank is not None else {}
        return {f"brigade/{name}": float(v) for name, v in figures.items() if v is not None}

    def _stop(self) -> None:
        if self.monitor is not None:
            self.monitor.close()
