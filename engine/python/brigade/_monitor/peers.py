"""The ranks that monitor one model together."""

from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from brigade import _torch
from brigade._monitor.records import MAX, MIN, SUM, Array

T = TypeVar("T")


class Peers:
    """Every method is collective."""

    def __init__(self, group: dist.ProcessGroup | None, wrapper: Any) -> None:
        self._group = group
        self._wrapper = wrapper
        started = dist.is_initialized()
        self.ranks = dist.get_process_group_ranks(group or dist.group.WORLD) if started else [0]
        self.rank = dist.get_rank() if started else 0
        self.leads = self.rank == self.ranks[0]
        self.parted = False  # the monitor is ending, which the others may not know

    @property
    def apart(self) -> bool:
        """Once a model has been in a Join, its ranks' steps differ, and they cannot confer."""
        return self.parted or (self._wrapper is not None and bool(_torch.has_joined(self._wrapper)))

    @property
    def alone(self) -> bool:
        return len(self.ranks) == 1 or self.apart

    def of_wrapper(self, wrapper: Any) -> "Peers":
        """Those that have the same averaged gradients as this rank, which may be fewer."""
        if wrapper is None or wrapper.process_group.size() >= len(self.ranks):
            return self
        return Peers(wrapper.process_group, wrapper)

    def gather(self, mine: T) -> dict[int, T]:
        if self.alone:
            return {self.rank: mine}
        everyone: list[Any] = [None] * len(self.ranks)
        dist.all_gather_object(everyone, mine, self._group)
        return dict(zip(self.ranks, everyone, strict=True))

    def merge(
        self, table: Array, *, largest: tuple[Array, ...] = (), sums: tuple[Array, ...] = ()
    ) -> None:
        """Makes the figures of this rank's shards, in place, those of the whole tensors.

        The arrays in `largest` and `sums` are reduced in the same two exchanges.
        """
        if self.alone:
            return
        table[..., MIN] *= -1
        self.reduce([table[..., MIN], table[..., MAX], *largest], dist.ReduceOp.MAX)
        table[..., MIN] *= -1
        self.reduce([table[..., SUM:], *sums], dist.ReduceOp.SUM)

    def reduce(self, arrays: list[Array], operation: Any) -> None:
        if self.alone:
            return
        flat = torch.from_numpy(np.concatenate(arrays, axis=None, dtype=np.float64))
        flat = flat.to(_torch.device_for_objects(self._group))
        dist.all_reduce(flat, operation, self._group)
        parts = np.split(flat.cpu().numpy(), np.cumsum([array.size for array in arrays])[:-1])
        for array, part in zip(arrays, parts, strict=True):
            array[...] = part.reshape(array.shape)
