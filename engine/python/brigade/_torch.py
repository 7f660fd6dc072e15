"""All of torch's private Python API that brigade uses, under plain names.

torch may change any of it without notice, so after an upgrade this is the file to mend. The
wrapper also overrides private methods of the class that it derives from: see _ddp/inherited.py.
engine/torch/internals.h is the same for C++.
"""

import importlib
import traceback
from datetime import timedelta
from operator import attrgetter
from typing import Any

import torch
from torch._C import _distributed_c10d, _functorch, _ImperativeEngine
from torch.distributed import distributed_c10d as c10d
from torch.distributed.algorithms.join import Join
from torch.distributed.utils import _to_kwargs
from torch.jit import _recursive
from torch.nn.parallel.distributed import _find_tensors
from torch.nn.utils import clip_grad
from torch.optim._muon import muon as muon
from torch.utils import _pytree


def _under_decorators(module: Any, name: str) -> tuple[Any, str]:
    """Where the innermost decorator of a function keeps the function that it calls.

    A wrapper there also sees calls through a name that the script imported earlier. If another
    library has hidden torch's decorators, the result is the module's attribute.
    """
    place, function = (module, name), getattr(module, name)
    while (inner := getattr(function, "__wrapped__", None)) is not None:
        for cell in getattr(function, "__closure__", None) or ():
            if cell.cell_contents is inner:
                place = cell, "cell_contents"
        function = inner
    return place


# What _patches.py replaces for a while: the owner, and the attribute's name.
INIT_PROCESS_GROUP = _under_decorators(c10d, "init_process_group")
AUTOGRAD_ENGINE = torch.autograd.Variable, "_execution_engine"
COLLECT_ALL = torch._C, "_collect_all"
ABORT_GROUP = c10d, "_abort_process_group"
EXTEND_TIMEOUTS = c10d, "_add_ephemeral_timeout_for_all_pgs"
SET_TIMEOUT = c10d, "_set_pg_timeout"
MAKE_GROUP = c10d, "_new_process_group_helper"
OPEN_STORE = importlib.import_module("torch.distributed.rendezvous"), "_create_c10d_store"
CREATE_SCRIPT_MODULE = _recursive, "create_script_module"
COUNT_ACTIVE_RANKS = Join, "_get_num_nonjoined_procs"  # only a rank that has run out calls it
CLIPPERS = [_under_decorators(clip_grad, f) for f in ("_clip_grads_with_norm_", "clip_grad_value_")]

# torch.compiler.disable, but it imports the compiler only at the function's first call.
not_compiled = torch._disable_dynamo

# Autograd. Nodes are numbered as they are made, and a backward's id is negative outside any.
AutogradEngine = _ImperativeEngine
next_node_number = torch.autograd._get_sequence_nr
node_number = attrgetter("_sequence_nr")
backward_id = torch._C._current_graph_task_id
running_node = torch._C._current_autograd_node

# Tensors.
base_of = attrgetter("_base")
version_of = attrgetter("_version")
backward_hooks = attrgetter("_backward_hooks")
find_tensors = _find_tensors
tree_leaves = _pytree.tree_leaves
move_inputs = _to_kwargs
no_subclass_functions = torch._C.DisableTorchFunctionSubclass
transforms_are_active = torch._C._are_functorch_transforms_active
transformed_tensor_tests = (
    _functorch.is_functorch_wrapped_tensor,
    _functorch.is_legacy_batchedtensor,
)

# Modules: their own dictionaries, and attributes that only some have.
own_parameters = attrgetter("_parameters")
children = attrgetter("_modules")
forward_pre_hooks = attrgetter("_forward_pre_hooks")
forward_hooks = attrgetter("_forward_hooks")
comm_hooks = attrgetter("_comm_hooks")
has_joined = attrgetter("_join_config.enable")
joinables = attrgetter("_joinables")  # of a Join, as are the next two
join_hooks = attrgetter("_join_hooks")
ends_with_first_rank = attrgetter("_throw_on_early_termination")
COMPILED = "_orig_mod"
IGNORED = "_ddp_params_and_buffers_to_ignore"
FSDP_STATE = "_get_fsdp_state"
FSDP1_MARKS = "_fsdp_flattened", "_is_flat_param"
LOCALIZED_DTENSOR = "_st_info"
LOCAL_TENSOR = "_local_tensor"
IN_BACKWARD_OPTIMIZERS = "_in_backward_optimizers"
EXPORTING_FLAG = "_is_exporting_flag"

