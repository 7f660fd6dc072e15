"""The private methods of torch's wrapper that reach into its own reducer or logger.

Frameworks call them all the same, so each one works here or is refused with a reason.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel.distributed import DistributedDataParallel as TorchDDP

from brigade import _torch
from brigade._C import UsageError
from brigade._ddp.plan import Plan
from brigade._ddp.tracker import ModuleTracker

# torch's arguments that brigade cannot honour, with the reason and the cure.
REFUSED_ARGUMENTS = {
    "mixed_precision": "it replaces the parameters' memory during a step. "
    "Use torch.autocast, and wire_dtype for 16-bit traffic",
    "delay_all_reduce_named_params": "it averages those parameters outside the reducer. "
    "Leave it out, or give them a bucket of their own with bucket_splits",
    "param_to_hook_all_reduce": "it belongs to delay_all_reduce_named_params. Leave it out",
    "skip_all_reduce_unused_params": "ranks learn what was unused only after their buckets have "
    "left. Leave it out: unused parameters are handled without it",
    "bucket_cap_mb_list": "buckets have one size limit. Give exact cuts with bucket_splits",
}


def refuse(what: str, reason: str) -> NoReturn:
    raise UsageError(f"brigade does not support {what}: {reason}.")


def _refused(what: str, reason: str | None = None) -> Callable[..., NoReturn]:
    return lambda *_, **__: refuse(what, reason or REFUSED_ARGUMENTS[what])


class Inherited(TorchDDP):
    """The base of brigade's wrapper, which makes the reducer in `_ddp_init_helper`."""

    reducer: ModuleTracker  # type: ignore[assignment]

    def _ddp_init_helper(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError

    _root_copy_hook = _module_wait_for_copy_hook = _refused("mixed_precision")
    _fire_reducer_autograd_hook = _refused("mixed_precision")
    _register_delay_all_reduce_hook = _refused("delay_all_reduce_named_params")
    _delayed_all_reduce_hook = _refused("delay_all_reduce_named_params")
    _register_accum_grad_hook = _refused(
        'optimize_ddp="python_reducer"', "it bypasses the reducer. Use the default"
    )
    _register_buffer_comm_hook = _refused(
        "_register_buffer_comm_hook",
        "not every rank need run a forward. Pass broadcast_buffers=False, and call the hook "
        "yourself",
    )
    finalize_backward = _check_manual_backward_finalization_supported = _refused(
        "manual backward finalization", "a round closes as backward ends. Leave it off"
    )
    _match_all_reduce_for_bwd_pass = _match_unused_params_allreduce = _refused(
        "the join hook of torch's wrapper", "it answers torch's buckets. Use this one's join_hook()"
    )
    _set_sparse_metadata = _refused(
        "_set_sparse_metadata", "sparse gradients are averaged by their own indices. Leave it out"
    )

    def _setup_in_backward_optimizers(self) -> None:
        if any(hasattr(p, _torch.IN_BACKWARD_OPTIMIZERS) for p in self._module_parameters):
            refuse(
                "_apply_optimizer_in_backward",
                "it would step before the gradients are averaged. Step after backward",
            )

    def _register_builtin_comm_hook(self, comm_hook_type: dist.BuiltinCommHookType) -> None:
        plain = comm_hook_type == dist.BuiltinCommHookType.ALLREDUCE
        hook = default_hooks.allreduce_hook if plain else default_hooks.fp16_compress_hook
        # None stands for the default group, which unlike that group can be copied.
        group = None if self.process_group is dist.group.WORLD else self.process_group
        self.register_comm_hook(group, hook)

    def _set_static_graph(self) -> None:
        self.static_graph = True
        self._static_graph_delay_allreduce_enqueued = True

    def _update_process_group(self, new_process_group: dist.ProcessGroup) -> None:
        if isinstance(new_process_group, dist.ProcessGroup):
            self.process_group = new_process_group
            earlier = self.reducer
            self._ddp_init_helper()
            self.reducer.averages = earlier.averages
            self.reducer.share_buffers(earlier)

    def _remove_autograd_hooks(self) -> None:
        """As in torch, each rank keeps its own gradients from now on."""
        earlier = self.reducer
        earlier.native.drop_keep_alive()
        self._ddp_init_helper()
        self.reducer.share_buffers(earlier)
        self.reducer.averages = False

    def _check_reducer_finalized(self) -> None:
        """The reducer always is finalized: a round ends with its backward, even one that raises."""

    def _set_ddp_runtime_logging_sample_rate(self, sample_rate: int) -> None:
        """Any rate is met, as the logging data is that of the latest step."""
        if sample_rate < 1:
            raise ValueError("DDP runtime logging sample rate should be equal or greater than 1")

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        plan = self.reducer.native.plan()
        return {
            "module_name": type(self.module).__name__,
            "backend_name": str(dist.get_backend(self.process_group)),
            "rank": self.process_group.rank(),
            "world_size": self.process_group.size(),
            "bucket_cap_bytes": self.bucket_bytes_cap,
            "iteration": self.reducer.native.rounds,
            "num_buckets_reduced": len(Plan(plan).buckets) if plan else 0,
        }
