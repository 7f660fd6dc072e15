"""What the frameworks' callbacks share."""

import inspect
from typing import Any

from brigade._monitor.monitor import Monitor


class MonitorOwner:
    """Makes a monitor once a framework has built the optimizer."""

    def __init__(self, **options: Any) -> None:
        inspect.signature(Monitor).bind(None, None, **options)  # an unknown option fails now
        self._options = options
        self.monitor: Monitor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "monitor": None}

    def _start(self, model: Any, optimizer: Any, steps_taken: int) -> None:
        self._stop()
        self.monitor = Monitor(model, optimizer, **self._options)
        self.monitor._last_run = steps_taken or self.monitor._last_run

    def _stop(self) -> None:
        if self.monitor is not None:
            self.monitor.close()
