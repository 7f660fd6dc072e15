"""Registers the "brigade" backend with torch.distributed."""

import atexit
import functools
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d
from torch.distributed import distributed_c10d

from brigade import _C
from brigade._group import backends_of, chosen


def register() -> None:
    dist.Backend.register_backend("brigade", _create, extended_api=True, devices=["cpu", "cuda"])
    atexit.register(_end_groups)


@functools.cache
def _order_collected_futures() -> None:
    """Gives callbacks their places in the order when `collect_all` has joined our futures."""
    stock = torch._C._collect_all

    def collect_all(futures: list[Any]) -> Any:
        return _C.ordered_like(stock(futures), futures)

    torch._C._collect_all = collect_all


def _create(group: Any, options: Any) -> dist.ProcessGroup:
    if options is not None and not isinstance(options, _distributed_c10d.Backend.Options):
        raise _C.UsageError(
            f"pg_options must be None or ProcessGroupNCCL.Options, not {type(options).__name__}."
        )
    _order_collected_futures()
    ranks = group.global_ranks_in_group  # empty for the default group
    backend = _C.Backend(
        group.store,
        group.group_id if ranks else "world",
        group.group_rank,
        ranks or list(range(group.group_size)),
        options._timeout if isinstance(options, _C.BackendOptions) else chosen(group.timeout),
        options,
    )
    front = backend
    if dist.get_debug_level() == dist.DebugLevel.DETAIL:  # torch wraps only a bare backend
        front = distributed_c10d._create_process_group_wrapper(
            backend, group.group_id, group.store, group.group_rank, group.group_size, group.timeout
        )
    return _C.make_process_group(group.store, backend, front)


def _end_groups() -> None:
    """Ends our threads while they can still take the GIL, and tells the peers that we left."""
    raised = hasattr(sys, "last_value")
    for group in list(distributed_c10d._world.pg_map):
        for backend in backends_of(group):
            if isinstance(backend, _C.Backend):
                (backend.abort if raised else backend.shutdown)()
