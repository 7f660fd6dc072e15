"""What the monitor asks of an optimizer."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from brigade._monitor.adapters.step_hooks import StepHooks, Undo, surround

# torch's optimizers whose state has a count, from their first step on.
_COUNTING = {
    f"torch.{name}"
    for name in [
        "Adadelta",
        "Adafactor",
        "Adagrad",
        "Adam",
        "Adamax",
        "AdamW",
        "ASGD",
        "NAdam",
        "RAdam",
        "RMSprop",
        "Rprop",
        "SparseAdam",
    ]
}
# The steps that are Adam's: torch's, brigade's, DeepSpeed's, Apex's and Transformer Engine's.
_ADAMS = {f"{name}.step" for name in ("Adam", "Sharded", "FusedAdam", "DeepSpeedCPUAdam")}


@dataclasses.dataclass(frozen=True)
class Shard:
    """The elements from `start` to `stop` of a flattened parameter, whose whole shape is `shape`.

    Ranks that give the same range and `part` are replicas, and one of them is counted: one with
    `has_state`, if there is any. `part` tells apart the pieces of a tensor that was cut up before
    it was flattened, as by tensor parallelism.
    """

    start: int
    stop: int
    shape: tuple[int, ...]
    part: Hashable = 0
    has_state: bool = True


@dataclasses.dataclass(frozen=True)
class Moments:
    """Adam's state for a shard. `update` and `ratio` need the last three fields."""

    exp_avg: Tensor
    exp_avg_sq: Tensor
    step: float | None = None
    betas: tuple[float, float] | None = None
    eps: float | None = None

    @property
    def complete(self) -> bool:
        return bool(self.step) and self.betas is not None and self.eps is not None


class Adapter:
    """Says which range of a parameter this rank holds, and where that range's tensors are.

    These methods suit a plain torch optimizer, so a subclass overrides only what differs. Each
    tensor has exactly the shard's elements, without padding, and is None if it does not exist.
    """

    # Whether gradient() is final as backward ends, and has the same signs after the update.
    _final_after_backward = False
    _keeps_gradients = False

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self._group_places: dict[int, tuple[int, int]] = {}

    def shard(self, parameter: nn.Parameter) -> Shard:
        return Shard(0, parameter.numel(), tuple(parameter.shape))

    def gradient(self, parameter: nn.Parameter) -> Tensor | None:
        """The averaged gradient, times loss_scale(). It is asked for just before the update."""
        return parameter.grad

    def master(self, parameter: nn.Parameter) -> Tensor | None:
        """The copy that the optimizer updates. It is asked for just after the update."""
        return parameter

    def moments(self, parameter: nn.Parameter) -> Moments | None:
        """The moments are asked for just after the update."""
        return self._moments_of(parameter)

    def name(self, name: str, parameter: nn.Parameter) -> str:
        """The name in the whole job, for ranks that use one name for different parameters."""
        return name

    def loss_scale(self) -> float:
        """The optimizer's own loss scale. That of a torch GradScaler is found without it."""
        return 1.0

    def handles_overflow(self) -> bool:
        """Whether a gradient that is not finite only skips a step and lowers the scale."""
        return False

    def steps_taken(self) -> int:
        """0 if the optimizer has taken none, or keeps no count."""
        inner = self._inner()
        holders = [*getattr(inner, "state", {}).values(), *getattr(inner, "param_groups", ())]
        steps = (_number(holder.get("step")) for holder in holders if isinstance(holder, dict))
        return max((int(step or 0) for step in steps), default=0)

    def attach(self, before: Callable[[], Any], after: Callable[[bool], None]) -> Undo:
        """Has each step call `before()`, and then `after(whether it updated the parameters)`.

        Returns a function that undoes this.
        """
        if not isinstance(self.optimizer, torch.optim.Optimizer):
            return surround(self.optimizer, "step", before, lambda _: after(True))
        return StepHooks(self.optimizer, before, after).remove

    def _can_skip(self) -> bool:
        """Whether a step changes nothing if `before()` returns True."""
        is_torchs = isinstance(self.optimizer, torch.optim.Optimizer)
        return is_torchs and type(self).attach is Adapter.attach

    def _parts(self) -> list["Adapter"]:
        """The adapters that answer for this one. Only a chain of optimizers has others."""
        return [self]

    def _owner(self, parameter: Tensor) -> "Adapter":
        """The one of `_parts` whose optimizer updates the parameter."""
        return self

    def _states(self, may_wait: bool) -> Iterator[Iterable[Any]]:
        """The values that this rank keeps for each parameter, the last parameter's first.

        Unless it `may_wait`, there are none if reading them would wait for a GPU.
        """
        if isinstance(state := getattr(self._inner(), "state", None), dict):
            for entry in reversed(state.values()):
                if entry and isinstance(entry, dict):
                    yield entry.values()

    def _is_unused(self) -> bool:
        """Whether the optimizer is known to have taken no step, given that `steps_taken()` is 0."""
        inner = self._inner()
        if isinstance(inner, torch.optim.SGD | torch.optim.Muon):
            return any(group["momentum"] for group in inner.param_groups) and not inner.state
        return not _COUNTING.isdisjoint(lineage(inner))

    def _count_groups(self) -> int:
        return len(vars(self.optimizer).get("param_groups", ()))

    def _unlike_adam(self) -> str | None:
        """The optimizer's name, if it has Adam's moments and may step by another formula."""
        if not isinstance(inner := self._inner(), torch.optim.Optimizer):
            return None
        if any(group.get("amsgrad") for group in inner.param_groups):
            return f"{type(inner).__name__} with amsgrad"
        if _steps_as_adam(type(inner)):
            return None
        states = (state for state in inner.state.values() if isinstance(state, Mapping))
        return type(inner).__name__ if any("exp_avg_sq" in state for state in states) else None

    def _measure_in_update(self, eps: float) -> None:
        """Asks the coming update for `_figures`."""

    def _figures(self, parameter: nn.Parameter) -> tuple[Any, Tensor] | None:
        """What the last update found in the moments, if it looked, and a tensor of their type."""
        return None

    def _inner(self) -> Any:
        """The optimizer that has the state."""
        return self.optimizer

    def _moments_of(self, key: Tensor) -> Moments | None:
        state = getattr(self._inner(), "state", {}).get(key)
        return moments_in(state, self._group_of(key)) if isinstance(state, Mapping) else None

    def _group_of(self, key: Tensor) -> dict[str, Any]:
        groups = getattr(self._inner(), "param_groups", ())
        # Groups are added, edited, and replaced when a state is loaded.
        index, at = self._group_places.get(id(key), (len(groups), 0))
        members = groups[index]["params"] if index < len(groups) else ()
        if at >= len(members) or members[at] is not key:
            self._group_places = {
                id(p): (i, at) for i, g in enumerate(groups) for at, p in enumerate(g["params"])
            }
        return groups[self._group_places[id(key)][0]] if id(key) in self._group_places else {}


