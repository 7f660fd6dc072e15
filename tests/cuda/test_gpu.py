"""The wrapper on GPUs. Where there is only one, the ranks share it."""

import gc
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import gpus, ranks, simulation
from support.gpus import GPU, assert_trains_like_stock, batch, delay, on_gpus, train
from support.oracle import Net, check_rule_one
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel as StockDDP
from torch.utils.checkpoint import checkpoint

import brigade

pytestmark = gpus.MARKS


@pytest.mark.parametrize(("size", "backend"), [(1, "brigade"), (2, "brigade"), (2, "nccl")])
def test_weights_match_stock_ddp_on_nccl(size, backend):
    on_gpus(lambda: assert_trains_like_stock(Net().to(GPU), batch), size, backend=backend)


def test_a_communication_hook_matches_stock_ddp():
    on_gpus(lambda: assert_trains_like_stock(Net().to(GPU), batch, default_hooks.allreduce_hook))


def skipping_layers(wrap, rank):
    model = wrap(Net().to(GPU), bucket_tensors=2)
    for step, paths in enumerate([("abcd", "abcd"), ("ad", "bcd"), ("dcba", "ab")]):
        model.zero_grad()
        model(batch(step, rank), paths[rank]).sum().backward()
        yield model.module


def accumulating(wrap, rank):
    model = wrap(Net().to(GPU), bucket_tensors=3)
    for step in range(4):
        if step != 2:
            model.zero_grad(set_to_none=step % 2 == 0)
        with model.no_sync():
            model(batch(step, rank, 0)).sum().backward()
        model(batch(step, rank, 1)).sum().backward()
        yield model.module


def arriving_late(wrap, rank):
    def twice(net, x):
        for _ in range(2):
            x = checkpoint(net.a, x, use_reentrant=True)
        return net.b(x)

    model = wrap(Net().to(GPU), bucket_tensors=1)
    for step, path in enumerate(["abcd", "abcd", twice]):
        model.zero_grad()
        model(batch(step, rank).requires_grad_(), path).sum().backward()
        yield model.module


def two_models(wrap, rank):
    both = nn.ModuleList([Net().to(GPU), Net().to(GPU)])
    first, second = (wrap(net, bucket_tensors=2) for net in both)
    for step in range(3):
        both.zero_grad()
        second(first(batch(step, rank)), "ab" if rank else "abcd").sum().backward()
        yield both


def on_a_slow_side_stream(wrap, rank):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        model = wrap(Net().to(GPU), bucket_tensors=2)
    for step in range(3):
        with torch.cuda.stream(side):
            model.zero_grad()
            loss = model(batch(step, rank)).sum()
            delay()
            loss.backward()
            for _ in range(20):  # takes whatever memory the swap has freed
                torch.full((6, 6), torch.nan, dtype=torch.float64, device=GPU)
        torch.cuda.current_stream().wait_stream(side)
        yield model.module
        side.wait_stream(torch.cuda.current_stream())


def in_a_cuda_graph(wrap, rank):
    """The graph owns the gradients' memory, and writes to it at each replay."""
    net = Net().to(GPU)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        model = wrap(net, bucket_tensors=2)
    torch.cuda.current_stream().wait_stream(side)
    torch.cuda.make_graphed_callables(net, (batch(0),))
    for step in range(3):
        model.zero_grad()
        model(batch(step, rank)).sum().backward()
        yield net


def compiled_into_cuda_graphs(wrap, rank, **options):
    net = Net().to(GPU)
    model = wrap(net, bucket_tensors=2)
    if isinstance(model, StockDDP):
        model = torch.compile(model, **options or {"mode": "reduce-overhead"})
    for step in range(4):
        model.zero_grad()
        model(batch(step, rank)).sum().backward()
        yield net


def in_cuda_graph_trees(wrap, rank):
    """The same with ATen's own kernels, and so without Triton."""
    return compiled_into_cuda_graphs(wrap, rank, backend="cudagraphs")


@pytest.mark.parametrize(
    "script",
    [
        skipping_layers,
        accumulating,
        arriving_late,
        two_models,
        on_a_slow_side_stream,
        in_a_cuda_graph,
        pytest.param(compiled_into_cuda_graphs, marks=simulation.only_real),
        in_cuda_graph_trees,
    ],
)
def test_gradients_are_the_mean(script):
    on_gpus(lambda: check_rule_one(script))


