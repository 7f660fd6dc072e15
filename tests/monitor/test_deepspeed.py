"""The real DeepSpeed, training on the brigade backend."""

import logging
import math
import os

import pytest
import torch
import torch.distributed as dist
from support import monitoring
from support.monitoring import STATE_KINDS, Known, logged

import brigade

BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 6, "hysteresis": 1}}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}

# The class of the optimizer, the ZeRO options, and the others.
SETUPS = {
    "bf16": ("BF16_Optimizer", {"stage": 1}, BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}),
    "0 fp16": ("FP16_UnfusedOptimizer", {"stage": 0}, FP16),
    "1": ("DeepSpeedZeroOptimizer", {"stage": 1}, {"gradient_clipping": 1}),
    "1 offload": ("DeepSpeedZeroOptimizer", {"stage": 1} | OFFLOAD, BF16),
    "2 fp16": ("DeepSpeedZeroOptimizer", {"stage": 2}, FP16),
    "2 offload": ("DeepSpeedZeroOptimizer", {"stage": 2} | OFFLOAD, FP16),
    "3": ("DeepSpeedZeroOptimizer_Stage3", {"stage": 3}, {"gradient_clipping": 1}),
    "3 fp16": ("DeepSpeedZeroOptimizer_Stage3", {"stage": 3, "sub_group_size": 100}, FP16),
    "3 offload": ("DeepSpeedZeroOptimizer_Stage3", {"stage": 3} | OFFLOAD, BF16),
}
CASES = [(setup, size) for setup in SETUPS for size in (2, 3)]


def prepare():
    import deepspeed
    from deepspeed.accelerator import get_accelerator

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would compile for minutes
    type(get_accelerator()).is_fp16_supported = lambda _: True  # torch has it on every CPU


def build(setup):
    import deepspeed

    _, zero, others = SETUPS[setup]
    os.environ["LOCAL_RANK"] = os.environ["RANK"]
    model = Known()
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": zero | {"reduce_bucket_size": 500, "allgather_bucket_size": 5000},
        "zero_force_ds_cpu_optimizer": False,
        "gradient_clipping": 0,
    }
    engine, optimizer, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(model.groups()), config=config | others
    )

    def train(step, poison=None):
        # Without ZeRO, DeepSpeed 0.20.3 divides by the loss scale but never multiplies by it.
        scale = optimizer.loss_scale if zero["stage"] == 0 else 1
        engine.backward(engine(step, poison) * scale)
        engine.step()

    return engine, optimizer, train


def weights_of(engine):
    from deepspeed.utils import safe_get_full_fp32_param

    copies = [(safe_get_full_fp32_param(p), p) for p in engine.module.parameters()]
    return [(p if master is None else master).detach().clone() for master, p in copies]


def work(setup, folder):
    kind, _, others = SETUPS[setup]
    engine, optimizer, train = build(setup)
    assert dist.get_backend() == "brigade"
    alerts = []
    options = {"watch": ["grad", *STATE_KINDS], "on_alert": alerts.append, "on_nonfinite": "raise"}
    with logged(logging.INFO) as lines:
        monitor = brigade.Monitor(engine, optimizer, out=folder, **options)
        # That class takes one step with zeros as it starts.
        clip, head_start = others.get("gradient_clipping"), int(kind == "FP16_UnfusedOptimizer")
        monitoring.expect_training(monitor, train, folder, clip, head_start=head_start)
    assert len(lines) == (dist.get_rank() == 0) and all(line.startswith(kind) for line in lines)

    weights = weights_of(engine)
    twin, _, train_twin = build(setup)
    for step in (1, 2, 3):
        train_twin(step)
    assert all(map(torch.equal, weights, weights_of(twin)))

    poison = {"a": math.inf, "c": math.inf} if dist.get_rank() == 1 else None
    if "fp16" in others:
        train(4, poison)
        assert engine.skipped_steps == 1 and alerts == [] and monitor.latest()[0].step == 3
        train(5)
        assert monitor.latest()[0].step == 4
        monitoring.expect_records(
            monitor.latest(), {"grad": monitoring.Reference().step(5)["grad"]}
        )
    else:
        with pytest.raises(brigade.NonFiniteError, match=r"step 4: rank 1 produced .* c\.weight"):
            train(4, poison)
        assert all(map(torch.equal, weights, weights_of(engine)))


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    jobs = {(s, size): (work, size, s, tmp_path_factory.mktemp("run")) for s, size in CASES}
    return monitoring.after_importing(["deepspeed"], jobs, prepare, {"DS_ACCELERATOR": "cpu"})


@pytest.mark.parametrize(("setup", "size"), CASES)
def test_figures_weights_and_alerts(failures, setup, size):
    monitoring.passes(failures[setup, size])
