"""What is particular to each optimizer."""

from typing import Any

import torch
from torch import Tensor

from brigade import _C, _torch
from brigade._optim.base import Sharded
from brigade._optim.entries import Keys


class Adam(Sharded, torch.optim.Adam):
    """torch's Adam, with `max_grad_norm` and `master_weights`."""

    _keys = Keys("step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")

    def _hyperparameters(self, group: dict[str, Any]) -> dict[str, Any]:
        beta1, beta2 = map(float, group["betas"])
        return {
            **_numbers(group, "lr", "weight_decay", "eps"),
            "beta1": beta1,
            "beta2": beta2,
            **_flags(group, "amsgrad", "maximize", "decoupled_weight_decay"),
        }

    def _for_kernel(self, values: dict[str, Any]) -> _C.Hyperparameters:
        values = dict(values)
        decoupled = values.pop("decoupled_weight_decay")
        return _C.Hyperparameters(_C.Algorithm.adamw if decoupled else _C.Algorithm.adam, **values)

    def _check_gradient(self, parameter: Tensor, is_sparse: bool) -> None:
        if is_sparse:
            raise _C.UsageError("Adam does not support sparse gradients. Use torch's SparseAdam.")


class AdamW(Adam, torch.optim.AdamW):
    """torch's AdamW, with `max_grad_norm` and `master_weights`."""


class SGD(Sharded, torch.optim.SGD):
    """torch's SGD, with `max_grad_norm` and `master_weights`."""

    _keys = Keys(None, "momentum_buffer")

    def _hyperparameters(self, group: dict[str, Any]) -> dict[str, Any]:
        numbers = _numbers(group, "lr", "weight_decay", "momentum", "dampening")
        return numbers | _flags(group, "nesterov", "maximize")

    def _for_kernel(self, values: dict[str, Any]) -> _C.Hyperparameters:
        return _C.Hyperparameters(_C.Algorithm.sgd, **values)


class Muon(Sharded, torch.optim.Muon):
    """torch's Muon, with `max_grad_norm` and `master_weights`. Each rank takes whole matrices."""

    _keys = Keys(None, "momentum_buffer")

    def _hyperparameters(self, group: dict[str, Any]) -> dict[str, Any]:
        return {
            **_numbers(group, "lr", "weight_decay", "momentum", "eps"),
            **_flags(group, "nesterov"),
            "ns_coefficients": tuple(map(float, group["ns_coefficients"])),
            "ns_steps": int(group["ns_steps"]),
            "adjust_lr_fn": group["adjust_lr_fn"],
        }

    def _for_kernel(self, values: dict[str, Any]) -> _C.Hyperparameters:
        if len(values["ns_coefficients"]) != 3 or values["ns_steps"] >= 100:
            raise _C.UsageError("Muon takes three ns_coefficients, and fewer than 100 ns_steps.")
        used = {name: values[name] for name in ("lr", "weight_decay", "momentum")}
        return _C.Hyperparameters(_C.Algorithm.sgd, **used)

    def _check_gradient(self, parameter: Tensor, is_sparse: bool) -> None:
        if is_sparse or parameter.is_complex() or parameter.dim() != 2:
            raise _C.UsageError(
                "Muon takes only real matrices with dense gradients, and was given a "
                f"{parameter.dtype} parameter of shape {list(parameter.shape)} with a "
                f"{'sparse' if is_sparse else 'dense'} one."
            )

    def _custom(self, group: int, gradient: Tensor, factor: float, momentum: Tensor) -> Tensor:  # type: ignore[override]
        """Returns the change, and writes nothing, since a signal handler may run at any line."""
        gradient, change = gradient.to(momentum.dtype), torch.zeros_like(momentum)
        _torch.muon(
            [change],
            [gradient if factor == 1 else gradient * factor],
            [momentum.clone()],
            has_complex=False,
            **self._hyperparameters(self.param_groups[group]),
        )
        return change


def _numbers(group: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: float(group[name]) for name in names}


def _flags(group: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: bool(group[name]) for name in names}


for _class in Adam, AdamW, SGD, Muon:
    _class.__module__ = "brigade.optim"  # pickles name it by this
