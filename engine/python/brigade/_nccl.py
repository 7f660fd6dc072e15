"""torch's NCCL communicators, which share the GPUs with brigade's."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from brigade import _C, _torch

_NUMBERS = (
    *("cga_cluster_size", "min_ctas", "max_ctas", "traffic_class"),
    *("collnet_enable", "cta_policy", "nvls_ctas"),
)


def _cuda_backend_of(group: dist.ProcessGroup) -> Any:
    return _torch.backends_of(group).get(torch.device("cuda"))


def backend_of(group: dist.ProcessGroup) -> Any:
    """The backend that runs the group's collectives on a GPU, or None. Gloo does not count."""
    backend = _cuda_backend_of(group)
    if isinstance(backend, _C.Backend):
        return backend.nccl
    return None if type(backend) is getattr(dist, "ProcessGroupGloo", None) else backend


def abort(groups: list[dist.ProcessGroup] | None = None, grace: float = 0) -> None:
    """Ends these groups' communicators, or all. Queued work gets `grace` seconds to finish."""
    found = map(backend_of, _torch.process_groups() if groups is None else groups)
    if backends := [one for one in found if one is not None]:
        _C.abort_together(backends, timedelta(seconds=grace))


def settings_of(group: dist.ProcessGroup) -> tuple[dict[str, int], str]:
    """What `pg_options.config` says, for a communicator of brigade's. The text is the network."""
    backend = _cuda_backend_of(group)
    options = getattr(
        backend, "nccl_options" if isinstance(backend, _C.Backend) else "options", None
    )
    config = getattr(options, "config", None)
    numbers = {name: getattr(config, name) for name in _NUMBERS if hasattr(config, name)}
    return numbers, getattr(config, "net_name", None) or ""
