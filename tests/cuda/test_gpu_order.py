"""Buckets beside torch's own collectives. On simulated GPUs each card has room for only one."""

import functools

import pytest
import torch
import torch.distributed as dist
from support import gpus
from support.gpus import GPU, assert_trains_like_stock, batch, delay, train
from support.oracle import Net, check_rule_one
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

import brigade

pytestmark = gpus.MARKS

on_gpus = functools.partial(gpus.on_gpus, env=gpus.CROWDED)
NCCLS = ["nccl", *["nccl-lazy"] * hasattr(dist, "ProcessGroupNCCLLazy")]


@pytest.mark.parametrize("static_graph", [False, True])
def test_sync_batch_norm_runs_beside_the_buckets(static_graph):
    def rank():
        layers = nn.Linear(6, 6), nn.SyncBatchNorm(6), nn.Linear(6, 6), nn.SyncBatchNorm(6)
        module = nn.Sequential(*layers, nn.Linear(6, 6)).to(GPU, torch.float64)
        assert_trains_like_stock(module, batch, static_graph=static_graph)

    on_gpus(rank)


@pytest.mark.parametrize("backend", ["brigade", "nccl"])
def test_metrics_a_checkpoints_thread_and_a_second_model_leave_overlap_on(capfd, backend):
    def rank():
        first, second = (brigade.DistributedDataParallel(Net().to(GPU)) for _ in range(2))
        saving, side = dist.new_group(backend="gloo"), torch.cuda.Stream()
        for step in range(12):
            loss = second(first(batch(step))).sum()
            first.module.a.weight.register_hook(lambda _: dist.barrier(saving))
            with torch.cuda.stream(side):  # so that one rank's GPU comes to it late
                side.wait_stream(torch.cuda.default_stream())
                delay(step % 2 == dist.get_rank())
                metric = dist.all_reduce(loss.detach().clone(), async_op=True)
            loss.backward()
            metric.wait()
        torch.cuda.synchronize()

    on_gpus(rank, env={**gpus.CROWDED, "BRIGADE_LOG": "info"}, backend=backend)
    assert "held back" not in "".join(capfd.readouterr())


def test_a_collective_on_a_side_stream_follows_the_buckets_of_the_last_backward():
    def rank():
        model, side = brigade.DistributedDataParallel(Net().to(GPU)), torch.cuda.Stream()
        with torch.cuda.stream(side):
            dist.all_reduce(count := torch.ones(1, device=GPU), dist.ReduceOp.MAX)
        for step in range(4):
            loss = model(batch(step)).sum()
            delay(dist.get_rank())
            loss.backward()
            with torch.cuda.stream(side):
                delay(1 - dist.get_rank())
                dist.all_reduce(count)
        torch.cuda.synchronize()
        return count.item()

    assert on_gpus(rank) == [16, 16]


def communicating(x, group=None, then=None):
    """The same values, whose backward makes a collective after `then()`."""

    def hook(_):
        then and then()
        dist.all_reduce(torch.ones(1, device=GPU), group=group)

    (x := x.clone()).register_hook(hook)
    return x


@pytest.mark.parametrize("clear", [True, False], ids=["none", "zeros"])
@pytest.mark.parametrize("own_group", [False, True])
def test_the_first_backward_with_a_collective_may_come_after_quiet_ones(own_group, clear):
    """Rank 1 skips the last layers, so only rank 0 has full buckets when the collective comes."""

    def rank():
        group = dist.new_group() if own_group else None
        dist.all_reduce(torch.ones(1, device=GPU), group=group)

        def script(wrap, rank):
            def path(net, x):
                x = net.a(x)
                x = communicating(x, group) if wrap is brigade.DistributedDataParallel else x
                return net.b(x) if rank == 1 else net.d(net.c(net.b(x)))

            model = wrap(Net().to(GPU), bucket_tensors=2)
            for step, chosen in enumerate(["abcd", "abcd", path, path, "abcd"]):
                model.zero_grad(set_to_none=clear)
                model(batch(step, rank), chosen).sum().backward()
                yield model.module

        check_rule_one(script)

    on_gpus(rank)


