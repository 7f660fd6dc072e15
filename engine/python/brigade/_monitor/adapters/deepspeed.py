"""DeepSpeed's optimizers. Their step clips, updates and clears the gradients, in that order."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from brigade._C import UsageError
from brigade._monitor.adapters.base import Adapter, Moments, Shard, moments_in
from brigade._monitor.adapters.step_hooks import Undo, surround


class DeepSpeedAdapter(Adapter):
    def shard(self, parameter: Any) -> Shard:
        whole = Shard(
            *self._range(parameter), tuple(getattr(parameter, "ds_shape", parameter.shape))
        )
        mpu = getattr(self.optimizer, "mpu", None)
        sliced = getattr(parameter, "tensor_model_parallel", False)
        if mpu is None or not (sliced or getattr(parameter, "model_parallel", False)):
            return whole
        from deepspeed.utils.bwc import bwc_tensor_model_parallel_rank

        return dataclasses.replace(whole, part=bwc_tensor_model_parallel_rank(mpu))

    def name(self, name: str, parameter: Any) -> str:
        if getattr(parameter, "allreduce", True):
            return name
        from deepspeed.utils import groups

        return f"ep{groups._get_expert_parallel_rank(parameter.group_name)}.{name}"

    def loss_scale(self) -> float:
        return float(getattr(self.optimizer, "loss_scale", 1))

    def handles_overflow(self) -> bool:
        return bool(getattr(self.optimizer, "dynamic_loss_scale", False))

    def attach(self, before: Callable[[], None], after: Callable[[bool], None]) -> Undo:
        # The inner optimizer steps once for each group, so its hooks would not count steps.
        optimizer = self.optimizer
        return surround(
            optimizer, "step", before, lambda _: after(not getattr(optimizer, "overflow", False))
        )

    def _inner(self) -> Any:
        return self.optimizer.optimizer

    def _range(self, parameter: Any) -> tuple[int, int]:
        return 0, parameter.numel()


class Zero0Adapter(DeepSpeedAdapter):
    """16-bit training without ZeRO. A group's master copy is one tensor, or one a parameter."""

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self._places: dict[Tensor, tuple[int, int, slice]] = {}
        flat = hasattr(optimizer, "fp32_groups_flat")
        for group, parameters in enumerate(optimizer.fp16_groups):
            start = 0
            for index, parameter in enumerate(parameters):
                at = slice(start, start := start + parameter.numel())
                self._places[parameter] = (group, 0, at) if flat else (group, index, slice(None))

    def master(self, parameter: Any) -> Tensor | None:
        if parameter not in self._places:
            return parameter
        group, index, at = self._places[parameter]
        return torch.atleast_1d(self._inner().param_groups[group]["params"][index].detach())[at]

    def moments(self, parameter: Any) -> Moments | None:
        if parameter not in self._places:
            return None
        group, index, at = self._places[parameter]
        entries = self._inner().param_groups[group]
        state = self._inner().state.get(entries["params"][index])
        return moments_in(state, entries, None if at == slice(None) else at)

    def loss_scale(self) -> float:
        if self.optimizer.custom_loss_scaler:
            return float(self.optimizer.external_loss_scale)
        return float(self._scaling().cur_scale)

    def handles_overflow(self) -> bool:
        return bool(self._scaling().dynamic_loss_scale) and self.loss_scale() > 1

    def steps_taken(self) -> int:
        return max(super().steps_taken() - 1, 0)  # it makes its state by a step with zeros

    def _scaling(self) -> Any:
        return getattr(self.optimizer, "loss_scale_config", self.optimizer)


