"""Registers the "brigade" backend with torch.distributed."""

import atexit
import sys
from typing import Any

import torch.distributed as dist

from brigade import _C, _torch
from brigade._group import chosen
from brigade._patches import Patch


def register() -> None:
    dist.Backend.register_backend("brigade", _create, extended_api=True, devices=["cpu", "cuda"])
    atexit.register(_end_groups)


def _keeping_order(collect_all: Any) -> Any:
    """Gives callbacks their places in the order when `collect_all` has joined our futures."""
    return lambda futures: _C.ordered_like(collect_all(futures), futures)


_collect_in_order = Patch(*_torch.COLLECT_ALL, _keeping_order)


def _create(group: Any, options: Any) -> dist.ProcessGroup:
    if options is not None and not isinstance(options, _torch.Backend.Options):
        raise _C.UsageError(
            f"pg_options must be None or ProcessGroupNCCL.Options, not {type(options).__name__}."
        )
    ranks = group.global_ranks_in_group  # empty for the default group
    backend = _C.Backend(
        group.store,
        group.group_id if ranks else "world",
        group.group_rank,
        ranks or list(range(group.group_size)),
        _torch.timeout_of(options)
        if isinstance(options, _C.BackendOptions)
        else chosen(group.timeout),
        options,
    )
    front = backend
    if dist.get_debug_level() == dist.DebugLevel.DETAIL:  # torch wraps only a bare backend
        front = _torch.wrap_for_debugging(
            backend, group.group_id, group.store, group.group_rank, group.group_size, group.timeout
        )
    made = _C.make_process_group(group.store, backend, front)
    _collect_in_order.hold(dist.group.WORLD or made)  # no group outlasts the default one
    return made


def _end_groups() -> None:
    """Ends our threads while they can still take the GIL, and tells the peers that we left."""
    raised = hasattr(sys, "last_value")
    for group in _torch.process_groups():
        for backend in _torch.backends_of(group).values():
            if isinstance(backend, _C.Backend):
                (backend.abort if raised else backend.shutdown)()
