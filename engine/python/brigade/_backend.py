"""Registers the "brigade" backend with torch.distributed."""

import atexit
from typing import Any

import torch.distributed as dist

from brigade import _C, _group_calls, _hangs, _nccl, _torch
from brigade._group import backend_of, chosen, make_group, our_backends
from brigade._patches import Patch


def register() -> None:
    dist.Backend.register_backend("brigade", _create, extended_api=True, devices=["cpu", "cuda"])
    atexit.register(_end_groups)


def _keeping_order(collect_all: Any) -> Any:
    """Gives callbacks their places in the order when `collect_all` has joined our futures."""
    return lambda futures: _C.ordered_like(collect_all(futures), futures)


_collect_all = Patch(*_torch.COLLECT_ALL, _keeping_order)


def _create(group: Any, options: Any) -> dist.ProcessGroup:
    if options is not None and not isinstance(options, _torch.Backend.Options):
        raise _C.UsageError(
            f"pg_options must be None or ProcessGroupNCCL.Options, not {type(options).__name__}."
        )
    ranks = group.global_ranks_in_group  # empty for the default group
    default = backend_of(dist.group.WORLD) if ranks else None
    members = make_group(
        group.store,
        group.group_id if ranks else "world",
        group.group_rank,
        ranks or list(range(group.group_size)),
        _torch.timeout_of(options)
        if isinstance(options, _C.BackendOptions)
        else chosen(group.timeout),
        default.group if default else None,
    )
    backend = _C.Backend(group.store, members, options, default)
    if not ranks:  # so that a job which cannot work says so at its start
        backend.connect()
    front = backend
    if dist.get_debug_level() == dist.DebugLevel.DETAIL:  # torch wraps only a bare backend
        front = _torch.wrap_for_debugging(
            backend, group.group_id, group.store, group.group_rank, group.group_size, group.timeout
        )
    made = _C.make_process_group(group.store, backend, front)
    lasting = dist.group.WORLD or made  # no group outlasts the default one
    _collect_all.hold(lasting)
    _group_calls.pass_on_while(lasting)
    return made


def _end_groups() -> None:
    """Ends our threads while they can still take the GIL, and tells the peers that we left.

    Nothing shows whether sys.exit() was given a failure. Destroying an NCCL communicator would then
    wait for peers that go on, with no deadline. So it is aborted, as torch does with its own.
    """
    ours, raised = our_backends(), _hangs.fatal_error() is not None
    _nccl.abort(list(ours), grace=0 if raised else 5)  # a peer may need this rank's last collective
    for backend in ours.values():
        (backend.abort if raised else backend.leave)()
