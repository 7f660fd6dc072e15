"""What the optimizers have in common. engine/optimizer/step.h explains a step."""

import collections
import multiprocessing.util
import numbers
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from brigade import _C, _torch
from brigade._ddp import tracker
from brigade._optim.states import Kept, Keys, States

# This rank's part of the statistics of a parameter's moments, and the ranks that have parts.
Figures = tuple[_C.MomentStatistics, list[int]]


class Engine:
    """What one optimizer keeps beside torch's attributes. It is not pickled or copied."""

    def __init__(self, keys: Keys) -> None:
        self.stepper = _C.Stepper()
        self.states = States(keys)
        # A monitor sets the first before a step, and finds the second after it.
        self.figures_eps: float | None = None
        self.figures: dict[Tensor, Figures] = {}
        # Unlike atexit, this also runs as a process of mp.spawn ends.
        multiprocessing.util.Finalize(self, _leave_copies, (self.states.kept,), exitpriority=0)


def _leave_copies(kept: dict[Tensor, Kept]) -> None:
    """A peer may save the state after this rank has gone, and its GPU's memory with it."""
    for one in kept.values():
        one.native.leave_copy()


class Sharded(torch.optim.Optimizer):
    """Comes before one of torch's optimizers among a class's bases, and replaces its step."""

    _keys: ClassVar[Keys]
    _custom: Callable[..., None] | None = None  # see Custom in engine/torch/optim/stepper.h

    # With a value in the class, Lightning's proxy, which is a subclass, would look no further.
    grad_norm: Tensor | None
    _engine: Engine

    def __init__(
        self,
        params: Any,
        *args: Any,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        **kwargs: Any,
    ) -> None:
        self.max_grad_norm = max_grad_norm
        self.master_weights = master_weights
        super().__init__(params, *args, **kwargs)
        self._check_options()
        self._take_over()

    def _hyperparameters(self, group: dict[str, Any]) -> dict[str, Any]:
        """All that the update depends on, as plain values."""
        raise NotImplementedError

    def _for_kernel(self, values: dict[str, Any]) -> _C.Hyperparameters:
        raise NotImplementedError

    def _check_gradient(self, parameter: Tensor, gradient: Tensor) -> None:
        """Raises for a sparse or complex one, if torch's class does."""

    def _states(self) -> States:
        """load_state_dict() and scripts put plain dictionaries in its place."""
        states = self._engine.states
        if self.state is not states:
            states.replace(self.state)
            self.state = states  # type: ignore[assignment]
        states.master_weights = self.master_weights
        return states

    def _check_options(self) -> None:
        limit = self.max_grad_norm
        is_number = isinstance(limit, numbers.Real) and not isinstance(limit, bool)
        if limit is not None and not (is_number and limit > 0):
            raise _C.UsageError(f"max_grad_norm must be a positive number or None, not {limit!r}.")
        if not isinstance(self.master_weights, bool):
            raise _C.UsageError(f"master_weights must be a bool, not {self.master_weights!r}.")
        for group in self.param_groups:
            for name in group.keys() & {"max_grad_norm", "master_weights"}:
                raise _C.UsageError(f"{name} is for a whole optimizer, and cannot be a group's.")
        if self.defaults.get("differentiable") and (limit is not None or self.master_weights):
            raise _C.UsageError(
                "differentiable=True runs torch's own step, which has no max_grad_norm and no "
                "master_weights. Leave those out."
            )

    def _take_over(self) -> None:
        if not hasattr(self, "_engine"):
            self._engine, self.grad_norm = Engine(self._keys), None
        if not self.defaults.get("differentiable"):
            self._states()
        # Frameworks refuse to clip for an optimizer that unscales, so it does only where it must.
        if self.max_grad_norm is not None or self.master_weights or self.defaults.get("fused"):
            setattr(self, _torch.UNSCALES, True)

    @_torch.not_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """Collective, among the ranks that have averaged the gradients."""
        self._check_options()
        if self.defaults.get("differentiable"):
            return _torch.without_hooks(super().step.__func__)(self, closure)  # type: ignore[attr-defined]
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update()
        return loss

    def _update(self) -> None:
        engine, states = self._engine, self._states()
        eps, engine.figures_eps, engine.figures = engine.figures_eps, None, {}
        parameters, items, groups = [], [], []
        for index, group in enumerate(self.param_groups):
            values = self._hyperparameters(group)
            text = ", ".join(f"{name}={value!r}" for name, value in values.items())
            groups.append((self._for_kernel(values), text))
            parameters += group["params"]
            for place, parameter in enumerate(group["params"]):
                if (gradient := parameter.grad) is not None:
                    self._check_gradient(parameter, gradient)
                    items.append((parameter, index, place, states.before_step(parameter)))

        # GradScaler sets these two.
        scale, skip = getattr(self, "grad_scale", None), bool(getattr(self, "found_inf", False))
        updated, natives = [item[0] for item in items], list[_C.OptimizerState]()
        try:
            norm, figures = engine.stepper.step(
                tracker.connected(),
                parameters,
                items,
                groups,
                self.master_weights,
                self._custom,
                self.max_grad_norm,
                1.0 if scale is None else float(scale),
                skip,
                eps,
                dist.is_initialized() and dist.get_world_size() > 1,
                natives,
            )
        finally:  # a Ctrl-C during the call is raised as it returns, with the step taken
            if natives:
                states.after_step(updated, natives)
        self.grad_norm = None if norm is None else _as_tensor(norm, parameters)
        engine.figures = dict(zip(updated, figures, strict=bool(figures)))

    def state_dict(self) -> dict[str, Any]:
        """The whole state, in torch's format. Any one rank may call it. Later steps leave it be."""
        with self._engine.states.snapshot():
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Every rank must load the same before the next step."""
        # torch would move the arrays to the parameters' devices, where each rank has room only for
        # its share, and round master weights. So the innermost hooks take them around it.
        given: list[dict[str, Any]] = []

        def without_arrays(_: object, final: dict[str, Any]) -> dict[str, Any]:
            given.append(final)
            rest = self._engine.states.without_arrays
            own = {index for group in final["param_groups"] for index in group["params"]}
            state = {k: rest(entry) if k in own else entry for k, entry in final["state"].items()}
            return {**final, "state": state}

        if self.defaults.get("differentiable"):
            return super().load_state_dict(state_dict)
        with (
            self.register_load_state_dict_pre_hook(without_arrays),
            self.register_load_state_dict_post_hook(
                lambda _: self._load_arrays(given[0]), prepend=True
            ),
        ):
            super().load_state_dict(state_dict)

    def _load_arrays(self, given: dict[str, Any]) -> None:
        for saved, group in zip(given["param_groups"], self.param_groups, strict=True):
            for index, parameter in zip(saved["params"], group["params"], strict=True):
                if index in given["state"]:
                    rounds = parameter.is_floating_point() and not self.master_weights
                    dtype = parameter.dtype if rounds else None
                    self._engine.states.load(parameter, given["state"][index], dtype)

    def __getstate__(self) -> dict[str, Any]:
        with self._engine.states.snapshot():
            entries = dict(self.state.items())
        return {
            **super().__getstate__(),
            "state": collections.defaultdict(dict, entries),
            "max_grad_norm": self.max_grad_norm,
            "master_weights": self.master_weights,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._take_over()


def _as_tensor(norm: float, parameters: list[Tensor]) -> Tensor:
    """On the first parameter's device, in fp32 unless one of them is wider."""
    wide = {torch.float64, torch.complex128} & {parameter.dtype for parameter in parameters}
    value = torch.tensor(norm, dtype=torch.float64 if wide else torch.float32, device="cpu")
    return value.to(parameters[0].device, non_blocking=True) if parameters else value
