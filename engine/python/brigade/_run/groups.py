"""Starts each of a script's process groups on the brigade backend, and sees whether it is used."""

import atexit
import functools
import itertools
import multiprocessing.util
import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from brigade import _C, _launch, _torch
from brigade._group import backend_of
from brigade._patches import Body, by_name
from brigade._run.outcome import events, note, say
from brigade._second_start import INIT_PROCESS_GROUP

# A script may fit something small before it starts its group.
_STEPS_ALONE = 10

_until_started: list[Any] = []  # hooks


def replace(several: bool) -> None:
    """`several` says whether a launcher has started more than one rank."""
    for body, replacement in (
        (INIT_PROCESS_GROUP, _starting_ours),
        (Body(dist.new_group), _making_ours),
        (Body(dist.monitored_barrier), _monitoring_ours),
        (Body(dist.isend), _noting_a_message),
        (Body(dist.irecv), _noting_a_message),
        (Body(dist.destroy_process_group), _noting_collectives),
    ):
        body.runs = replacement(body.runs)
    atexit.register(_note_collectives)
    if several:
        steps = itertools.count(1)
        _until_started.append(register_optimizer_step_post_hook(lambda *_: _alone(next(steps))))


def _starting_ours(start: Any) -> Any:
    @functools.wraps(start)
    def call(*args: Any, **kwargs: Any) -> None:
        given = _on_brigade(by_name(start, args, kwargs))
        by_variables = given.get("store") is None and given.get("init_method") in (None, "env://")
        alone = given.get("world_size", -1) in (-1, 1) and "RANK" not in os.environ
        if by_variables and alone and given.get("rank", -1) == -1:
            _launch.join(_C.default_timeout())
        start(**given)
        # Unlike atexit, this also runs in a child that was forked.
        multiprocessing.util.Finalize(None, _note_collectives, exitpriority=0)
        if dist.get_world_size() > 1 and backend_of(dist.group.WORLD):
            note("ranks")
        while _until_started:
            _until_started.pop().remove()

    return call


def _making_ours(make: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        given = by_name(make, args, kwargs)
        return make(**_on_brigade(given) if given.get("backend") else given)

    return call


def _on_brigade(arguments: dict[str, Any]) -> dict[str, Any]:
    """torch's "fake" backend stands for ranks that do not exist."""
    return arguments if arguments.get("backend") == "fake" else {**arguments, "backend": "brigade"}


def _monitoring_ours(barrier: Any) -> Any:
    """torch allows it only on a backend that is named Gloo."""

    def call(group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        members = dist.group.WORLD if group is None else group
        if not isinstance(members, dist.ProcessGroup) or not (backend := backend_of(members)):
            return barrier(group, timeout, wait_all_ranks)
        if timeout is None:
            timeout = _torch.timeout_of(backend.options)
        elif not isinstance(timeout, timedelta):
            timeout = timedelta(seconds=timeout)
        members.monitored_barrier(timeout, wait_all_ranks=wait_all_ranks)  # type: ignore[attr-defined]

    return call


def _noting_a_message(call_torch: Any) -> Any:
    """A backend's count leaves these out."""

    def call(*args: Any, **kwargs: Any) -> Any:
        note("collective")
        return call_torch(*args, **kwargs)

    return call


def _noting_collectives(destroy: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> None:
        _note_collectives()
        destroy(*args, **kwargs)

    return call


def _note_collectives() -> None:
    backends = filter(None, map(backend_of, _torch.process_groups()))
    if any(map(_torch.collectives_of, backends)):
        note("collective")


def _alone(step: int) -> None:
    if step == _STEPS_ALONE and os.environ.get("RANK") == "0" and "ranks" not in events():
        say(
            f"warning: the job has several ranks, but the script has taken {step} optimizer steps "
            "without starting a process group. Each rank is training a copy of its own."
        )
        note("warned")
