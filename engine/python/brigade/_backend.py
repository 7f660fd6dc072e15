"""Registers the "brigade" backend with torch.distributed."""

import atexit
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from brigade import _C, _hangs, _nccl, _torch
from brigade._group import backend_of, chosen, make_group
from brigade._patches import Patch


def register() -> None:
    dist.Backend.register_backend("brigade", _create, extended_api=True, devices=["cpu", "cuda"])
    atexit.register(_end_groups)
    _nccl.order_launches()


def _keeping_order(collect_all: Any) -> Any:
    """Gives callbacks their places in the order when `collect_all` has joined our futures."""
    return lambda futures: _C.ordered_like(collect_all(futures), futures)


def _aborting_together(abort: Any) -> Any:
    def call(group: Any = None) -> None:
        if group is None or group is dist.group.WORLD:
            _nccl.abort(list(_ours()))
        abort(group)

    return call


def _setting_ours(set_timeout: Any) -> Any:
    def call(timeout: timedelta, group: Any = None) -> None:
        backend = _ours().get(group or dist.group.WORLD)
        backend.set_timeout(timeout) if backend else set_timeout(timeout, group)

    return call


def _extending_ours(extend: Any) -> Any:
    def call(timeout: timedelta) -> None:
        extend(timeout)
        for backend in _ours().values():
            if backend.nccl is not None:
                _torch.extend_timeout(backend.nccl, timeout)

    return call


_patches = [
    Patch(*_torch.COLLECT_ALL, _keeping_order),
    # torch does these three only for backends of its own classes.
    Patch(*_torch.ABORT_GROUP, _aborting_together),
    Patch(*_torch.SET_TIMEOUT, _setting_ours),
    Patch(*_torch.EXTEND_TIMEOUTS, _extending_ours),
]


def _ours() -> dict[Any, _C.Backend]:
    """The groups on this backend."""
    return {group: one for group in _torch.process_groups() if (one := backend_of(group))}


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
    for patch in _patches:
        patch.hold(dist.group.WORLD or made)  # no group outlasts the default one
    return made


def _end_groups() -> None:
    """Ends our threads while they can still take the GIL, and tells the peers that we left.

    Nothing shows whether sys.exit() was given a failure. Destroying an NCCL communicator would then
    wait for peers that go on, with no deadline. So it is aborted, as torch does with its own.
    """
    ours, raised = _ours(), _hangs.fatal_error() is not None
    _nccl.abort(list(ours), grace=0 if raised else 5)  # a peer may need this rank's last collective
    for backend in ours.values():
        (backend.abort if raised else backend.leave)()
