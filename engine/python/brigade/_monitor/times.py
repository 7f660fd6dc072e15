"""Takes the wrapper's timings for timings.csv, and its stragglers for alerts."""

import socket
import time
from typing import Any

import numpy as np
import torch.distributed as dist

from brigade._monitor import files
from brigade._monitor.peers import Peers
from brigade._monitor.records import Alert
from brigade._monitor.sink import Sink

_LEAST_SECONDS = 1  # between two rows of one rank
_MOST_ROWS_A_SECOND = 8


class Times:
    """Only meeting the peers is collective: each rank's wrapper has all ranks' times."""

    def __init__(self, reducer: Any, peers: Peers, sink: Sink) -> None:
        self._sink = sink
        self._reducer = reducer
        self.meet(peers)

    def meet(self, peers: Peers) -> None:
        """Collective. Starts afresh, with the present ranks."""
        self._hosts = peers.gather(socket.gethostname())
        self._follow(self._reducer)

    def alerts(self, step: int, reducer: Any) -> list[Alert]:
        """The alerts for stragglers that have been found since the last call."""
        if reducer is not self._reducer:
            self._follow(reducer)
        found = self._reducer.native.stragglers(self._stragglers)
        self._stragglers += len(found)
        return [Alert(step, "straggler", "", tuple(r), f"step {step}: {text}") for r, text in found]

    def write(self, step: int, at_once: bool = False) -> None:
        """Each rank's means since the last rows, if it is time for more."""
        if self._sink.output is None or (not at_once and time.monotonic() < self._due):
            return
        steps, totals = self._reducer.native.total_times()
        if steps == self._steps:
            return
        means = (np.array(totals) - (self._totals or 0)) / (steps - self._steps) * 1000
        self._mark(steps, totals)
        lines = (
            f"{step},{rank},{files.cell(self._hosts.get(rank, ''))}{',%.4g' * len(row) % (*row,)}\n"
            for rank, row in zip(self._ranks, means, strict=True)
        )
        self._sink.output.add_rows("timings", "".join(lines))

    def _follow(self, reducer: Any) -> None:
        self._reducer = reducer
        self._ranks = dist.get_process_group_ranks(reducer.group)
        self._stragglers = len(reducer.native.stragglers(0))
        self._mark(*reducer.native.total_times())

    def _mark(self, steps: int, totals: list[list[float]]) -> None:
        self._steps, self._totals = steps, totals
        self._due = time.monotonic() + max(_LEAST_SECONDS, len(self._ranks) / _MOST_ROWS_A_SECOND)
