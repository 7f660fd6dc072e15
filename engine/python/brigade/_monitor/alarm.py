"""Checks each step's gradients, and tells the log, the file and the script."""

import bisect
import dataclasses
import logging
from collections.abc import Callable

from brigade._monitor import alerts
from brigade._monitor.forward import Forward
from brigade._monitor.gradients import Reading
from brigade._monitor.guard import MOST_SKIPS, Fault
from brigade._monitor.options import Options
from brigade._monitor.parameter_table import ParameterTable
from brigade._monitor.peers import Peers
from brigade._monitor.records import Alert
from brigade._monitor.sink import Sink

log = logging.getLogger("brigade.monitor")


class Alarm:
    def __init__(
        self,
        options: Options,
        parameters: ParameterTable,
        averaging: Peers,
        sink: Sink,
        on_alert: Callable[[Alert], object] | None,
    ) -> None:
        self._on_nonfinite = options.on_nonfinite
        self._parameters = parameters
        self._sink = sink
        self._on_alert = on_alert
        self._spikes = None
        if options.spike is not None:
            self._spikes = alerts.Spikes(parameters, averaging, options.spike)
        self._healthy: Forward | None = None  # the forward of the last step with no NaN
        self._left_out: list[int] = []  # the numbers of steps that made no update
        self._event: object = None  # what the last step's alert was about
        self._repeats = 0

    def check_finite(self, step: int, reading: Reading, forward: Forward) -> None:
        """Collective, if there is a spike."""
        self._healthy = forward
        self._count(self._spikes.check(step, reading) if self._spikes else None)

    def check_nonfinite(
        self, step: int, reading: Reading, forward: Forward, fault: Fault | None
    ) -> str | None:
        """Collective. Returns the words to raise with, if the script is to stop.

        `fault` is what the guard has found. Without a fault, the update goes ahead.
        """
        if fault is None or reading.bad.any():
            alert = alerts.nonfinite(step, reading, forward, self._healthy, self._parameters)
        else:
            alert = alerts.in_update(step, fault)
        if fault is not None:
            alert = self._with_outcome(alert, fault)
        elif self._on_nonfinite != "warn":
            alert = _adding(alert, "The script has removed it since, so the update goes ahead.")
        if fault is not None and fault.in_a_row > MOST_SKIPS:
            self._event = None
        self._count(alert)
        return alert.message if fault is not None and self._stops(fault) else None

    def check_update(self, step: int, fault: Fault) -> str | None:
        """Like `check_nonfinite`, for an update that is not the first in a monitor's step."""
        alert = self._with_outcome(alerts.in_update(step, fault), fault)
        self.tell(alert, fault.in_a_row == 1 or self._stops(fault))
        return alert.message if self._stops(fault) else None

    def _stops(self, fault: Fault) -> bool:
        return self._on_nonfinite == "raise" or fault.in_a_row > MOST_SKIPS

    def _with_outcome(self, alert: Alert, fault: Fault) -> Alert:
        if self._on_nonfinite == "raise":
            return alert
        if self._stops(fault):
            outcome = f"The {MOST_SKIPS} steps before it were skipped, so training stops."
        else:
            outcome = "The step is skipped."
            outcome += alerts.spoilt_buffers(self._parameters) if fault.shared else ""
        return _adding(alert, outcome)

    def leave_out(self, step: int) -> None:
        """The step was checked and made no update, so the next step will have its number."""
        self._left_out.append(step)

    def tell(self, alert: Alert, is_news: bool = True) -> None:
        # The wrapper has logged a straggler, as it does without a monitor.
        if is_news and alert.kind != "straggler" and self._parameters.peers.speaks:
            log.warning("%s", alert)
        if is_news:
            self._sink.add_alert(alert)
        if self._on_alert is not None:
            self._on_alert(alert)

    def _count(self, alert: Alert | None) -> None:
        """Of one event that lasts, only the 1st, 10th, 100th, ... step is news."""
        # An update with a NaN puts it into all ranks' weights, and from there into every layer.
        spreads = alert and alert.kind == "nonfinite" and self._on_nonfinite == "warn"
        event = alert and (alert.kind, () if spreads else alert.ranks)
        self._repeats = self._repeats + 1 if event == self._event else 1
        self._event = event
        if alert is None:
            return
        if self._repeats > 1:
            alert = _adding(alert, f"That is {self._repeats} steps in a row.")
        if skipped := bisect.bisect(self._left_out, alert.step):
            steps = "steps that were" if skipped > 1 else "step that was"
            alert = _adding(alert, f"The count leaves out {skipped} earlier {steps} skipped.")
        self.tell(alert, str(self._repeats).rstrip("0") == "1")


def _adding(alert: Alert, sentence: str) -> Alert:
    return dataclasses.replace(alert, message=f"{alert} {sentence}")
