"""Lets a script's own `init_process_group` follow `brigade.init()`."""

import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist

from brigade import _backend_names, _torch
from brigade._C import UsageError
from brigade._patches import Patch, by_name

# The group that brigade.init() started, until the script takes it, and what ends the patch.
_offered: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def allow() -> None:
    """The next call takes the present default group as its own."""
    _offered[dist.group.WORLD] = _patch.hold(dist.group.WORLD)


def _taking_over(start: Any) -> Any:
    @functools.wraps(start)
    def call(*args: Any, **kwargs: Any) -> None:
        world = dist.group.WORLD
        if world is None or world not in _offered:
            return start(*args, **kwargs)
        given = by_name(start, args, kwargs)
        for name, actual in ("rank", world.rank()), ("world_size", world.size()):
            if given.get(name) not in (None, -1, actual):
                raise UsageError(
                    f"init_process_group was given {name}={given[name]}, but brigade.init() has "
                    f"joined a job in which it is {actual}. Remove one of the two calls."
                )
        if given.get("pg_options") is not None:
            raise UsageError(
                "pg_options come too late, as brigade.init() has started the group. Remove that "
                'call, and give init_process_group the backend "brigade".'
            )
        if (timeout := given.get("timeout")) is not None:
            _torch.set_timeout(timeout, world)
        if (device := given.get("device_id")) is not None:
            world.bound_device_id = torch.device(device)
        if (asked := given.get("backend")) and _backend_names.is_replaceable(asked):
            _backend_names.rename(world, dist.Backend(asked))
        _offered.pop(world)()

    return call


_patch = Patch(*_torch.INIT_PROCESS_GROUP, _taking_over)
