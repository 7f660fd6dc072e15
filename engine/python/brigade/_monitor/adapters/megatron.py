"""Megatron-core's optimizers. Gradients are in `main_grad`, and a step has two halves."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from brigade._monitor.adapters.base import Adapter, Moments, Shard, moments_in
from brigade._monitor.adapters.step_hooks import Undo, surround


class FP32Adapter(Adapter):
    _keeps_gradients = True

    def shard(self, parameter: Any) -> Shard:
        shape = list(parameter.shape)
        if getattr(parameter, "shared", False):  # another stage has the original
            return Shard(0, 0, tuple(shape))
        rank, size = 0, 1
        if getattr(parameter, "tensor_model_parallel", False):
            rank, size = _place("expert_tensor" if _is_expert(parameter) else "tensor_model")
            shape[parameter.partition_dim] *= size
        return Shard(*self._range(parameter), tuple(shape), rank)

    def name(self, name: str, parameter: Any) -> str:
        """Each stage numbers its layers from 0, and each rank its experts."""
        rank, size = _place("expert_model")
        name = f"ep{rank}.{name}" if size > 1 and _is_expert(parameter) else name
        rank, size = _place("pipeline_model")
        return f"stage{rank}.{name}" if size > 1 else name

    def gradient(self, parameter: Any) -> Tensor | None:
        return getattr(parameter, "main_grad", parameter.grad)

    def loss_scale(self) -> float:
        scaler = getattr(self.optimizer, "grad_scaler", None)
        return 1.0 if scaler is None else float(scaler.scale)

    def handles_overflow(self) -> bool:
        least = getattr(getattr(self.optimizer, "grad_scaler", None), "min_scale", None)
        return least is not None and self.loss_scale() > float(least)

    def attach(self, before: Callable[[], None], after: Callable[[bool], None]) -> Undo:
        return _attach([self.optimizer], before, after)

    def owns(self, parameter: Any) -> bool:
        """Whether this optimizer of a chain updates it, on this rank or another."""
        return bool(self._group_of(getattr(parameter, "main_param", parameter)))

    def _inner(self) -> Any:
        return self.optimizer.optimizer

    def _range(self, parameter: Any) -> tuple[int, int]:
        return 0, parameter.numel()


class Float16Adapter(FP32Adapter):
    def master(self, parameter: Any) -> Tensor:
        return getattr(parameter, "main_param", parameter)

    def moments(self, parameter: Any) -> Moments | None:
        return self._moments_of(self.master(parameter))


class DistributedAdapter(FP32Adapter):
    """A rank has one run of each bucket, and only that run of `main_grad` is reduced."""

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        buffers = getattr(optimizer, "buffers", None) or ()
        self._owned = {id(p) for buffer in buffers for p in buffer.param_index_map}

    def owns(self, parameter: Any) -> bool:
        return id(parameter) in self._owned

    def gradient(self, parameter: Any) -> Tensor | None:
        if not self._holds(parameter):
            return None
        return parameter.main_grad.view(-1)[slice(*self._range(parameter))]

    def master(self, parameter: Any) -> Tensor | None:
        if not self._holds(parameter):
            return parameter
        return self.optimizer._get_main_param_and_optimizer_states(parameter)["param"]

    def moments(self, parameter: Any) -> Moments | None:
        if not self._holds(parameter):
            return None
        index, order = self.optimizer.model_param_group_index_map[parameter]
        group = self._inner().param_groups[index]
        return moments_in(self._state(parameter, group["params"][order]), group)

    def _state(self, parameter: Any, key: Tensor) -> dict[str, Any]:
        return self.optimizer._get_main_param_and_optimizer_states(parameter)

    def _holds(self, parameter: Any) -> bool:
        return parameter in getattr(self.optimizer, "model_param_gbuf_map", ())

    def _range(self, parameter: Any) -> tuple[int, int]:
        if not self._holds(parameter):
            return (0, 0) if parameter.requires_grad else (0, parameter.numel())
        extent = self.optimizer._get_model_param_range_map(parameter)["param"]
        return extent.start, extent.end


class SwapAdapter(DistributedAdapter):
    """Between steps the moments are in `param_to_cpu_states_map`, and the device's are freed."""

    def _state(self, parameter: Any, key: Tensor) -> dict[str, Any]:
        if key.is_cuda:  # they are on their way to the host, on a stream of their own
            torch.cuda.synchronize(key.device)
        swapped = self.optimizer.param_to_cpu_states_map
        return {**self._inner().state.get(key, {}), **swapped.get(key, swapped.get(parameter, {}))}


def distributed_adapter(optimizer: Any) -> Adapter:
    swaps = hasattr(optimizer, "param_to_cpu_states_map")
    return SwapAdapter(optimizer) if swaps else DistributedAdapter(optimizer)


class ChainedAdapter(Adapter):
    def __init__(self, optimizer: Any, children: list[Adapter]) -> None:
        super().__init__(optimizer)
        self._children = [part for child in children for part in child._parts()]
        self._owners: dict[Tensor, Adapter] = {}

    def loss_scale(self) -> float:
        return self._children[0].loss_scale()

    def handles_overflow(self) -> bool:
        return self._children[0].handles_overflow()

    def attach(self, before: Callable[[], None], after: Callable[[bool], None]) -> Undo:
        return _attach([child.optimizer for child in self._children], before, after)

    def _parts(self) -> list[Adapter]:
        return self._children

    def _owner(self, parameter: Any) -> Adapter:
        if parameter not in self._owners:
            owners = (c for c in self._children if _owns(c, parameter))
            self._owners[parameter] = next(owners, self._children[0])
        return self._owners[parameter]


def _owns(adapter: Adapter, parameter: Any) -> bool:
    if isinstance(adapter, FP32Adapter):
        return adapter.owns(parameter)
    return bool(adapter._group_of(adapter.master(parameter)))  # type: ignore[arg-type]


def _attach(
    optimizers: list[Any], before: Callable[[], None], after: Callable[[bool], None]
) -> Undo:
    """A chain never calls its optimizers' `step`, and an overflow leaves out the second half."""

    def prepared(overflow: bool) -> None:
        if overflow:
            after(False)

    undos = [surround(optimizers[0], "prepare_grads", before, prepared)]
    undos += [surround(other, "prepare_grads", lambda: None, prepared) for other in optimizers[1:]]
    undos.append(surround(optimizers[-1], "step_with_ready_grads", lambda: None, after))

    def undo() -> None:
        for each in undos:
            each()

    return undo


def _is_expert(parameter: Any) -> bool:
    return not getattr(parameter, "allreduce", True)


def _place(parallelism: str) -> tuple[int, int]:
    """This rank's index along one axis of the job, and the size of that axis."""
    state = sys.modules["megatron.core.parallel_state"]
    if not state.model_parallel_is_initialized():
        return 0, 1
    rank = getattr(state, f"get_{parallelism}_parallel_rank")()
    return rank, getattr(state, f"get_{parallelism}_parallel_world_size")()
