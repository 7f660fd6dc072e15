"""Lets a group run on brigade's backend under the name that the script asked for.

Scripts and frameworks branch on that name: to choose a device, or whether to wrap a model at all.
"""

import functools
import weakref
from typing import Any

import torch.distributed as dist
from torch.distributed.constants import default_pg_nccl_timeout, default_pg_timeout

from brigade import _torch
from brigade._patches import Patch, by_name

_renamed: "weakref.WeakSet[Any]" = weakref.WeakSet()
_replaces_all = False


def replace_all() -> None:
    """From now on, each new group that names one of torch's own backends is brigade's."""
    global _replaces_all
    _replaces_all = True
    _patch_torch()


def rename(group: Any, asked: str) -> None:
    """Gives one of our groups the name `asked`. Groups that inherit the name are ours too."""
    _patch_torch()
    _torch.set_backend_name(group, asked)
    _renamed.add(group)


@functools.cache
def _patch_torch() -> None:
    Patch(*_torch.MAKE_GROUP, _making_ours).hold(dist)
    for method in _torch.NAME_METHODS:
        Patch(dist.ProcessGroup, method, _answering_as_asked).hold(dist)


def is_replaceable(asked: str) -> bool:
    """False for torch's "fake", whose ranks do not exist, and for other devices' backends."""
    backends = _torch.backends_by_device(asked)
    return {*backends} <= {"cpu", "cuda"} and {*backends.values()} <= {"gloo", "nccl", "mpi", "ucc"}


def _making_ours(make: Any) -> Any:
    @functools.wraps(make)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = by_name(make, args, kwargs)
        asked = given["backend"]
        inherited = dist.group.WORLD in _renamed and asked == dist.get_backend()
        if not (_replaces_all or inherited) or not is_replaceable(asked):
            return make(**given)
        if given.get("timeout") is default_pg_nccl_timeout:  # the script gave none
            given["timeout"] = default_pg_timeout
        if "nccl" not in _torch.backends_by_device(asked).values():  # torch's others take none
            given["backend_options"] = None
        group, store = make(**given | {"backend": "brigade"})
        if isinstance(group, dist.ProcessGroup):
            rename(group, asked)
        return group, store

    return call


def _answering_as_asked(name_of: Any) -> Any:
    """A group with a backend for each device goes by NCCL's name, if that is one of them."""

    def call(group: dist.ProcessGroup) -> Any:
        name = name_of(group)
        # torch calls a group "custom" that it has split from one of ours.
        if name not in ("brigade", "custom") or group not in _torch.process_groups():
            return name
        if not is_replaceable(asked := dist.get_backend(group)):
            return name
        backends = [*_torch.backends_by_device(asked).values()]
        return "nccl" if "nccl" in backends else backends[0]

    return call
