"""Starts each of a script's process groups on the brigade backend."""

import functools
import os
from typing import Any

import torch.distributed as dist

from brigade import _C, _backend_names, _launch
from brigade._patches import by_name
from brigade._run.averaging import Averaging
from brigade._second_start import INIT_PROCESS_GROUP


def replace(several: bool) -> None:
    """`several` says whether a launcher has started more than one rank."""
    _backend_names.replace_all()
    INIT_PROCESS_GROUP.runs = _starting(INIT_PROCESS_GROUP.runs, Averaging(several))


def _starting(start: Any, averaging: Averaging) -> Any:
    @functools.wraps(start)
    def call(*args: Any, **kwargs: Any) -> None:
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

    return call
