"""The engine's group for a torch process group."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.constants import default_pg_timeout

from brigade import _C
from brigade._launch import mpi_world


def group_for(process_group: dist.ProcessGroup | None = None) -> _C.Group:
    """A new engine group with the ranks and timeout of a torch group, whatever its backend.

    Collective: every member calls it, in the same order. `None` is the default group.
    """
    if not dist.is_initialized():
        raise _C.UsageError("torch.distributed is not initialised. Call brigade.init() first.")
    if process_group is None:
        process_group = distributed_c10d._get_default_group()
    if not isinstance(process_group, dist.ProcessGroup):
        raise _C.UsageError(f"rank {dist.get_rank()} is not a member of that process group.")
    if process_group not in distributed_c10d._world.pg_map:
        raise _C.UsageError("that process group was destroyed.")

    if ours := [b for b in backends_of(process_group) if isinstance(b, _C.Backend)]:
        ours[0].meet()
    group = _C.make_group(
        distributed_c10d._get_process_group_store(process_group),
        "world" if process_group is dist.group.WORLD else process_group.group_name,
        process_group.rank(),
        dist.get_process_group_ranks(process_group),
        _timeout_of(process_group),
    )
    if (mpi := mpi_world()) is not None:
        mpi.serve(group)
    return group


def backends_of(process_group: dist.ProcessGroup) -> list[Any]:
    """The backend for each device, without the wrapper of TORCH_DISTRIBUTED_DEBUG=DETAIL."""
    backends = map(process_group._get_backend, process_group._device_types)
    return [getattr(backend, "wrapped_pg", backend) for backend in backends]


def chosen(timeout: timedelta) -> timedelta | None:
    """None for what torch fills in where the user gave nothing, so that BRIGADE_TIMEOUT counts."""
    return None if timeout == default_pg_timeout else timeout


def _timeout_of(process_group: dist.ProcessGroup) -> timedelta | None:
    for backend in backends_of(process_group):
        if (options := getattr(backend, "options", None)) is not None:
            ours = isinstance(options, _C.BackendOptions)
            return options._timeout if ours else chosen(options._timeout)
    return None
