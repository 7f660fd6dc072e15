"""torch's calls that abort a group or change its timeout reach only backends of its own classes.

These patches pass them on to brigade's backend, and to the connections of the group's wrappers.
Two more time the waits in torch's own backends, so that those do not hide a straggler.
"""

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from brigade import _C, _nccl, _torch
from brigade._group import groups_of, our_backends
from brigade._patches import Patch


def pass_on_while(holder: object) -> None:
    """Keeps the patches in place until `holder` is freed."""
    for patch in _patches:
        patch.hold(holder)


def time_waits_while(holder: object) -> None:
    """Until `holder` is freed, a wait in any backend counts as waiting, and not as work."""
    for patch in _timers:
        patch.hold(holder)


def _aborting_ours(abort: Any) -> Any:
    def call(group: Any = None) -> None:
        everything = group is None or group is dist.group.WORLD
        for ours in groups_of(None if everything else group):
            ours.abort()
        if everything:
            _nccl.abort(list(our_backends()))
        abort(group)

    return call


def _setting_ours(set_timeout: Any) -> Any:
    def call(timeout: timedelta, group: Any = None) -> None:
        meant: Any = group or dist.group.WORLD
        backend = our_backends().get(meant)
        backend.set_timeout(timeout) if backend else set_timeout(timeout, group)
        for ours in groups_of(meant):
            ours.set_timeout(timeout)

    return call


def _extending_ours(extend: Any) -> Any:
    def call(timeout: timedelta) -> None:
        extend(timeout)
        for backend in our_backends().values():
            backend.extend_nccl_timeout(timeout)

    return call


_timers = [
    Patch(dist.Work, "wait", _C.counted_as_waiting),
    Patch(dist.ProcessGroup, "monitored_barrier", _C.counted_as_waiting),
]
_patches = [
    Patch(*_torch.ABORT_GROUP, _aborting_ours),
    Patch(*_torch.SET_TIMEOUT, _setting_ours),
    Patch(*_torch.EXTEND_TIMEOUTS, _extending_ours),
]
