"""Words the alerts."""

import math

import numpy as np

from brigade import _C
from brigade._monitor.forward import Finding, Forward
from brigade._monitor.gradients import Reading
from brigade._monitor.guard import Fault
from brigade._monitor.parameter_table import ParameterTable
from brigade._monitor.peers import Peers
from brigade._monitor.records import INFS, NANS, SQUARES, WHOLE_MODEL, Alert
from brigade._monitor.tensors import FLOATS, values_of

_MOST_NAMED = 16
# A rank whose own gradient is this many times smaller than another's has not made their spike.
_SMALLER = 3


def nonfinite(
    step: int,
    reading: Reading,
    forward: Forward,
    healthy: Forward | None,
    parameters: ParameterTable,
) -> Alert:
    """Collective."""
    peers = parameters.peers
    everyone = peers.ask((reading.produced, reading.seen, forward.origin(healthy)))
    places = {rank: theirs[:2] for rank, theirs in everyone.items()}
    firsts = {rank: produced for rank, (produced, _) in places.items() if produced}
    origins = {rank: everyone[rank][2] for rank in firsts or everyone}
    if in_forward := {rank: origin for rank, origin in origins.items() if origin}:
        return _in_forward(step, in_forward)
    if not firsts:  # a rank that is alone in having one has made it itself
        firsts = {rank: seen for rank, (_, seen) in places.items() if seen}
        if len(peers.ranks) > 1 and len(firsts) == len(places):
            firsts = {}
    seen_anywhere = (seen for _, seen in places.values() if seen)
    _, row = min(firsts.values() or seen_anywhere, default=(0, np.flatnonzero(reading.bad)[-1]))
    name = parameters.names[row]
    what = _describe(*reading.table[row, [NANS, INFS]])
    if firsts:
        message = f"{_list(list(firsts))} produced {what}, first in the gradient of {name}."
    elif not peers.are_all(places):
        message = f"the averaged gradient of {name} has {what} that came from another rank."
    else:
        message = (
            f"the averaged gradient of {name} has {what} that was seen in no rank's own. The sum "
            "may have overflowed, or the script has written it."
        )
    if forward:
        message += " The watched activations do not have it, so look at the loss and at backward."
    elif firsts:
        message += " If forward made it, watching activation names the module."
    return Alert(step, "nonfinite", name, tuple(firsts), f"step {step}: {message}")


def in_update(step: int, fault: Fault) -> Alert:
    """For a fault that the step's figures do not have."""
    message = (
        f"step {step}: on {_list(list(fault.ranks))}, the update would read "
        f"{_describe(fault.nans, fault.infs)} in {fault.place}."
    )
    return Alert(step, "nonfinite", fault.name, fault.ranks, message)


def _in_forward(step: int, origins: dict[int, tuple[int, Finding]]) -> Alert:
    _, first = min(origins.values())
    ranks = [rank for rank, (_, finding) in origins.items() if finding[:2] == first[:2]]
    message = (
        f"step {step}: {_list(ranks)} produced {_describe(first.is_nan, not first.is_nan)} in "
        f"forward, first in the {first.side} of {first.module}."
    )
    if others := [rank for rank in origins if rank not in ranks]:
        message += f" Later {_list(others)} had one too."
    return Alert(step, "nonfinite", first.module, tuple(ranks), message)


def spoilt_buffers(parameters: ParameterTable) -> str:
    """Collective. A sentence, if a forward has left a NaN in a buffer such as BatchNorm's."""
    buffers = ((name, values_of(b)) for name, b in parameters.module.named_buffers())
    names = (n for n, b in buffers if b is not None and b.dtype in FLOATS and b.isnan().any())
    for rank, name in parameters.peers.ask(next(names, None)).items():
        if name is not None:
            return f" That does not undo the NaN in the buffer {name} of rank {rank}."
    return ""


class Spikes:
    """Watches the gradient norms of the whole model and of each wanted parameter."""

    def __init__(self, parameters: ParameterTable, peers: Peers, factor: float) -> None:
        """The `peers` have the same averaged gradients, and so the same spikes."""
        self._peers = peers
        self._parameters = parameters
        self._factor = factor
        self._followed: list[str] | None = None  # the table's `names` when it was last followed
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
        """Collective, if there is a spike."""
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
        own_norm = reading.own_norm(int(self._rows[series]) if parameters else None)
        ranks, words = self._blame(own_norm, norm / mean)
        return Alert(step, "spike", name, ranks, message + words)

    def _blame(self, own_norm: float, rise: float) -> tuple[tuple[int, ...], str]:
        """The ranks with the largest gradients, and any whose share would be a spike by itself."""
        peers = self._peers
        if len(peers.ranks) == 1:
            return (peers.rank,), ""
        is_subgroup = peers is not self._parameters.peers
        answers = {} if is_subgroup and self._parameters.peers.apart else peers.ask(own_norm)
        if not peers.are_all(answers):
            return (), ""
        norms = {rank: norm for rank, norm in answers.items() if math.isfinite(norm)}
        if not (total := sum(norms.values())):
            return (), ""
        least = min(max(norms.values()) / _SMALLER, total * self._factor / rise)
        ranks = [rank for rank, norm in norms.items() if norm >= least]
        if len(ranks) == len(peers.ranks):
            return tuple(ranks), (
                " All ranks' own gradients have it, which points to the weights or the learning "
                "rate, and not to one batch."
            )
        words = f" It came from {_list(ranks)}"
        if rest := max((norm for norm in norms.values() if norm < least), default=0):
            times = min(norms[rank] for rank in ranks) / rest
            words += f", whose own gradient is {times:.3g} times any other rank's"
        return tuple(ranks), words + "."


def _describe(nans: float, infs: float) -> str:
    return (
        "a NaN or an infinity" if bool(nans) == bool(infs) else "a NaN" if nans else "an infinity"
    )


def _list(ranks: list[int]) -> str:
    words = [f"rank {rank}" for rank in ranks[:_MOST_NAMED]]
    if len(ranks) > _MOST_NAMED:
        words.append(f"{len(ranks) - _MOST_NAMED} more ranks")
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
