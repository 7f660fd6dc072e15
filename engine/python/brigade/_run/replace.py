"""Puts brigade in place of torch's parts, for as long as the process lives."""

import functools
import os
from typing import Any

import torch.distributed as dist

from brigade import _C, _backend_names, _launch, _torch
from brigade._ddp.patch import overridden, patch
from brigade._ddp.wrapper import DistributedDataParallel
from brigade._patches import Patch, by_name
from brigade._run import optimizers, outcome
from brigade._run.averaging import Averaging
from brigade._run.monitors import Monitors


def replace(settings: dict[str, Any]) -> None:
    """`settings` are those of _commands/run.py."""
    outcome.notes.update(settings.get("notes", {}))
    _backend_names.replace_all()
    averaging = Averaging(settings["several"])
    monitors = Monitors(settings["monitor"]) if settings["monitor"] else None
    starting = functools.partial(_starting, averaging, monitors)
    Patch(*_torch.INIT_PROCESS_GROUP, starting).hold(dist)
    patch()
    constructing = functools.partial(_constructing, settings["wrapper"], monitors)
    Patch(DistributedDataParallel, "__init__", constructing).hold(dist)
    if settings["optim"]:
        optimizers.replace()


def _starting(averaging: Averaging, monitors: Monitors | None, start: Any) -> Any:
    """Wraps `init_process_group`."""

    @functools.wraps(start)
    def call(*args: Any, **kwargs: Any) -> None:
        if monitors is not None:
            monitors.before_group()
        given = by_name(start, args, kwargs)
        # torch would ask MPI for the ranks, and ignore the other ways to find them.
        if on_mpi := str(given.get("backend")).lower() == "mpi":
            given |= dict(backend="brigade", init_method=None, store=None, rank=-1, world_size=-1)
        by_variables = given.get("store") is None and given.get("init_method") in (None, "env://")
        alone = given.get("world_size", -1) in (-1, 1) and "RANK" not in os.environ
        if by_variables and alone and given.get("rank", -1) == -1:
            _launch.join(_C.default_timeout())
        start(**given)
        if on_mpi:
            _backend_names.rename(dist.group.WORLD, "mpi")
        averaging.begin()
        if monitors is not None:
            monitors.after_group()

    return call


def _constructing(options: dict[str, Any], monitors: Monitors | None, construct: Any) -> Any:
    """Wraps the wrapper's constructor. The command's `options` override the script's."""

    @functools.wraps(construct)
    def call(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        construct(self, **overridden(args, kwargs, options))
        outcome.note("wrapped")
        if monitors is not None:
            monitors.watch(self)

    return call
