"""Uneven inputs: ranks that have run out shadow the rounds that the others announce."""

import weakref
from typing import cast

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join, JoinHook
from torch.nn.parallel import DistributedDataParallel as TorchDDP

from brigade._ddp.tracker import ModuleTracker


class ShadowRounds(JoinHook):
    """The wrapper's hook for one `Join`. As in torch, buffers come from the highest active rank."""

    def __init__(self, wrapper: TorchDDP, reducer: ModuleTracker, divide_by_all: bool) -> None:
        self._wrapper = cast(TorchDDP, weakref.proxy(wrapper))
        self._reducer = reducer
        self._divide_by_all = divide_by_all
        self.over = False
        reducer.native.close_stale_round()
        reducer.native.clear_join()

    def before_forward(self, wants_buffers: bool) -> None:
        # Joined ranks answer once for each round, however many forwards lead up to it.
        self._reducer.native.close_stale_round()
        if not self._reducer.native.has_join():
            Join.notify_join_context(self._wrapper)
            synchronizes = torch.is_grad_enabled() and self._wrapper.require_backward_grad_sync
            self._announce(synchronizes, wants_buffers)
        elif wants_buffers:
            self._reducer.native.take_buffers_together(self._reducer.walk(), True)

    def main_hook(self) -> None:
        synchronizes = self._announce(False, False)
        self._wrapper.require_forward_param_sync = synchronizes
        if synchronizes:
            self._reducer.shadow_round()

    def post_hook(self, is_last_joiner: bool) -> None:
        """Every rank takes the model of one that trained to the end."""
        self.over = True
        reducer = self._reducer
        (ranks,) = self._ranks_where(is_last_joiner)
        reducer.native.close_stale_round()
        reducer.native.clear_join()
        reducer.connect()
        reducer.native.broadcast(reducer.state(self._wrapper.broadcast_buffers), ranks[-1])
        # The ranks have run different forwards, and number them afresh from here.
        reducer.native.take_buffers_together(reducer.walk(), True)

    def _announce(self, synchronizes: bool, wants_buffers: bool) -> bool:
        """Tells the joined ranks what this forward does. True if any rank's leads to a round."""
        reducer = self._reducer
        ranks, takers = self._ranks_where(synchronizes, wants_buffers)
        if ranks or takers:
            reducer.connect()
        if takers:
            reducer.native.take_buffers_together(reducer.walk(), wants_buffers)
        if ranks:
            divisor = reducer.group.size() if self._divide_by_all else len(ranks)
            reducer.native.set_join(divisor, ranks[-1])
        return bool(ranks)

    def _ranks_where(self, *conditions: bool) -> list[list[int]]:
        group, device = self._reducer.group, self._wrapper.device
        votes = torch.zeros(len(conditions), group.size(), dtype=torch.int32, device=device)
        votes[:, group.rank()] = torch.tensor(conditions, device=device)
        dist.all_reduce(votes, group=group)
        return [[rank for rank, vote in enumerate(row) if vote] for row in votes.tolist()]
