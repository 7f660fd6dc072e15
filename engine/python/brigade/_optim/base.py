"""What the optimizers have in common. engine/optimizer/step.h explains a step."""

import collections
import numbers
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from brigade import _C, _torch
from brigade._ddp import tracker
from brigade._optim.entries import MASTER, Keys, references
from brigade._optim.states import States

# This rank's part of the statistics of a parameter's moments, and the ranks that have parts.
Figures = tuple[_C.MomentStatistics, list[int]]

OPTIONS = "max_grad_norm", "master_weights"


class Engine:
    """What one optimizer keeps beside torch's attributes. It is not pickled or copied."""

    def __init__(self) -> None:
        self.stepper = _C.Stepper()
        self.states = States(dict)
        # A monitor sets `figures_eps` before a step, and reads `figures` after it.
        self.figures_eps: float | None = None
        self.figures: dict[Tensor, Figures] = {}


class Sharded(torch.optim.Optimizer):
    """Comes before one of torch's optimizers among a class's bases, and replaces its step."""

    _keys: ClassVar[Keys]
    _custom: Callable[..., Tensor] | None = None  # see Custom in engine/torch/optim/stepper.h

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

    def _check_gradient(self, parameter: Tensor, is_sparse: bool) -> None:
        """Raises for a sparse or complex gradient, if torch's class does."""

    def _states(self) -> States:
        """A script may assign any dictionary to `state`. That stays while the script holds it."""
        engine = self._engine
        if isinstance(self.state, States):
            engine.states = self.state
        elif engine.states.given is not self.state:
            engine.states = States(dict)
            engine.states.given = self.state
        states = engine.states
        states.names, states.master_weights = self._keys, self.master_weights
        # Lightning's proxy has no state of its own.
        may_take = states.given is not None and "state" in vars(self)
        if may_take and not self._is_differentiable() and references(vars(self), "state") == 2:
            states.update(self.state)
            self.state, states.given = states, None
        return states

    def _is_differentiable(self) -> bool:
        """torch's own step then runs, on a plain state."""
        return bool(self.defaults.get("differentiable"))

    def _state_start(self, parameter: Tensor, count: int) -> list[Tensor]:
        """For a monitor: the first values of the first array. It waits for a GPU."""
        states = self._states()
        if self._is_differentiable() or parameter not in self.state:
            return []
        with states.stepping():
            native, template = states.for_engine(parameter), states.kept[parameter].template
            if not native.has(0):
                return []
            native.read(0, values := template.new_empty(min(count, template.numel()), device="cpu"))
            return [values]

    def _check_options(self) -> None:
        limit = self.max_grad_norm
        is_number = isinstance(limit, numbers.Real) and not isinstance(limit, bool)
        if limit is not None and not (is_number and limit > 0):
            raise _C.UsageError(f"max_grad_norm must be a positive number or None, not {limit!r}.")
        if not isinstance(self.master_weights, bool):
            raise _C.UsageError(f"master_weights must be a bool, not {self.master_weights!r}.")
        for group in self.param_groups:
            for name in group.keys() & OPTIONS:
                raise _C.UsageError(f"{name} is for a whole optimizer, and cannot be a group's.")
        if self._is_differentiable() and (limit is not None or self.master_weights):
            raise _C.UsageError(
                "differentiable=True runs torch's own step, which has no max_grad_norm and no "
                "master_weights. Leave those out."
            )

    def _take_over(self) -> None:
        """Hands a new or a loaded state to the engine."""
        if not hasattr(self, "_engine"):
            self._engine, self.grad_norm = Engine(), None
        if not self._is_differentiable():
            loaded, self.state = self.state, States(dict, self.state)
            states = self._states()
            for key, entry in loaded.items():
                if isinstance(key, Tensor) and isinstance(entry, dict):
                    states.load(key, entry)
        # Frameworks refuse to clip for an optimizer that unscales, so it unscales only if it must.
        if self.max_grad_norm is not None or self.master_weights or self.defaults.get("fused"):
            setattr(self, _torch.UNSCALES, True)

    @_torch.not_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """Collective, among the ranks that have averaged the gradients."""
        self._check_options()
        if self._is_differentiable():
            return _torch.without_hooks(super().step.__func__)(self, closure)  # type: ignore[attr-defined]
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with self._states().stepping():
            self._update()
        return loss

    def _update(self) -> None:
        engine, states = self._engine, self._engine.states
        eps, engine.figures_eps, engine.figures = engine.figures_eps, None, {}
        parameters, items, groups = [], [], []
        for index, group in enumerate(self.param_groups):
            values = self._hyperparameters(group)
            text = ", ".join(f"{name}={value!r}" for name, value in values.items())
            groups.append((self._for_kernel(values), text))
            parameters += (own := group["params"])
            for place, is_sparse in enumerate(_C.sparse_gradients(own)):
                if is_sparse is not None:
                    self._check_gradient(own[place], is_sparse)
                    items.append((own[place], index, place, states.for_engine(own[place])))

        # GradScaler sets these two.
        scale, skip = getattr(self, "grad_scale", None), bool(getattr(self, "found_inf", False))
        updated = [item[0] for item in items]
        norm, figures = engine.stepper.step(
            [(each.native, each.joining) for each in tracker.connected()],
            parameters,
            items,
            states.idle(set(updated)),
            groups,
            self.master_weights,
            self._custom,
            self.max_grad_norm,
            1.0 if scale is None else float(scale),
            skip,
            eps,
            dist.is_initialized() and dist.get_world_size() > 1,
            states.stepped,
        )
        self.grad_norm = None if norm is None else _as_tensor(norm, parameters)
        engine.figures = dict(zip(updated, figures, strict=bool(figures)))

    def state_dict(self) -> dict[str, Any]:
        """The whole state, in torch's format. Any one rank may call it. Later steps leave it be."""
        states = self._states()
        with states.giving_snapshots():
            found = super().state_dict()
            if states.given is not None and not self._is_differentiable():
                copies = {id(states.given[key]): copy for key, copy in states.snapshot().items()}
                found["state"] = {k: copies.get(id(v), v) for k, v in found["state"].items()}
        options = {"max_grad_norm": float(self.max_grad_norm)} if self.max_grad_norm else {}
        options |= {"master_weights": True} if self.master_weights else {}
        # torch.distributed.checkpoint wants a stored value for each leaf, and these have no leaves.
        saved: Any = {name: {value: {}} for name, value in {"version": 2, **options}.items()}
        return found | {"brigade": saved} if options else found

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Every rank must load the same before the next step."""
        # torch would move the arrays to the parameters' devices, where each rank has room only for
        # its share, and round master weights. So the innermost hooks take them around it.
        arrays: dict[Tensor, dict[str, Any]] = {}
        options = _options_in(state_dict)

        def without_arrays(_: object, final: dict[str, Any]) -> dict[str, Any]:
            state = dict(final["state"])
            for saved, group in zip(final["param_groups"], self.param_groups, strict=False):
                for index, parameter in zip(saved["params"], group["params"], strict=False):
                    if index in state:
                        names = state[index].keys() & self._keys.arrays
                        arrays[parameter] = {name: final["state"][index][name] for name in names}
                        state[index] = {**state[index], **dict.fromkeys(names)}
            return {**final, "state": state}

        def with_arrays(_: object) -> None:
            vars(self).update(options)
            for parameter, entry in arrays.items():
                self.state[parameter].update(entry)
            self._take_over()

        if self._is_differentiable():
            return super().load_state_dict(state_dict)
        with (
            self.register_load_state_dict_pre_hook(without_arrays),
            self.register_load_state_dict_post_hook(with_arrays, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        found = super().__getstate__() | {name: getattr(self, name) for name in OPTIONS}
        if not self._is_differentiable():
            found["state"] = collections.defaultdict(dict, self._states().snapshot(False))
        return found

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "defaults" in state:  # which load_state_dict() does not give
            self._take_over()


def _options_in(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The options that were set. Version 1 shows only master weights, by its entries."""
    saved = {name: value for name, (value,) in checkpoint.get("brigade", {}).items()}
    if saved.get("version", 1) > 2:
        raise _C.UsageError("a later release of brigade saved this optimizer. Upgrade to load it.")
    entries = [entry for entry in checkpoint.get("state", {}).values() if isinstance(entry, dict)]
    found = {"master_weights": True} if any(MASTER in entry for entry in entries) else {}
    return found | {name: saved[name] for name in OPTIONS if name in saved}


def _as_tensor(norm: float, parameters: list[Tensor]) -> Tensor:
    """On the first parameter's device, in fp32 unless one of them is wider."""
    wide = {torch.float64, torch.complex128} & {parameter.dtype for parameter in parameters}
    value = torch.tensor(norm, dtype=torch.float64 if wide else torch.float32, device="cpu")
    return value.to(parameters[0].device, non_blocking=True) if parameters else value