def test_the_monitor_shows_the_ranks_own_gradient_in_such_a_backward():
    def rank():
        model, alone = brigade.DistributedDataParallel(Net().to(GPU)), Net().to(GPU)
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        monitor = brigade.Monitor(model, optimizer, watch=["local_grad"])
        for path in "ab", "ab", lambda net, x: net.b(communicating(net.a(x).tanh())).tanh():
            optimizer.zero_grad()
            model(batch(0), path).sum().backward()
            optimizer.step()
        alone(batch(0), "ab").sum().backward()
        record = next(r for r in monitor.latest() if r.name == "a.weight" and r.step == 3)
        assert record.norm == pytest.approx(alone.a.weight.grad.norm().item())
        assert record.mean == pytest.approx(alone.a.weight.grad.mean().item())
        assert record.zero_fraction == 0

    on_gpus(rank)


def fail():
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("steps_before", "backend"),
    [(0, "brigade"), (1, "brigade"), (2, "brigade"), *[(1, n) for n in NCCLS]],
)
def test_a_backward_that_skips_a_sync_batch_norm_ends_the_job_and_frees_the_gpus(
    steps_before, backend
):
    def rank():
        module = nn.Sequential(nn.Linear(6, 6), nn.SyncBatchNorm(6), nn.Linear(6, 6))
        model = brigade.DistributedDataParallel(module.to(GPU, torch.float64))
        train(model, steps_before, batch)
        if fails := dist.get_rank() == 1:
            module[1].register_forward_hook(lambda _, __, out: communicating(out, then=fail))
        with pytest.raises(ZeroDivisionError if fails else brigade.PeerError):
            train(model, 1, batch)
        torch.cuda.synchronize()

    on_gpus(rank, backend=backend)


def test_subgroups_that_are_in_step_go_on_after_a_failed_backward():
    """Only ranks 0 and 1 make a collective, and rank 2 fails."""

    def rank():
        number, pair = dist.get_rank(), dist.new_group([0, 1])
        model = brigade.DistributedDataParallel(Net().to(GPU))

        def path(net, x, fails=False):
            x = net.a(x)
            if number < 2 or fails:
                x = communicating(x, pair, then=fail if number == 2 else None)
            return net.b(x)

        with pytest.raises(ZeroDivisionError if number == 2 else brigade.RoundAborted):
            model(batch(0), functools.partial(path, fails=True)).sum().backward()
        model.zero_grad()
        model(batch(0), path).sum().backward()
        return model.module.a.bias.grad.tolist()

    first, *others = on_gpus(rank, 3)
    assert others == [first] * 2


def test_a_communication_hooks_collectives_do_not_count_as_skipped():
    def rank():
        model = brigade.DistributedDataParallel(Net().to(GPU), bucket_tensors=2)
        model.register_comm_hook(None, default_hooks.allreduce_hook)
        if dist.get_rank() == 1:
            failing = model.module.b.weight.register_hook(lambda _: fail())
        with pytest.raises(ZeroDivisionError if dist.get_rank() else brigade.RoundAborted):
            model(batch(0)).sum().backward()
        dist.get_rank() == 1 and failing.remove()
        train(model, 1)

    on_gpus(rank)


def test_equal_counts_do_not_hide_a_collective_that_a_failed_backward_has_skipped():
    """Each rank makes one, but rank 1's is on a group of its own."""

    def rank():
        number, alone = dist.get_rank(), dist.new_group([1])
        dist.all_reduce(torch.ones(1, device=GPU))
        model = brigade.DistributedDataParallel(Net().to(GPU))

        def path(net, x):
            x = communicating(net.a(x), then=fail if number == 1 else None)
            return net.b(communicating(x, alone) if number == 1 else x)

        with pytest.raises(ZeroDivisionError if number == 1 else brigade.PeerError):
            model(batch(0), path).sum().backward()
        torch.cuda.synchronize()

    on_gpus(rank)
