"""torch's NCCL communicators, which share the GPUs with brigade's."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from brigade import _C, _torch

ORDER = "NCCL_LAUNCH_ORDER_IMPLICIT"
_NUMBERS = (
    *("cga_cluster_size", "min_ctas", "max_ctas", "traffic_class"),
    *("collnet_enable", "cta_policy", "nvls_ctas"),
)

_ordered_in_time = False


def order_launches() -> None:
    """Has NCCL start all communicators' kernels in the order of their calls, unless the user chose.

    NCCL reads that as it launches its first collective.
    """
    global _ordered_in_time
    _ordered_in_time = ORDER in os.environ or collectives() == 0
    os.environ.setdefault(ORDER, "1")


def launches_are_ordered() -> bool:
    return _ordered_in_time and os.environ.get(ORDER) == "1"


def backend_of(group: dist.ProcessGroup) -> Any:
    """The one that would run the group's collectives on a GPU, or None. Gloo's run on the host."""
    backend = _torch.backends_of(group).get(torch.device("cuda"))
    if isinstance(backend, _C.Backend):
        return backend.nccl
    return None if type(backend) is getattr(dist, "ProcessGroupGloo", None) else backend


def collectives() -> int | None:
    """How many all groups have started on GPUs. None if some backend does not count."""
    backends = map(backend_of, _torch.process_groups())
    try:
        return sum(_torch.collectives_of(backend) for backend in backends if backend is not None)
    except RuntimeError:
        return None


def abort(groups: list[dist.ProcessGroup] | None = None, grace: float = 0) -> None:
    """Ends these groups' communicators, or all. Queued work gets `grace` seconds to finish."""
    found = map(backend_of, _torch.process_groups() if groups is None else groups)
    nccl: Any = getattr(dist, "ProcessGroupNCCL", ())
    if backends := [one for one in found if isinstance(one, nccl)]:
        _C.abort_together(backends, timedelta(seconds=grace))


def settings_of(group: dist.ProcessGroup) -> tuple[dict[str, int], str]:
    """What `pg_options.config` says, for a communicator of brigade's. The text is the network."""
    config = getattr(getattr(backend_of(group), "options", None), "config", None)
    numbers = {name: getattr(config, name) for name in _NUMBERS if hasattr(config, name)}
    return numbers, getattr(config, "net_name", None) or ""