def _steps_as_adam(kind: type) -> bool:
    """Whether the class's `step` is Adam's, or calls `super()` up to a class whose `step` is.

    This decides only whether to warn. No hook can see such a call, because torch puts its hooks
    only around the `step` of a class that has had an instance of its own.
    """
    for step in (inspect.unwrap(vars(k)["step"]) for k in kind.__mro__ if "step" in vars(k)):
        if getattr(step, "__qualname__", None) in _ADAMS:
            return True
        if "super" not in getattr(getattr(step, "__code__", None), "co_names", ()):
            break
    return False


def moments_in(state: Any, group: dict[str, Any], at: slice | None = None) -> Moments | None:
    """From the entries that torch's Adam has. `at` picks a range out of a flat state."""
    pair: list[Any] = [(state or {}).get(key) for key in ("exp_avg", "exp_avg_sq")]
    if not all(isinstance(tensor, Tensor) for tensor in pair):
        return None
    exp_avg, exp_avg_sq = pair if at is None else (tensor[at] for tensor in pair)
    step, eps = _number(state.get("step", group.get("step"))), _number(group.get("eps"))
    first, second, *_ = (
        *map(_number, group["betas"] if isinstance(group.get("betas"), Iterable) else ()),
        None,
        None,
    )
    if step is None or eps is None or first is None or second is None:
        return Moments(exp_avg, exp_avg_sq)
    corrects = group.get("bias_correction", group.get("correct_bias", True))
    return Moments(exp_avg, exp_avg_sq, step, (first, second) if corrects else (0.0, 0.0), eps)


def _number(value: Any) -> float | None:
    """None if it is no single number, as a pair of epsilons or a count for each row is not."""
    try:
        return number if math.isfinite(number := float(value)) else None
    except (TypeError, ValueError, RuntimeError):
        return None


def lineage(instance: object) -> list[str]:
    """The object's class and all of its bases, each as "package.Class"."""
    return [f"{k.__module__.partition('.')[0]}.{k.__name__}" for k in type(instance).__mro__]