class Zero1And2Adapter(DeepSpeedAdapter):
    """A rank has one run of each flattened group, and `_hp_mapping` is a parameter's part in it."""

    def gradient(self, parameter: Any) -> Tensor | None:
        if (mapping := getattr(parameter, "_hp_mapping", None)) is None:
            return None
        if wait := getattr(self.optimizer, "_wait_for_offload_copies", None):
            wait()
        elif mapping.use_offload and parameter.is_cuda:
            torch.cuda.synchronize(parameter.device)
        try:
            gradient = mapping.get_lp_grad_fragment(parameter._index_in_param_group)
        except ValueError:  # there has been no backward
            return None
        start, stop = self._range(parameter)
        whole = gradient.numel() == parameter.numel()
        return gradient.flatten()[start:stop] if whole else gradient

    def master(self, parameter: Any) -> Tensor | None:
        mapping = getattr(parameter, "_hp_mapping", None)
        return parameter if mapping is None else mapping.get_hp_fragment()

    def moments(self, parameter: Any) -> Moments | None:
        if (mapping := getattr(parameter, "_hp_mapping", None)) is None:
            return None
        # The mapping's own views of the state are made once, before later groups have any.
        group = self._inner().param_groups[mapping.param_group_index]
        address = mapping.hp_fragment_address
        at = slice(address.start, address.start + address.numel)
        return moments_in(self._inner().state.get(group["params"][0]), group, at)

    def _range(self, parameter: Any) -> tuple[int, int]:
        if not hasattr(parameter, "_hp_mapping"):  # it is frozen
            return 0, parameter.numel()
        if parameter._hp_mapping is None:
            return 0, 0
        address = parameter._hp_mapping.lp_fragment_address
        return address.start, address.start + address.numel


class BF16Adapter(Zero1And2Adapter):
    """BF16_Optimizer cuts its groups as ZeRO 1 does, and does not scale the loss."""

    def loss_scale(self) -> float:
        return 1.0

    def handles_overflow(self) -> bool:
        return False


class Zero3Adapter(DeepSpeedAdapter):
    """Each parameter is padded, and cut into equal shards."""

    def __init__(self, optimizer: Any) -> None:
        if optimizer.swap_optimizer:
            raise UsageError("the monitor cannot read an optimizer that is offloaded to NVMe.")
        super().__init__(optimizer)
        self._optimized = {id(p) for group in optimizer.fp16_groups for p in group}

    def gradient(self, parameter: Any) -> Tensor | None:
        if id(parameter) not in self._optimized:
            return None
        return self._trimmed(parameter, self.optimizer.get_local_fp32_grad_for_param(parameter))

    def master(self, parameter: Any) -> Tensor | None:
        if id(parameter) not in self._optimized:
            return self._trimmed(parameter, getattr(parameter, "ds_tensor", parameter))
        subgroup, at = self._place(parameter)
        return self.optimizer.fp32_partitioned_groups_flat[subgroup].detach()[at]

    def moments(self, parameter: Any) -> Moments | None:
        if id(parameter) not in self._optimized:
            return None
        subgroup, at = self._place(parameter)
        flat = self.optimizer.fp32_partitioned_groups_flat[subgroup]
        state = self._inner().state.get(flat)
        if not state and (backup := getattr(self.optimizer, "backup_optimizer", None)):
            state = backup.state.get(flat)  # the part that a partial offload leaves on the GPU
        group = self._inner().param_groups[self.optimizer.sub_group_to_group_id[subgroup]]
        return moments_in(state, group, at)

    def _range(self, parameter: Any) -> tuple[int, int]:
        if not hasattr(parameter, "ds_tensor"):
            return 0, parameter.numel()
        size = parameter.ds_tensor.ds_numel
        start = torch.distributed.get_rank(parameter.ds_process_group) * size
        return min(start, parameter.ds_numel), min(start + size, parameter.ds_numel)

    def _place(self, parameter: Any) -> tuple[int, slice]:
        subgroup, offset, _ = self.optimizer.grad_position[self.optimizer.get_param_id(parameter)]
        start, stop = self._range(parameter)
        return subgroup, slice(offset, offset + stop - start)

    def _trimmed(self, parameter: Any, shard: Tensor | None) -> Tensor | None:
        start, stop = self._range(parameter)
        return None if shard is None else shard.flatten()[: stop - start]
