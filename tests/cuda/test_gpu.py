"""The wrapper on real GPUs. Where there is only one, the ranks share it."""

import copy
import gc
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.oracle import Net, assert_equal_on_all_ranks, check_rule_one, data
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel as StockDDP
from torch.utils.checkpoint import checkpoint

import brigade

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.device_count() == 0, reason="needs a GPU"),
]

GPU = "cuda"


def on_gpus(function, size=2, **options):
    def rank():
        ranks.take_gpu()
        return function()

    return ranks.run(rank, size, **{"timeout": 60, **options})


def batch(*seed, **options):
    return data(*seed, **options).to(GPU)


def delay():
    """Keeps the current stream busy for about 50 ms, so that the host runs ahead."""
    torch.cuda._sleep(100_000_000)


def train(model, steps, make_batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for step in range(steps):
        optimizer.zero_grad()
        model(make_batch(step, dist.get_rank())).square().mean().backward()
        optimizer.step()


def assert_trains_like_stock(module, make_batch, hook=None, **options):
    twin = copy.deepcopy(module)
    ours = brigade.DistributedDataParallel(module, bucket_tensors=2, **options)
    stock = StockDDP(twin, process_group=dist.new_group(backend="nccl"))
    for model in ours, stock:
        if hook:
            model.register_comm_hook(model.process_group, hook)
        train(model, 10, make_batch)
    for mine, theirs in zip(module.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(mine, theirs)
        assert_equal_on_all_ranks(mine)


@pytest.mark.parametrize(("size", "backend"), [(1, "brigade"), (2, "brigade"), (2, "nccl")])
def test_weights_match_stock_ddp_on_nccl(size, backend):
    on_gpus(lambda: assert_trains_like_stock(Net().to(GPU), batch), size, backend=backend)


def test_a_communication_hook_matches_stock_ddp():
    on_gpus(lambda: assert_trains_like_stock(Net().to(GPU), batch, default_hooks.allreduce_hook))


@pytest.mark.parametrize("static_graph", [False, True])
def test_sync_batch_norm_runs_beside_the_buckets(static_graph):
    def rank():
        layers = nn.Linear(6, 6), nn.SyncBatchNorm(6), nn.Linear(6, 6), nn.SyncBatchNorm(6)
        module = nn.Sequential(*layers, nn.Linear(6, 6)).to(GPU, torch.float64)
        assert_trains_like_stock(module, batch, static_graph=static_graph)

    on_gpus(rank)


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


def compiled_into_cuda_graphs(wrap, rank):
    net = Net().to(GPU)
    model = wrap(net, bucket_tensors=2)
    if isinstance(model, StockDDP):
        model = torch.compile(model, mode="reduce-overhead")
    for step in range(4):
        model.zero_grad()
        model(batch(step, rank)).sum().backward()
        yield net


@pytest.mark.parametrize(
    "script",
    [
        skipping_layers,
        accumulating,
        arriving_late,
        two_models,
        on_a_slow_side_stream,
        in_a_cuda_graph,
        compiled_into_cuda_graphs,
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


def every_collective(group, wait, layout):
    """What each call leaves in its tensors, which `layout` has made."""
    rank, results = dist.get_rank(), []

    def call(function, *shapes, **options):
        tensors = [
            [layout(batch(rank, i, k, shape=shape[0])) for k in range(2)]
            if isinstance(shape, list)
            else layout(batch(rank, i, shape=shape))
            for i, shape in enumerate(shapes)
        ]
        delay()
        work = function(*tensors, **options, group=group, async_op=not wait)
        if not wait:
            work.wait()
        results.append(copy.deepcopy(tensors[0]))

    half, whole = (2, 5), (4, 5)
    call(dist.all_reduce, whole)
    call(dist.all_reduce, whole, op=dist.ReduceOp.MAX)
    call(dist.broadcast, whole, src=1)
    call(dist.reduce, whole, dst=0)
    call(dist.all_gather, [half], half)
    call(dist.all_gather_into_tensor, whole, half)
    call(dist.reduce_scatter, half, [half])
    call(dist.reduce_scatter_tensor, half, whole)
    call(dist.all_to_all, [half], [half])
    call(dist.all_to_all_single, whole, whole)
    sent, received = layout(batch(rank)), layout(batch(7))
    exchange = [(dist.isend, sent), (dist.irecv, received)]
    for work in dist.batch_isend_irecv([dist.P2POp(*p, 1 - rank, group) for p in exchange]):
        work.wait()
    return [*results, received]


def test_the_backends_collectives_match_nccls_also_on_strided_tensors():
    def rank():
        expected = every_collective(dist.new_group(backend="nccl"), True, torch.clone)
        for wait in (True, False):
            for layout in (torch.clone, lambda tensor: tensor.T.contiguous().T):
                actual = every_collective(None, wait, layout)
                torch.testing.assert_close(actual, expected, rtol=0, atol=0)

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
            return time.sleep(25)
        with pytest.raises(brigade.TimeoutError, match="rank 1 did not arrive"):
            train(model, 1, batch)
        torch.cuda.synchronize()
        assert torch.ones(3, device=GPU).sum().item() == 3

    on_gpus(rank, timeout=20)


def test_a_rank_that_fails_under_spawn_ends_the_job_with_its_traceback(tmp_path):
    command = [sys.executable, Path(__file__).with_name("spawned.py"), tmp_path / "store"]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert finished.returncode != 0
    assert "ZeroDivisionError: the script's own" in finished.stderr


@pytest.mark.parametrize("steps_before", [0, 1, 2])
def test_a_backward_that_skips_a_sync_batch_norm_ends_the_job_and_frees_the_gpus(steps_before):
    def fail(_):
        raise ZeroDivisionError

    def rank():
        module = nn.Sequential(nn.Linear(6, 6), nn.SyncBatchNorm(6), nn.Linear(6, 6))
        model = brigade.DistributedDataParallel(module.to(GPU, torch.float64))
        train(model, steps_before, batch)
        if fails := dist.get_rank() == 1:
            module[1].register_forward_hook(lambda _, __, out: out.register_hook(fail) and None)
        with pytest.raises(ZeroDivisionError if fails else brigade.PeerError):
            train(model, 1, batch)
        torch.cuda.synchronize()

    on_gpus(rank)


@pytest.mark.skipif(torch.cuda.device_count() < 3, reason="needs a GPU beside the ranks' two")
def test_a_rank_that_never_chose_a_gpu_has_a_context_on_its_own_alone():
    def rank():
        own = 1 + dist.get_rank()
        model = brigade.DistributedDataParallel(Net().to(own))
        train(model, 3, lambda *seed: data(*seed).to(own))
        with torch.cuda.device(own):
            for _ in range(10):
                delay()
        dist.barrier()
        assert torch.cuda.current_stream(own).query()
        del model
        gc.collect()
        return [gpu for gpu in range(3) if torch._C._cuda_hasPrimaryContext(gpu)]

    assert ranks.run(rank, 2) == [[1], [2]]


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


def test_a_barrier_waits_for_the_gpu():
    def rank():
        for _ in range(10):
            delay()
        dist.barrier()
        assert torch.cuda.current_stream().query()

    on_gpus(rank)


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


def test_metrics_a_checkpoints_thread_and_a_second_model_leave_overlap_on(capfd):
    def rank():
        first, second = (brigade.DistributedDataParallel(Net().to(GPU)) for _ in range(2))
        saving = dist.new_group(backend="gloo")
        for step in range(4):
            loss = second(first(batch(step))).sum()
            first.module.a.weight.register_hook(lambda _: dist.barrier(saving))
            metric = dist.all_reduce(loss.detach().clone(), async_op=True)
            loss.backward()
            metric.wait()
        torch.cuda.synchronize()

    on_gpus(rank, env={"BRIGADE_LOG": "info"})
    assert "held back" not in "".join(capfd.readouterr())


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


def test_init_gives_each_rank_its_own_gpu():
    program = "import brigade, torch; brigade.init(); print(f'<{torch.cuda.current_device()}>')"
    finished = ranks.launch("torchrun", 2, "--no-python", sys.executable, "-c", program)
    assert finished.returncode == 0, finished.stderr
    expected = ["0", "1" if torch.cuda.device_count() > 1 else "0"]
    assert sorted(re.findall(r"<(\d+)>", finished.stdout)) == expected


if __name__ == "__main__":
    read_on_a_side_stream(sys.argv[1])
