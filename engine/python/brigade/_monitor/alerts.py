"""Words the alerts."""

import dataclasses

import numpy as np

from brigade import _C
from brigade._monitor.gradients import Reading
from brigade._monitor.parameter_table import ParameterTable
from brigade._monitor.peers import Peers
from brigade._monitor.records import INFS, NANS, SQUARES, WHOLE_MODEL, Alert

_MOST_NAMED = 16


def nonfinite(step: int, reading: Reading, parameters: ParameterTable, peers: Peers) -> Alert:
    """Collective."""
    told = peers.gather((reading.produced, reading.seen))
    firsts = {rank: produced for rank, (produced, _) in told.items() if produced}
    if not firsts:  # a rank that is alone in having one has made it itself
        firsts = {rank: seen for rank, (_, seen) in told.items() if seen}
        if len(peers.ranks) > 1 and len(firsts) == len(told):
            firsts = {}
    seen_anywhere = (seen for _, seen in told.values() if seen)
    _, row = min(firsts.values() or seen_anywhere, default=(0, np.flatnonzero(reading.bad)[-1]))
    name = parameters.names[row]
    what = _describe(*reading.table[row, [NANS, INFS]])
    if firsts:
        message = f"{_list(list(firsts))} produced {what}, first in the gradient of {name}."
    elif peers.apart:
        message = f"the averaged gradient of {name} has {what} that came from another rank."
    else:
        message = (
            f"the averaged gradient of {name} has {what} that was seen in no rank's own. The sum "
            "may have overflowed, or the script has written it."
        )
    return Alert(step, "nonfinite", name, tuple(firsts), f"step {step}: {message}")


class Spikes:
    """Watches the gradient norms of the whole model and of each wanted parameter."""

    def __init__(self, parameters: ParameterTable, factor: float) -> None:
        self._parameters = parameters
        self._followed: list[str] | None = (
            None  # the parameter table's names, which are replaced whole
        )
        self._series: dict[tuple[str, tuple[int, ...]], int] = {}
        self._detector = _C.SpikeDetector(0, factor)

    def _follow_table(self) -> None:
        """A parameter keeps its running mean for as long as it keeps its name and shape."""
        parameters = self._parameters
        self._followed, self._rows = parameters.names, np.flatnonzero(parameters.wanted)
        keys = [
            *((parameters.names[row], parameters.shapes[row]) for row in self._rows),
            (WHOLE_MODEL, ()),
        ]
        self._detector.renumber([self._series.get(key) for key in keys])
        self._series = {key: series for series, key in enumerate(keys)}
        self._names = [name for name, _ in keys]

    def check(self, step: int, reading: Reading) -> Alert | None:
        if self._followed is not self._parameters.names:
            self._follow_table()
        squares = reading.table[:, SQUARES]
        spikes = self._detector.observe(np.sqrt(np.append(squares[self._rows], squares.sum())))
        if not spikes:
            return None
        parameters = [spike for spike in spikes if self._names[spike[0]] != WHOLE_MODEL]
        series, norm, mean = max(parameters or spikes, key=lambda spike: spike[1] / spike[2])
        name = self._names[series]
        message = (
            f"step {step}: a spike in the gradient of {name if parameters else 'the whole model'}: "
            f"its norm is {norm:.3g}, which is {norm / mean:.3g} times its running mean."
        )
        if (others := len(parameters) - 1) > 0:
            message += f" {others} more {'parameters' if others > 1 else 'parameter'} spiked."
        return Alert(step, "spike", name, (), message)


class Repeats:
    """NaN weights give the same alert for ever, so only the 1st, 10th, 100th, ... is news."""

    def __init__(self) -> None:
        self._last: object = None
        self._count = 0

    def count(self, alert: Alert | None) -> tuple[Alert | None, bool]:
        """Takes each step's alert. Returns it, marked if it repeats, and whether it is news."""
        key = alert and (alert.kind, alert.name, alert.ranks)
        self._count = self._count + 1 if key and key == self._last else 1
        self._last = key
        if alert is not None and self._count > 1:
            message = f"{alert} That is {self._count} steps in a row."
            alert = dataclasses.replace(alert, message=message)
        return alert, str(self._count).rstrip("0") == "1"


def _describe(nans: float, infs: float) -> str:
    return (
        "a NaN or an infinity" if bool(nans) == bool(infs) else "a NaN" if nans else "an infinity"
    )


def _list(ranks: list[int]) -> str:
    words = [f"rank {rank}" for rank in ranks[:_MOST_NAMED]]
    if len(ranks) > _MOST_NAMED:
        words.append(f"{len(ranks) - _MOST_NAMED} more ranks")
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