@pytest.mark.parametrize(
    ("dtype", "values", "accumulate", "mean"),
    [
        (torch.float16, [40000, 40000], "native", 40000),
        (torch.float16, [2**-24, 2**-24], "fp32", 2**-24),
        (torch.bfloat16, [256, 1, 1, 0], "fp32", 64.5),
    ],
)
def test_a_16_bit_mean_loses_nothing_on_the_way(dtype, values, accumulate, mean):
    def rank():
        layer = nn.Linear(1001, 1, bias=False, dtype=dtype, device=GPU)
        model = brigade.DistributedDataParallel(layer, accumulate=accumulate)
        model(torch.full((1001,), values[dist.get_rank()], dtype=dtype, device=GPU)).backward()
        return layer.weight.grad.unique().tolist()

    assert on_gpus(rank, len(values)) == [[mean]] * len(values)


def test_mixed_precision_and_channels_last_match_stock_ddp():
    def weights(wrap):
        torch.manual_seed(0)
        layers = nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3)
        model = wrap(nn.Sequential(*layers).to(GPU, memory_format=torch.channels_last))
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        scaler = torch.amp.GradScaler(init_scale=2.0**22)
        for step in range(12):
            optimizer.zero_grad()
            with torch.autocast(GPU):
                images = batch(step, dist.get_rank(), shape=(2, 8, 9, 9), dtype=torch.float32)
                loss = model(images).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert 2.0**10 < scaler.get_scale() < 2.0**22  # some steps overflowed, and some did not
        return model.state_dict()

    def rank():
        torch.use_deterministic_algorithms(True)
        torch.testing.assert_close(weights(brigade.DistributedDataParallel), weights(StockDDP))

    on_gpus(rank)


@pytest.mark.parametrize("side_stream", [False, True])
def test_a_failed_backward_is_over_before_the_script_clears_the_gradients(side_stream):
    def fail(_):
        raise ZeroDivisionError

    def rank():
        if side_stream:
            torch.cuda.set_stream(torch.cuda.Stream())
        net = Net().to(GPU)
        model = brigade.DistributedDataParallel(net, bucket_tensors=2)
        for step in range(20):
            model(batch(step)).sum().backward()
            x = batch(step).requires_grad_()
            x.register_hook(fail)
            loss = model(x).sum()
            time.sleep(0.02 * dist.get_rank())  # rank 0's round stays open meanwhile
            with pytest.raises(ZeroDivisionError):
                loss.backward()
            model.zero_grad(set_to_none=False)
            dist.barrier()
            time.sleep(0.01)
            assert not any(p.grad.any() for p in net.parameters())

    on_gpus(rank)


def test_a_rank_that_drops_its_wrapper_first_still_delivers():
    def rank():
        for _ in range(5):
            layer = nn.Linear(1024, 1024, device=GPU)
            nn.init.constant_(layer.weight, dist.get_rank() + 1)
            brigade.DistributedDataParallel(layer)  # rank 0 only sends
            gc.collect()
            assert layer.weight.eq(1).all()

    on_gpus(rank)


def test_kept_gradients_never_change():
    def rank():
        model = brigade.DistributedDataParallel(Net().to(GPU))
        kept = []
        for step in range(4):
            model.zero_grad()
            model(batch(step, dist.get_rank())).sum().backward()
            kept.append((model.module.a.weight.grad, model.module.a.weight.grad.clone()))
        assert all(torch.equal(*pair) for pair in kept)

    on_gpus(rank)


def test_backward_returns_before_the_gpu_has_run_it():
    def rank():
        model = brigade.DistributedDataParallel(Net().to(GPU), bucket_tensors=2)
        train(model, 3, batch)
        model.zero_grad()
        loss = model(batch(0)).sum()
        for _ in range(20):
            delay()
        before_backward = torch.cuda.Event()
        before_backward.record()
        loss.backward()
        assert not before_backward.query()
        torch.cuda.synchronize()

    on_gpus(rank)


def test_the_swap_gives_gradient_memory_back_to_torch():
    def rank():
        layer = nn.Linear(2048, 2048, device=GPU)
        model = brigade.DistributedDataParallel(layer)
        x = torch.ones(1, 2048, device=GPU)
        model(x).sum().backward()  # cuBLAS takes its workspace
        model.zero_grad()
        before = torch.cuda.memory_allocated()
        model(x).sum().backward()
        assert torch.cuda.memory_allocated() - before < layer.weight.nbytes / 10
        assert layer.weight.grad.eq(1).all()

    on_gpus(rank)


