"""Registers the "brigade" backend with torch.distributed."""

import atexit
import weakref
from typing import Any

import torch.distributed as dist

from brigade import _C, _group_calls, _hangs, _nccl, _torch
from brigade._group import backend_of, chosen, meet, our_backends
from brigade._patches import Patch

# The process groups that `start` can give another backend. torch makes those of `split_group`.
restartable: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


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
    members = _C.Group(
        group.group_id if ranks else "world",
        group.group_rank,
        ranks or list(range(group.group_size)),
        _torch.timeout_of(options)
        if isinstance(options, _C.BackendOptions)
        else chosen(group.timeout),
    )
    made = _C.make_process_group(group.store, group.group_rank, group.group_size)
    start(made, members, group.store, options, group.group_id)
    restartable.add(made)
    lasting = dist.group.WORLD or made  # no group outlasts the default one
    _collect_all.hold(lasting)
    _group_calls.pass_on_while(lasting)
    return made


def start(
    process_group: dist.ProcessGroup, group: _C.Group, store: dist.Store, options: Any, uid: str
) -> None:
    """Gives torch's group a backend for the present generation of the engine's. Collective."""
    default = None if group.name == "world" else backend_of(dist.group.WORLD)
    meet(group, store, default.group if default else None)
    front = backend = _C.Backend(store, group, options, default)
    if group.name == "world":  # so that a job which cannot work says so at its start
        backend.connect()
    if dist.get_debug_level() == dist.DebugLevel.DETAIL:  # torch wraps only a bare backend
        size = len(group.global_ranks)
        front = _torch.wrap_for_debugging(backend, uid, store, group.rank, size, group.timeout)
    _C.use_backend(process_group, backend, front)


def _end_groups() -> None:
    """Ends our threads while they can still take the GIL, and tells the peers that we left.

    Nothing shows whether sys.exit() was given a failure. Destroying an NCCL communicator would then
    wait for peers that go on, with no deadline. So it is aborted, as torch does with its own.
    """
    ours, raised = our_backends(), _hangs.fatal_error() is not None
    _nccl.abort(list(ours), grace=0 if raised else 5)  # a peer may need this rank's last collective
    for backend in ours.values():
        backend.leave(raised)
