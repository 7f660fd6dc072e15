"""The engine's group for a torch process group."""

import weakref
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed.constants import default_pg_timeout

from brigade import _C, _nccl, _torch
from brigade._hosts import choose_interface
from brigade._launch import mpi_world

# The engine's groups that wrappers have been given, for each of torch's.
_given: weakref.WeakKeyDictionary[Any, weakref.WeakSet[_C.Group]] = weakref.WeakKeyDictionary()


def group_for(process_group: dist.ProcessGroup | None = None) -> _C.Group:
    """The engine's group for a wrapper on a torch group. `None` is the default group.

    On brigade's backend that is the backend's own group. On any other it is a new one, with the
    same ranks and timeout. Collective: every member calls it, in the same order.
    """
    if not dist.is_initialized():
        raise _C.UsageError("torch.distributed is not initialised. Call brigade.init() first.")
    if process_group is None:
        process_group = dist.group.WORLD
    if not isinstance(process_group, dist.ProcessGroup):
        raise _C.UsageError(f"rank {dist.get_rank()} is not a member of that process group.")
    if process_group not in _torch.process_groups():
        raise _C.UsageError("that process group was destroyed.")

    if (backend := backend_of(process_group)) is not None:
        backend.meet()
        group = backend.group
        group.read_settings()  # the script may have changed them since the group was made
    else:
        ranks, timeout = dist.get_process_group_ranks(process_group), _timeout_of(process_group)
        group = _C.Group(name_of(process_group), process_group.rank(), ranks, timeout)
        meet(group, _torch.store_of(process_group))
    group.configure_nccl(*_nccl.settings_of(process_group))
    _C.share_launch_order(group, process_group)
    _given.setdefault(process_group, weakref.WeakSet()).add(group)
    return group


def groups_of(process_group: dist.ProcessGroup | None) -> list[_C.Group]:
    """Those from `group_for` that are still held. `None` stands for all process groups."""
    return [group for one in list(_given) if process_group in (None, one) for group in _given[one]]


def meet(group: _C.Group, store: dist.Store, parent: _C.Group | None = None) -> None:
    """Makes a group ready to connect its hosts. With a `parent` the members need not meet."""
    group.meet(store, parent)
    if parent is None:
        choose_interface(group)
        if (mpi := mpi_world()) is not None:
            mpi.serve(group)


def name_of(process_group: dist.ProcessGroup) -> str:
    return "world" if process_group is dist.group.WORLD else process_group.group_name


def backend_of(process_group: dist.ProcessGroup | None) -> _C.Backend | None:
    """The group's brigade backend, if it has one."""
    backends = _torch.backends_of(process_group).values() if process_group else ()
    return next((backend for backend in backends if isinstance(backend, _C.Backend)), None)


def our_backends() -> dict[Any, _C.Backend]:
    """The groups on brigade's backend."""
    return {group: one for group in _torch.process_groups() if (one := backend_of(group))}


def chosen(timeout: timedelta) -> timedelta | None:
    """None for what torch fills in where the user gave nothing, so that BRIGADE_TIMEOUT counts."""
    return None if timeout == default_pg_timeout else timeout


def _timeout_of(process_group: dist.ProcessGroup) -> timedelta | None:
    for backend in _torch.backends_of(process_group).values():
        if (options := getattr(backend, "options", None)) is not None:
            return chosen(_torch.timeout_of(options))
    return None
