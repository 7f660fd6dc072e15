"""Megatron-core's own wrapper and optimizers, on CPUs. Only the swap variant is a stand-in."""

import logging
import math

import pytest
import torch
import torch.distributed as dist
from support import monitoring
from support.monitoring import STATE_KINDS, Known, logged
from torch import nn

import brigade

pytestmark = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="megatron-core 0.16 does not import with this torch"
)

# The type of the model, and the kind of optimizer for each group of parameters or for all.
SETUPS = {
    "fp32": (torch.float32, ["fp32"]),
    "fp16": (torch.float16, ["float16"]),
    "bf16": (torch.bfloat16, ["float16"]),
    "distributed fp32": (torch.float32, ["distributed"]),
    "distributed fp16": (torch.float16, ["distributed"]),
    "swap": (torch.bfloat16, ["swap"]),
    "chained fp32": (torch.float32, ["fp32", "distributed"]),
    "chained fp16": (torch.float16, ["swap", "float16"]),
}
CASES = [(setup, size) for setup in SETUPS for size in (2, 3)]


def pretend_the_cpu_is_cuda():
    def on_cpu(make):
        return lambda *args, **kwargs: make(
            *args, **kwargs | ({"device": "cpu"} if kwargs.get("device") == "cuda" else {})
        )

    torch.tensor, torch.zeros = on_cpu(torch.tensor), on_cpu(torch.zeros)
    torch.cuda.current_device = lambda: "cpu"
    name_of = torch.Tensor.type
    torch.Tensor.type = lambda self, *args: (
        name_of(self, *args) if args else name_of(self).replace("torch.", "torch.cuda.")
    )


def swapping(base):
    class SwapDistributedOptimizer(base):
        """Between steps its moments are copies in a map, and the optimizer's have no memory."""

        def __init__(self, *args):
            super().__init__(*args)
            self.param_to_cpu_states_map = {}

        def step_with_ready_grads(self):
            for param, swapped in self.param_to_cpu_states_map.items():
                for key, copy in swapped.items():
                    self.optimizer.state[param][key].untyped_storage().resize_(copy.nbytes)
                    self.optimizer.state[param][key].copy_(copy)
            success = super().step_with_ready_grads()
            for param, state in self.optimizer.state.items():
                keys = ("exp_avg", "exp_avg_sq")
                self.param_to_cpu_states_map[param] = {key: state[key].clone() for key in keys}
                for key in keys:
                    state[key].untyped_storage().resize_(0)
            return success

    return SwapDistributedOptimizer


def wrap(module, groups, kind, config):
    from megatron.core import parallel_state
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import distrib_optimizer, grad_scaler, optimizer
    from megatron.core.transformer import TransformerConfig

    sharded = kind in ("distributed", "swap")
    chunk = DistributedDataParallel(
        TransformerConfig(num_layers=1, num_attention_heads=1),
        DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=sharded),
        module,
    )
    scaler = grad_scaler.DynamicGradScaler(64, 1, 2, 0.5, 2, 1) if config.fp16 else None
    adam = torch.optim.AdamW(groups)
    if sharded:
        base = distrib_optimizer.DistributedOptimizer
        group = parallel_state.get_data_parallel_group()
        arguments = ([chunk], {0: chunk.buffers}, group, None, 0, 0)
        made = (swapping(base) if kind == "swap" else base)(adam, config, scaler, None, *arguments)
        made.grad_stats_parallel_group = group
    elif kind == "float16":
        made = optimizer.Float16OptimizerWithFloat16Params(adam, config, scaler, None)
    else:
        made = optimizer.FP32Optimizer(adam, config, None)
    return chunk, made


def build(setup):
    from megatron.core.optimizer import ChainedOptimizer, OptimizerConfig

    dtype, kinds = SETUPS[setup]
    config = OptimizerConfig(lr=1, fp16=dtype == torch.float16, bf16=dtype == torch.bfloat16)
    model = Known().to(dtype)
    if len(kinds) == 1:
        model, optimizer = wrap(model, model.groups(), kinds[0], config)
        chunks = [model]
    else:
        pairs = [
            wrap(nn.ParameterList(group["params"]), [group], kind, config)
            for group, kind in zip(model.groups(), kinds, strict=True)
        ]
        chunks, optimizer = [chunk for chunk, _ in pairs], ChainedOptimizer([o for _, o in pairs])

    def train(step, poison=None):
        for chunk in chunks:
            chunk.zero_grad_buffer()
        optimizer.zero_grad()
        optimizer.scale_loss(model(step, poison)).backward()
        for chunk in chunks:
            chunk.finish_grad_sync()
        return optimizer.step()[0]

    return model, optimizer, train


def work(setup, folder):
    from megatron.core import parallel_state

    parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
    model, optimizer, train = build(setup)
    alerts = []
    options = {"watch": ["grad", *STATE_KINDS], "on_alert": alerts.append, "on_nonfinite": "raise"}
    with logged(logging.INFO) as lines:
        monitor = brigade.Monitor(model, optimizer, out=folder, **options)
        monitoring.expect_training(monitor, train, folder, clip=1)
    assert len(lines) == (dist.get_rank() == 0)
    assert all(line.startswith(type(optimizer).__name__) for line in lines)

    twin, _, train_twin = build(setup)
    for step in (1, 2, 3):
        train_twin(step)
    poison = {"a": math.inf, "c": math.inf} if dist.get_rank() == 1 else None
    if SETUPS[setup][0] == torch.float16:
        assert not train(4, poison)
        assert alerts == [] and monitor.latest()[0].step == 3
    else:
        with pytest.raises(brigade.NonFiniteError, match=r"step 4: rank 1 produced .* c\.weight"):
            train(4, poison)
    assert all(map(torch.equal, model.parameters(), twin.parameters()))


def model_parallel():
    """Two stages, each cut in two. Each has a sliced weight and a whole bias of the same names."""
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.optimizer import FP32Optimizer, OptimizerConfig

    parallel_state.initialize_model_parallel(2, 2, create_gloo_process_groups=False)
    stage = parallel_state.get_pipeline_model_parallel_rank()
    weights, biases = torch.randn(2, 6, 5), torch.randn(2, 3)
    model = nn.Linear(5, 3)
    tensor_parallel.set_tensor_model_parallel_attributes(model.weight, True, 0, 1)
    model.weight.main_grad = weights[stage].chunk(2)[
        parallel_state.get_tensor_model_parallel_rank()
    ]
    model.bias.main_grad = biases[stage]
    adam = torch.optim.AdamW(model.parameters())
    optimizer = FP32Optimizer(adam, OptimizerConfig(lr=1, clip_grad=0), None)
    monitor = brigade.Monitor([model], optimizer)
    optimizer.step()
    expected = {f"stage{s}.weight": weights[s] for s in (0, 1)}
    expected |= {f"stage{s}.bias": biases[s] for s in (0, 1)}
    monitoring.expect_records(monitor.latest(), {"grad": expected})


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    jobs = {(s, size): (work, size, s, tmp_path_factory.mktemp("run")) for s, size in CASES}
    jobs["model parallel"] = (model_parallel, 4)
    return monitoring.after_importing(
        ["megatron.core.distributed", "megatron.core.optimizer"], jobs, pretend_the_cpu_is_cuda
    )


@pytest.mark.parametrize(("setup", "size"), CASES)
def test_figures_weights_and_alerts(failures, setup, size):
    monitoring.passes(failures[setup, size])


def test_tensor_slices_are_merged_and_stages_kept_apart(failures):
    monitoring.passes(failures["model parallel"])