def test_ranks_on_one_card_are_refused():
    def rank():
        with pytest.raises(
            brigade.UsageError, match="rank 0 and rank 1 are on the same card, GPU-"
        ):
            brigade.DistributedDataParallel(Net().to("cuda:0"))

    ranks.run(rank, 2)


def test_a_peer_that_never_arrives_leaves_the_gpu_usable():
    def rank():
        model = brigade.DistributedDataParallel(Net().to(GPU), bucket_tensors=2)
        train(model, 2, batch)
        if dist.get_rank() == 1:
            return time.sleep(12)
        with pytest.raises(brigade.TimeoutError, match="rank 1 did not arrive"):
            train(model, 1, batch)
        torch.cuda.synchronize()
        assert torch.ones(3, device=GPU).sum().item() == 3

    on_gpus(rank, timeout=8)


def test_a_rank_that_fails_under_spawn_ends_the_job_with_its_traceback(tmp_path):
    command = [sys.executable, Path(__file__).with_name("spawned.py"), tmp_path / "store"]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert finished.returncode != 0
    assert "ZeroDivisionError: the script's own" in finished.stderr


@pytest.mark.parametrize("allocator", ["native", "cudaMallocAsync"])
def test_a_recorded_stream_reads_a_gradient_before_the_next_step_overwrites_it(allocator):
    environment = {"PYTORCH_CUDA_ALLOC_CONF": f"backend:{allocator}"}
    finished = ranks.launch("torchrun", 1, __file__, allocator, env=environment)
    assert finished.returncode == 0, finished.stderr


def read_on_a_side_stream(allocator):
    """In a process of its own, since torch chooses its allocator as it is imported."""
    assert torch.cuda.get_allocator_backend() == allocator
    brigade.init()
    layer = nn.Linear(1000, 1, bias=False, device=GPU)
    model, side, read = brigade.DistributedDataParallel(layer), torch.cuda.Stream(), []
    for step in range(5):
        model(torch.full((1000,), step, dtype=torch.float32, device=GPU)).backward()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            delay()
            read.append(layer.weight.grad.clone())
        layer.weight.grad.record_stream(side)
        model.zero_grad()
    torch.cuda.synchronize()
    assert [values.unique().tolist() for values in read] == [[step] for step in range(5)]


def test_torch_counts_the_buckets_and_a_new_plan_takes_no_third_copy():
    def rank():
        layers = nn.ModuleList(nn.Linear(2048, 2048, bias=False, device=GPU) for _ in range(8))
        copy_bytes = 8 * layers[0].weight.nbytes
        backwards = nn.Sequential(*layers)
        backwards.forward = lambda x: sum(layer(x) for layer in reversed(layers))
        x = torch.ones(1, 2048, device=GPU)
        layers[0](x).sum().backward()  # cuBLAS takes its workspace
        layers.zero_grad()
        before = torch.cuda.memory_allocated()
        model = brigade.DistributedDataParallel(backwards, bucket_tensors=3)
        assert torch.cuda.memory_allocated() - before >= copy_bytes
        torch.cuda.reset_peak_memory_stats()
        for _ in range(3):
            model.zero_grad()
            model(x).sum().backward()
        assert torch.cuda.max_memory_allocated() - before < 2.2 * copy_bytes

    on_gpus(rank)


def test_a_monitored_and_scaled_step_returns_before_the_gpu_has_run_it():
    def rank():
        model = brigade.DistributedDataParallel(Net(dtype=torch.float32).to(GPU))
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        monitor = brigade.Monitor(model, optimizer, eps=0.01)
        scaler = torch.amp.GradScaler(init_scale=4, growth_interval=1)
        x = batch(0, dtype=torch.float32)
        for step in range(5):
            optimizer.zero_grad()
            for _ in range(20 if step == 4 else 0):
                delay()
            before_step = torch.cuda.current_stream().record_event()
            scaler.scale(model(x).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        assert not before_step.query()
        (record,) = (record for record in monitor.latest() if record.name == "a.weight")
        gradient = model.module.a.weight.grad  # which the fused update has unscaled
        assert record.step == 5
        assert record.norm == pytest.approx(gradient.norm().item(), rel=1e-5)
        assert record.zero_fraction == pytest.approx((gradient.abs() < 0.01).float().mean().item())

    on_gpus(rank)


if __name__ == "__main__":
    read_on_a_side_stream(sys.argv[1])
