"""Numbers the steps, and tells a fresh run from one that goes on."""

import logging

import numpy as np
import torch.distributed as dist

from brigade._monitor.adapters.base import Adapter
from brigade._monitor.files import Run
from brigade._monitor.options import Options
from brigade._monitor.output import Output
from brigade._monitor.peers import Peers

log = logging.getLogger("brigade.monitor")


class Steps:
    """The count starts with the first step, by when the script has loaded its checkpoint.

    An optimizer that is not known to count its steps shows whether it does only by taking one.
    Until then the count is not `settled`, and provisionally goes on from the folder's.
    """

    def __init__(
        self, options: Options, adapter: Adapter, peers: Peers, output: Output | None, stored: Run
    ) -> None:
        """`stored` is how far the folder's run has come."""
        self._options = options
        self._adapter = adapter
        self._peers = peers
        self._output = output
        self._stored, self._stored_count = stored
        self.of_framework: int | None = None  # a count to go by if the optimizer has none
        self.taken: int | None = None
        self.first = 1
        self.settled = False

    def next(self) -> int:
        """Collective, the first time."""
        if self.taken is not None:
            return self.taken + 1
        known = self._options.steps_taken
        if known is None:
            count = self._optimizers_count()
            if self._stored_count:  # optimizers that take turns each count only some of the steps
                count = round(count * self._stored / self._stored_count)
            known = count or self.of_framework
        if known is None and (self._stored == 0 or self._optimizer_is_unused()):
            known = 0
        self._start(self._stored if known is None else known, known is not None)
        return self.first

    def settle(self, updated: bool) -> int:
        """Collective, the first time. Returns the number of the step that is under way."""
        step = self.next()
        if self.settled:
            return step
        fresh = updated and self._optimizers_count() > 0
        self._start(0 if fresh else self._stored, True)
        if not fresh and self._peers.leads:
            log.warning(
                "no optimizer's count says whether this run is a new one, so it goes on after the "
                "folder's step %d. To start anew, use another folder, or give brigade.Monitor "
                "steps_taken=0.",
                self._stored,
            )
        return self.first

    def reach(self, step: int) -> None:
        self.taken = step
        if self._output is not None:
            self._output.reached(Run(step, self._adapter._running_count() or 0))

    def may_record(self) -> bool:
        """Whether the coming step is one to record, or may turn out to be."""
        return not self.settled or self._options.records(self.next(), self.first)

    def _start(self, taken: int, settled: bool) -> None:
        self.taken, self.first, self.settled = taken, taken + 1, settled
        if settled and self._output is not None:
            self._output.begin(taken)

    def _optimizer_is_unused(self) -> bool:
        return all(self._peers.gather(self._adapter._is_unused()).values())

    def _optimizers_count(self) -> int:
        count = np.array([self._adapter.steps_taken()])
        self._peers.reduce([count], dist.ReduceOp.MAX)
        return int(count[0])
