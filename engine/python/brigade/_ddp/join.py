"""Uneven inputs: ranks that have run out serve the rounds that the others announce."""

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import JoinHook

from brigade._ddp.reducer import Reducer


class ServeRounds(JoinHook):
    """The wrapper's hook for one `Join`."""

    def __init__(self, reducer: Reducer, device: torch.device, divide_by_all: bool) -> None:
        self._reducer = reducer
        self._device = device
        self._divide_by_all = divide_by_all
        self.over = False

    def announce(self, synchronizes: bool) -> bool:
        """Tells the joined ranks whether this forward leads to a round. True if any rank's does."""
        ranks = self._ranks_where(synchronizes)
        if ranks:
            divisor = self._reducer.group.size() if self._divide_by_all else len(ranks)
            self._reducer.native.set_attendance(divisor, ranks[0])
        return bool(ranks)

    def main_hook(self) -> None:
        if self.announce(False):
            self._reducer.serve()

    def post_hook(self, is_last_joiner: bool) -> None:
        """Every rank takes the model of one that trained to the end."""
        self.over = True
        reducer = self._reducer
        ranks = self._ranks_where(is_last_joiner)
        if not reducer.connected:
            reducer.connect([])
        reducer.native.broadcast(reducer.state(reducer.sync_buffers), ranks[-1])

    def _ranks_where(self, condition: bool) -> list[int]:
        group = self._reducer.group
        votes = torch.zeros(group.size(), dtype=torch.int32, device=self._device)
        votes[group.rank()] = condition
        dist.all_reduce(votes, group=group)
        return [rank for rank, vote in enumerate(votes.tolist()) if vote]
