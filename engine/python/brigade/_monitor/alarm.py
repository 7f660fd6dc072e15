"""Checks each step's gradients, and tells the log, the file and the script."""

import bisect
import dataclasses
import logging
from collections.abc import Callable

from brigade._monitor import alerts
from brigade._monitor.forward import Forward
from brigade._monitor.gradients import Reading
from brigade._monitor.options import Options
from brigade._monitor.output import Output
from brigade._monitor.parameter_table import ParameterTable
from brigade._monitor.peers import Peers
from brigade._monitor.records import Alert

log = logging.getLogger("brigade.monitor")

MOST_SKIPS = 10  # in a row


class Alarm:
    def __init__(
        self,
        options: Options,
        parameters: ParameterTable,
        averaging: Peers,
        output: Output | None,
        on_alert: Callable[[Alert], object] | None,
    ) -> None:
        self._on_nonfinite = options.on_nonfinite
        self._parameters = parameters
        self._output = output
        self._on_alert = on_alert
        self._spikes = None
        if options.spike is not None:
            self._spikes = alerts.Spikes(parameters, averaging, options.spike)
        self._healthy: Forward | None = None  # the last such step's
        self._skips = 0
        self._left_out: list[int] = []  # the numbers of steps that made no update
        self._event: object = None  # what the last step's alert was about
        self._repeats = 0

    def check_finite(self, step: int, reading: Reading, forward: Forward) -> None:
        """Collective, if there is a spike."""
        self._healthy, self._skips = forward, 0
        self._count(self._spikes.check(step, reading) if self._spikes else None)

    def check_nonfinite(self, step: int, reading: Reading, forward: Forward) -> str | None:
        """Collective. Returns the words to raise with, if the script is to stop."""
        alert = alerts.nonfinite(step, reading, forward, self._healthy, self._parameters)
        stops = self._on_nonfinite == "raise"
        if self._on_nonfinite == "skip":
            self._skips += 1
            if stops := self._skips > MOST_SKIPS:
                outcome = f"The {MOST_SKIPS} steps before it were skipped, so training stops."
                self._skips, self._event = 0, None
            else:
                outcome = "The step is skipped." + alerts.spoilt_buffers(self._parameters)
            alert = dataclasses.replace(alert, message=f"{alert} {outcome}")
        self._count(alert)
        return alert.message if stops else None

    def leave_out(self, step: int) -> None:
        """It has been checked, and the next step will have its number."""
        self._left_out.append(step)

    def tell(self, alert: Alert, is_news: bool = True) -> None:
        peers = self._parameters.peers
        # The wrapper has logged a straggler, as it does without a monitor.
        if is_news and alert.kind != "straggler" and (peers.leads or peers.apart):
            log.warning("%s", alert)
        if is_news and self._output is not None:
            self._output.add_alert(alert)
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
            message = f"{alert} That is {self._repeats} steps in a row."
            alert = dataclasses.replace(alert, message=message)
        if skipped := bisect.bisect(self._left_out, alert.step):
            steps = "steps that were" if skipped > 1 else "step that was"
            message = f"{alert} The count leaves out {skipped} earlier {steps} skipped."
            alert = dataclasses.replace(alert, message=message)
        self.tell(alert, str(self._repeats).rstrip("0") == "1")
