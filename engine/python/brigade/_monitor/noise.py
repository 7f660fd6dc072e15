"""The kind `noise_scale`: B_simple of McCandlish and others, 2018 (arXiv:1812.06162, appendix A).

One rank's gradient has the expected square |G|² + S, where G is the true gradient and S the noise
of one rank's batch. The mean over N ranks has |G|² + S / N. The two give both, and the scale is
S / |G|², in ranks' batches.
"""

import math
from typing import Any

import numpy as np
import torch.distributed as dist

from brigade._monitor.gradients import Reading
from brigade._monitor.omissions import Omissions
from brigade._monitor.peers import Peers
from brigade._monitor.records import SQUARES, WHOLE_MODEL, Block, present

# One step's estimates are unbiased, but their ratio is not. Each is averaged over so many records.
_RECORDS = 100
# One bad batch would outweigh them all, so a square counts as at most this many times their mean.
_MOST = 10


class NoiseScale:
    def __init__(self, peers: Peers, omissions: Omissions) -> None:
        self._peers = peers
        self._omissions = omissions
        self._noise = self._signal = self._records = 0.0

    def blocks(self, step: int, reading: Reading, reducer: Any) -> list[Block]:
        """Collective."""
        if self._peers.alone:
            return self._omit("it compares several ranks' gradients, outside a Join")
        if self._peers.ranks != dist.get_process_group_ranks(reducer.group):
            return self._omit("the monitor's process_group is not the wrapper's")
        if reading.bad.any():
            return []
        ranks = len(self._peers.ranks)
        own = np.where(present(reading.local_types), reading.local[:, SQUARES], math.nan)
        self._peers.reduce([own], dist.ReduceOp.SUM)
        if reading.backwards > 1:
            return self._omit("a step has averaged more than once. Accumulate under no_sync()")
        if not (rows := np.isfinite(own) & present(reading.types)).any():
            return self._omit("no gradient has gone through the wrapper's buckets")
        small = own[rows].sum() / ranks
        big = reading.table[rows, SQUARES].sum() / (1 if reducer.options.average else ranks**2)
        most = _MOST * (self._noise + self._signal) / (self._records or 1)
        if small > most > 0:
            small, big = most, big * most / small
        self._records += 1 - self._records / _RECORDS
        noise = (small - big) * ranks / (ranks - 1)
        self._noise += noise - self._noise / _RECORDS
        self._signal += small - noise - self._signal / _RECORDS
        if self._signal <= 0:  # so far nothing but noise has shown
            return []
        scale = max(self._noise, 0) / self._signal
        return [Block.of_number(step, "noise_scale", None, WHOLE_MODEL, scale)]

    def _omit(self, reason: str) -> list[Block]:
        self._omissions.say("there is no record of noise_scale: %s.", reason, cause=reason)
        return []