# Optimizers, a GradScaler, and a ZeroRedundancyOptimizer.
step_pre_hooks = attrgetter("_optimizer_step_pre_hooks")
UNSCALES = "_step_supports_amp_scaling"
loss_scale = attrgetter("_scale")  # a tensor, from the first scale() on
scaler_states = attrgetter("_per_optimizer_states")
overlaps_with_ddp = attrgetter("_overlap_with_ddp")
parameter_ranks = attrgetter("_param_to_rank")
fused_adam, fused_adamw, fused_sgd = torch._fused_adam_, torch._fused_adamw_, torch._fused_sgd_
add_to_each = torch._foreach_add_

# Process groups.
Backend = _distributed_c10d.Backend
timeout_of = attrgetter("_timeout")  # a backend's options
NAME_METHODS = "name", "_get_backend_name"  # a group's, which both name its backend
store_of = c10d._get_process_group_store
device_for_objects = c10d._get_object_coll_device
wrap_for_debugging = c10d._create_process_group_wrapper


def without_hooks(step: Any) -> Any:
    """An optimizer's class gets its hooks around `step` when its first instance is made."""
    return step.__wrapped__ if getattr(step, "hooked", False) else step


def stepping_optimizers() -> list[Any]:
    """The optimizer of each call of `step` that this thread is in, the innermost first.

    Only the stack shows this. torch runs no hook when a step raises, and a learning-rate scheduler
    calls the `step` that it found at its construction, which goes around any later wrapper.
    """
    hooked = torch.optim.Optimizer.profile_hook_step(print).__code__
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is hooked)
    return [frame.f_locals.get("self") for frame in frames]


def process_groups() -> list[Any]:
    """The groups that have not been destroyed."""
    return list(c10d._world.pg_map)


def backends_by_device(name: str) -> dict[str, Any]:
    """What a name such as "gloo", "cpu:gloo,cuda:nccl" or "undefined" stands for."""
    return c10d.BackendConfig(c10d.Backend(name)).get_device_backend_map()


def set_backend_name(group: Any, name: str) -> None:
    """What `get_backend` and `get_backend_config` answer."""
    c10d._world.pg_map[group] = name, c10d._world.pg_map[group][1]
    c10d._world.pg_backend_config[group] = str(c10d.BackendConfig(c10d.Backend(name)))


def set_ranks(group: Any, ranks: list[int]) -> None:
    """What `get_process_group_ranks` and `get_group_rank` answer."""
    c10d._world.pg_group_ranks[group] = {rank: place for place, rank in enumerate(ranks)}


def backends_of(group: Any) -> dict[torch.device, Any]:
    """The group's backends, without the wrapper of TORCH_DISTRIBUTED_DEBUG=DETAIL."""
    backends = {device: group._get_backend(device) for device in group._device_types}
    return {device: getattr(one, "wrapped_pg", one) for device, one in backends.items()}


def collectives_of(backend: Any) -> int:
    """How many the backend has started. A backend that does not count raises a RuntimeError."""
    return int(backend._get_sequence_number_for_group())


def choose_gpu(index: int) -> None:
    """Unlike `set_device`, it makes no context there until the GPU is used."""
    torch.cuda._maybe_exchange_device(index)


def users_of_storage(tensor: torch.Tensor) -> int:
    """How many tensors share this tensor's memory, itself included."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) - 1


def set_timeout(timeout: timedelta, group: Any) -> None:
    getattr(*SET_TIMEOUT)(timeout, group)
