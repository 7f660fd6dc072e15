"""torch's optimizers, on plain parameters and on the DTensors of FSDP2."""

from typing import Any

from torch import Tensor, nn

from brigade import _torch
from brigade._C import UsageError
from brigade._monitor.adapters.base import Adapter, Shard
from brigade._monitor.tensors import local


class TorchAdapter(Adapter):
    _final_after_backward = True
    _keeps_gradients = True

    def shard(self, parameter: Any) -> Shard:
        if any(getattr(parameter, mark, False) for mark in _torch.FSDP1_MARKS):
            raise UsageError("the monitor cannot read FSDP1's flat parameters. Use fully_shard.")
        if hasattr(parameter, "ds_id"):
            raise UsageError("the monitor needs the optimizer that deepspeed.initialize returned.")
        if not hasattr(parameter, "placements"):
            return super().shard(parameter)
        places = zip(parameter.device_mesh.get_coordinate(), parameter.placements, strict=True)
        part = tuple(index for index, placement in places if not placement.is_replicate())
        return Shard(0, local(parameter).numel(), tuple(parameter.shape), part)

    def gradient(self, parameter: Any) -> Tensor | None:
        gradient = parameter.grad
        if hasattr(gradient, "placements") and gradient.placements != parameter.placements:
            return gradient.redistribute(placements=parameter.placements)
        return gradient


class ZeroRedundancyAdapter(TorchAdapter):
    """Every rank has whole gradients and parameters, and one of them has each one's state."""

    def __init__(self, optimizer: Any) -> None:
        if _torch.overlaps_with_ddp(optimizer):
            raise UsageError(
                "with overlap_with_ddp=True, ZeroRedundancyOptimizer has no step to monitor. "
                "Give the monitor the model alone."
            )
        super().__init__(optimizer)

    def shard(self, parameter: nn.Parameter) -> Shard:
        has_state = _torch.parameter_ranks(self.optimizer).get(parameter) == self.optimizer.rank
        return Shard(0, parameter.numel(), tuple(parameter.shape), has_state=has_state)

    def _inner(self) -> Any:
        return self.optimizer.optim
