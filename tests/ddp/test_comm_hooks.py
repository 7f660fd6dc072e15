"""A communication hook sees every gradient, and sees it whole."""

import copy

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.oracle import Net, assert_next_step_is_right, data
from support.stock import compare
from torch import nn
from torch.utils.checkpoint import checkpoint

import brigade
from brigade import DistributedDataParallel as DDP


def summing(_, bucket):
    work = dist.all_reduce(bucket.buffer(), async_op=True)
    return work.get_future().then(lambda done: done.value()[0])


def squaring(_, bucket):
    bucket.buffer().square_()
    return summing(None, bucket)


def test_a_sparse_gradient_goes_through_it_as_on_stock():
    def scenario(wrap):
        torch.manual_seed(0)
        model = wrap(nn.Sequential(nn.Embedding(4, 2, sparse=True), nn.Linear(2, 1)))
        model.register_comm_hook(None, summing)
        for _ in range(2):
            model(torch.tensor([3, dist.get_rank()])).sum().backward()
        assert model.module[0].weight.grad.is_sparse
        return [p.grad.to_dense() for p in model.parameters()]

    compare(scenario)


def test_a_rank_without_the_sparse_gradient_gives_it_an_empty_one():
    def check():
        net = Net()
        net.table = nn.Embedding(3, 1, sparse=True)
        model = DDP(net)
        model.register_comm_hook(None, summing)
        model(
            torch.tensor([1]), lambda net, x: net.table(x) if dist.get_rank() else net.a.bias * 1
        ).sum().backward()
        assert net.table.weight.grad.to_dense().tolist() == [[0], [1], [0]]

    ranks.run(check, 2, backend="gloo")


def gradients(model, uses):
    """With layer `a` in that many reentrant checkpoints."""

    def path(net, x):
        for _ in range(uses):
            x = checkpoint(net.a, x, use_reentrant=True)
        return net(x, "bcd")

    model.zero_grad()
    model(data(1).requires_grad_(), path).sum().backward()
    return [p.grad for p in model.parameters()]


@pytest.mark.any_device
def test_a_gradient_that_comes_in_parts_reaches_it_whole():
    def check():
        model = DDP(Net(), bucket_cap_mb=100)
        model.register_comm_hook(None, squaring)
        for uses in (2, 3, 1):
            expected = [2 * each.square() for each in gradients(Net(), uses)]
            torch.testing.assert_close(gradients(model, uses), expected)
        with pytest.raises(brigade.UsageError, match="came after the communication hook"):
            gradients(model, 2)

    ranks.run(check, 2, backend="gloo")


def test_it_reduces_a_bucket_whose_model_has_changed():
    def check():
        model = DDP(Net())
        model.register_comm_hook(None, summing)
        del model.module.d
        model(data(0), "a").sum().backward()
        alone = Net()
        alone(data(0), "a").sum().backward()
        torch.testing.assert_close(model.module.a.bias.grad, 2 * alone.a.bias.grad)

    ranks.run(check, 2, backend="gloo")


def test_a_wrapper_with_a_built_in_hook_can_be_copied():
    def check():
        model = DDP(Net())
        model._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
        assert_next_step_is_right(copy.deepcopy(model))

    ranks.run(check, 2, backend="gloo")
