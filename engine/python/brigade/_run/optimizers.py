"""`--optim`: turns torch's optimizers into brigade's, where the results are the same.

That shows at an optimizer's first step with averaged gradients. By then it has its parameters, and
all ranks are stepping.
"""

import functools
import sys
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from brigade import _torch
from brigade._ddp.wrapper import DistributedDataParallel, wrappers
from brigade._optim import algorithms
from brigade._optim.base import Sharded
from brigade._run.outcome import note, say

_OURS: dict[type, Any] = {
    torch.optim.Adam: algorithms.Adam,
    torch.optim.AdamW: algorithms.AdamW,
    torch.optim.SGD: algorithms.SGD,
    torch.optim.Muon: algorithms.Muon,
}

_replaced: "weakref.WeakKeyDictionary[Any, bool | None]" = weakref.WeakKeyDictionary()


def replace() -> None:
    kinds: list[Any] = [kind for kind in _OURS if "step" in vars(kind)]
    for kind in kinds:
        kind.step = _stepping_ours(kind.step)


def _stepping_ours(step: Any) -> Any:
    # A scheduler keeps this function, and so calls it also after the class has changed.
    @functools.wraps(step)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return (Sharded.step if _is_replaced(self) else step)(self, *args, **kwargs)

    return call


@_torch.not_compiled
def _is_replaced(optimizer: Any) -> bool:
    if _replaced.get(optimizer) is None:
        _replaced[optimizer] = not isinstance(optimizer, Sharded) and _replace(optimizer)
    return bool(_replaced[optimizer])


def _replace(optimizer: Any) -> bool | None:
    """None until a wrapper has averaged its gradients. Then collective, in that one's group."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    owners = [
        wrapper for wrapper in wrappers() if not _names(wrapper).keys().isdisjoint(parameters)
    ]
    groups = [wrapper.process_group for wrapper in owners if wrapper.reducer.native.rounds]
    if not groups or groups[0] not in _torch.process_groups():
        return None
    names = {p: name for wrapper in owners for p, name in _names(wrapper).items()}
    note("optimizer")
    obstacle = _may_be_alone(optimizer, owners) or _among_ranks(
        _obstacle(optimizer, parameters, names, owners), optimizer, names, groups[0]
    )
    if obstacle is not None:
        if dist.get_rank() == 0:
            say(f"warning: --optim leaves {type(optimizer).__name__} as it is, since {obstacle}.")
        return False
    optimizer.__class__ = _OURS[type(optimizer)]
    optimizer.__setstate__({"max_grad_norm": None, "master_weights": False})
    return True


def _names(wrapper: DistributedDataParallel) -> dict[torch.Tensor, str]:
    return {parameter: name for name, parameter in wrapper.reducer.walk().parameters}


def _may_be_alone(optimizer: Any, owners: list[DistributedDataParallel]) -> str | None:
    """Why other ranks may not be taking this step, and so cannot be asked."""
    if any(other is not optimizer for other in _torch.stepping_optimizers()):
        return "another optimizer runs it"
    if any(wrapper.reducer.joining for wrapper in owners):
        return "it steps under Join"
    return "it steps inside a backward" if _torch.backward_id() >= 0 else None


def _obstacle(
    optimizer: Any,
    parameters: list[torch.Tensor],
    names: dict[torch.Tensor, str],
    owners: list[DistributedDataParallel],
) -> str | None:
    trained = [p for p in parameters if p.requires_grad]
    groups = optimizer.param_groups
    found = {
        "it is a subclass, which may step in a way of its own": type(optimizer) not in _OURS,
        # The optimizer and getrefcount make two.
        "something else holds its state": sys.getrefcount(optimizer.state) > 2,
        "it is capturable": any(group.get("capturable") for group in groups),
        "it is differentiable": any(group.get("differentiable") for group in groups),
        "it has a parameter twice": len(set(parameters)) < len(parameters),
        "it has parameters that no wrapper averages": any(p not in names for p in trained),
        "it has parameters that are not plain fp32 or fp64, which would be rounded otherwise": any(
            type(p) is not nn.Parameter or p.dtype not in (torch.float32, torch.float64)
            for p in trained
        ),
        "it has sparse gradients": any(p.grad is not None and p.grad.is_sparse for p in trained),
        "a communication hook may give the ranks different gradients": any(
            map(_torch.comm_hooks, owners)
        ),
    }
    return next((words for words, holds in found.items() if holds), None)


def _among_ranks(
    own: str | None, optimizer: Any, names: dict[torch.Tensor, str], group: dist.ProcessGroup
) -> str | None:
    """The first obstacle of any rank, or that their optimizers differ."""
    contents = own or [
        ([names.get(p) for p in one["params"]], _OURS[type(optimizer)]._hyperparameters(None, one))
        for one in optimizer.param_groups
    ]
    everyone: list[Any] = [None] * group.size()
    dist.all_gather_object(everyone, contents, group)
    differ = "the ranks give it different parameters or settings"
    obstacles = (theirs for theirs in everyone if isinstance(theirs, str))
    return next(obstacles, differ if any(theirs != contents for theirs in everyone) else None)
