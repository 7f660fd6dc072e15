"""A thread of the script's that calls the wrapper while another is in backward."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.oracle import Net, assert_next_step_is_right, check_rule_one, data
from torch.utils.checkpoint import checkpoint

import brigade


def forward_on_another_thread(model):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(model, data(9))  # whatever it raises stays there


def interrupted(model, rank, nested=False):
    """A loss in the middle of whose backward rank 0 runs a forward on another thread."""

    def middle(net, x):
        if (x := net.c(x)).requires_grad and rank == 0:
            x.register_hook(lambda _: forward_on_another_thread(model))
        return x

    def path(net, x):
        x = net.b(net.a(x))
        return net.d(checkpoint(middle, net, x, use_reentrant=True) if nested else middle(net, x))

    return model(data(rank), path).sum()


def backward_from_cpp(loss):
    """It goes around the engine that brigade has wrapped, as torch::autograd::backward does."""
    torch._C._ImperativeEngine().run_backward(
        (loss,), (torch.ones_like(loss),), False, False, (), True, True
    )


@pytest.mark.parametrize("nested", [False, True])
def test_a_forward_on_another_thread_leaves_a_running_backward_alone(nested):
    def script(wrap, rank):
        model = wrap(Net(), bucket_tensors=2)
        for _ in range(2):
            model.zero_grad()
            interrupted(model, rank, nested).backward()
            yield model.module

    ranks.run(check_rule_one, 2, script, backend="gloo", timeout=10)


def test_under_a_backward_from_cpp_it_is_an_error_on_every_rank():
    def check():
        model = brigade.DistributedDataParallel(Net(), bucket_tensors=2)
        rank = dist.get_rank()
        error, words = [(brigade.UsageError, "another thread"), (brigade.RoundAborted, "0")][rank]
        with pytest.raises(error, match=words):
            backward_from_cpp(interrupted(model, rank))
        assert_next_step_is_right(model)

    ranks.run(check, 2, backend="gloo", timeout=10)


def test_a_round_that_a_backward_from_cpp_left_open_ends_at_the_next_forward_and_only_once():
    def check():
        model = brigade.DistributedDataParallel(Net(), bucket_tensors=2)
        inner = model(data(0)).sum()

        class NestAndRaise(torch.autograd.Function):
            @staticmethod
            def forward(_, x):
                return x.clone()

            @staticmethod
            def backward(*_):
                inner.backward()
                raise ZeroDivisionError

        graphs = [NestAndRaise.apply(torch.ones((), requires_grad=True))]
        with pytest.raises(ZeroDivisionError):
            backward_from_cpp(graphs[0])
        with pytest.raises(brigade.RoundAborted, match="Clear the gradients"):
            model(data(0))
        # The failed backward's graph is freed in the middle of the next one.
        model.module.b.weight.register_hook(lambda _: graphs.clear())
        assert_next_step_is_right(model)

    ranks.run(check, 2, backend="gloo", timeout=10)
