"""What a script's hooks see and do while backward runs."""

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.oracle import Net, data
from support.stock import compare

import brigade
from brigade import DistributedDataParallel as DDP


def train_with(hook, steps=3):
    model = DDP(Net(), bucket_tensors=1)
    model.module.c.weight.register_post_accumulate_grad_hook(torch.no_grad()(hook))
    for step in range(steps):
        model.zero_grad()
        model(data(dist.get_rank(), step)).sum().backward()


def update(p):
    p.sub_(p.grad)


def update_through_data(p):
    p.data.sub_(p.grad)


def drop(p):
    p.grad = None


def clip(p):
    p.grad.clamp_(-0.1, 0.1)


@pytest.mark.parametrize(
    ("hook", "words"),
    [
        (update, "changes the weight c.weight"),
        (update_through_data, "changes the weight c.weight"),
        (drop, "drops the gradient of c.weight"),
    ],
)
def test_an_optimizer_in_a_hook_gets_one_warning_that_names_the_parameter(hook, words, capfd):
    ranks.run(train_with, 2, hook, backend="gloo")
    assert capfd.readouterr().err.count(words) == 2


def test_a_hook_that_edits_its_own_gradient_gets_none(capfd):
    ranks.run(train_with, 2, clip, backend="gloo")
    assert "inside backward" not in capfd.readouterr().err


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_hook_reads_its_own_ranks_gradients_of_later_layers(set_to_none):
    def scenario(wrap):
        model, seen = wrap(Net(), bucket_cap_mb=1e-5), []
        net = model.module

        def look(_):
            dist.barrier()  # the buckets of layer d have had every chance to be reduced
            seen.append(net.d.weight.grad.clone())

        net.a.bias.register_hook(look)
        for step in range(4):
            model.zero_grad(set_to_none)
            model(data(dist.get_rank(), step)).sum().backward()
        return seen, [p.grad for p in model.parameters()]

    compare(scenario)


def test_compiled_autograd_is_refused_by_name():
    def check():
        loss = DDP(Net())(data(0)).sum()
        compiler = torch.compile(backend="eager")
        with (
            pytest.raises((brigade.UsageError, RuntimeError), match="not support compiled autograd"),
            torch._dynamo.compiled_autograd._enable(compiler),
        ):
            loss.backward()

    ranks.run(check, 1, backend="gloo")
