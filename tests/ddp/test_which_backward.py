"""A backward averages if it is training, and waits for no peer if it cannot be."""

import dataclasses
import types

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.oracle import Alone, Net, assert_next_step_is_right, check_rule_one, data
from support.stock import compare
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.utils.checkpoint import checkpoint

import brigade
from brigade import DistributedDataParallel as DDP


def run(function, size=2):
    ranks.run(function, size, backend="gloo", timeout=10)


def detached(model):
    return {name: p.detach() / 2 for name, p in model.named_parameters()}


def derived(model):
    return {name: p / 2 for name, p in model.named_parameters()}


def other_leaves(model):
    return {name: nn.Parameter(p) for name, p in detached(model).items()}


def one_detached(model):
    return dict([next(iter(detached(model).items()))])


@pytest.mark.parametrize("weights", [detached, derived, other_leaves, one_detached])
@pytest.mark.parametrize("comes_first", [True, False])
def test_a_forward_on_borrowed_weights_leaves_the_model_what_it_was(weights, comes_first):
    def script(wrap, rank):
        model = wrap(Net(), bucket_tensors=3)
        for step in range(3):
            model.zero_grad()
            forwards = [
                lambda x: functional_call(model, weights(model), (x,)),
                model,
            ][:: 1 if comes_first else -1]
            first, second = (forward(data(rank, step)) for forward in forwards)
            (first * second).sum().backward()
            yield model.module

    run(lambda: check_rule_one(script))


def test_per_sample_gradients_between_forward_and_backward():
    def script(wrap, rank):
        model = wrap(Net())
        for step in range(3):
            loss = model(data(rank, step)).sum()
            each = grad(lambda weights, x: functional_call(model, weights, (x,)).sum())
            vmap(each, (None, 0))(detached(model), data(rank, step))
            loss.backward()
            yield model.module

    run(lambda: check_rule_one(script))


def to_the_input(model, x):
    model(x).sum().backward(inputs=[x])


def by_autograd_grad(model, x):
    torch.autograd.grad(model(x).sum(), [x, *model.parameters()])


def through_a_frozen_model(model, x):
    model.requires_grad_(False)
    model(x).sum().backward()
    model.requires_grad_(True)


def frozen_after_the_forward(model, x):
    loss = model(x).sum()
    model.requires_grad_(False)
    loss.backward(inputs=[x])
    model.requires_grad_(True)


def on_detached_weights(model, x):
    functional_call(model, detached(model), (x,)).sum().backward()


@pytest.mark.parametrize(
    "attack",
    [
        to_the_input,
        by_autograd_grad,
        through_a_frozen_model,
        frozen_after_the_forward,
        on_detached_weights,
    ],
)
def test_ranks_may_run_different_numbers_of_backwards_that_reach_no_parameter(attack):
    def script(wrap, rank):
        model = wrap(Net(), bucket_tensors=3)
        for step in range(3):
            model.zero_grad()
            for _ in range((rank + step) % 3):
                attack(model, data(rank).requires_grad_())
            model(data(rank, step)).sum().backward()
            yield model.module

    run(lambda: check_rule_one(script), 3)


@pytest.mark.any_device
def test_a_rank_that_misses_all_that_trains_in_a_partly_frozen_model_makes_all_raise():
    def check():
        model = DDP(Net())
        model.module.a.requires_grad_(False)
        loss = model(data(0).requires_grad_(), "a" if dist.get_rank() == 1 else "ab").sum()
        with pytest.raises(brigade.MismatchError, match="reached no trainable parameter"):
            loss.backward()
        model.module.a.requires_grad_(True)
        assert_next_step_is_right(model)

    run(check)


def test_if_all_ranks_miss_it_nothing_is_averaged():
    def check():
        model = DDP(Net(), average=False)
        model.module.a.requires_grad_(False)
        model.module.b.bias.grad = own = data(dist.get_rank(), shape=(6,))
        model(data(0).requires_grad_(), "a").sum().backward()
        assert torch.equal(own, data(dist.get_rank(), shape=(6,)))

    run(check)


@dataclasses.dataclass(slots=True)
class Slots:
    value: torch.Tensor


class Plain:
    def __init__(self, value):
        self.parts = {"of": [types.SimpleNamespace(value=value)]}
        self.itself = self


# How each packs a tensor, and unpacks it.
CONTAINERS = {
    "a class": (Plain, lambda output: output.parts["of"][0].value),
    "slots": (Slots, lambda output: output.value),
    "a distribution": (lambda x: torch.distributions.Normal(x, 1), lambda output: output.loc),
    "a closure": (lambda x: lambda: x, lambda output: output()),
    "a generator": (lambda x: (each for each in [x]), next),
    "a long list": (lambda x: Slots([*map(str, range(5000)), x]), lambda output: output.value[-1]),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_an_output_in_any_container_is_averaged_at_every_backward(container):
    def script(wrap, rank):
        pack, unpack = CONTAINERS[container]
        model = wrap(Net(), bucket_tensors=3)

        def loss(*seed):
            return unpack(model(data(rank, *seed), lambda net, x: pack(net(x)))).square().sum()

        first, second = loss(0), loss(1)
        with model.no_sync():
            third = loss(2)
        for each in (first + third, second, second):
            each.backward(retain_graph=True)
            yield model.module

    run(lambda: check_rule_one(script))


def test_autograd_grad_leaves_the_reducer_armed_as_on_stock():
    def scenario(wrap):
        model = wrap(Net())
        x = data(dist.get_rank()).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x)
        model.module(x + slope).sum().backward()
        return [p.grad for p in model.parameters()]

    compare(scenario)


def test_a_backward_around_an_unarmed_wrapper_is_local_as_on_stock():
    def scenario(wrap):
        model = wrap(Net())
        model(data(dist.get_rank())).sum().backward()
        model.module(data(dist.get_rank(), 1)).sum().backward()
        return [p.grad for p in model.parameters()]

    compare(scenario)


def replace_a_weight(net):
    net.a.weight = nn.Parameter(net.a.weight.detach() / 2)


def stash(net, y):
    net.a.stashed = y


@pytest.mark.parametrize(
    ("change", "pack", "unpack"),
    [
        (replace_a_weight, lambda net, y: y, lambda net, output: output),
        (id, lambda net, y: lambda: y, lambda net, output: output()),
        (id, stash, lambda net, output: net.a.stashed),
    ],
    ids=["a changed model", "a closure", "an attribute"],
)
def test_a_rank_that_skips_every_layer_takes_part(change, pack, unpack):
    def script(wrap, rank):
        model = wrap(net := Net())
        for step in range(3):
            change(net)
            model.zero_grad()
            path = "" if rank == step else "abcd"
            x = data(rank, step).requires_grad_()
            output = model(x, lambda net, x, path=path: pack(net, net(x, path) * 2))
            unpack(net, output).sum().backward()
            yield net

    run(lambda: check_rule_one(script))


@pytest.mark.parametrize("average", [True, False])
def test_a_backward_from_no_sync_after_a_later_synchronised_forward(average):
    """What rank 0 has done alone must not change which of the two backwards average."""

    def check():
        model, rank = DDP(Net(), average=average), dist.get_rank()
        if rank == 0:
            model(data(9))
        with model.no_sync():
            first = model(data(rank, 0)).sum()
        second = model(data(rank, 1)).sum()
        first.backward()
        second.backward()
        alone = Net()
        total = sum(alone(data(r, part)).sum() for r in range(2) for part in range(2))
        (total / (2 if average else 1)).backward()
        torch.testing.assert_close(model.module.a.weight.grad, alone.a.weight.grad)

    run(check)


def test_a_frozen_first_forward_arms_the_reducer_as_on_stock():
    def scenario(wrap):
        model = wrap(Net())
        through_a_frozen_model(model, data(0).requires_grad_())
        model.module(data(dist.get_rank())).sum().backward()
        return [p.grad for p in model.parameters()]

    compare(scenario)


def test_with_sums_an_earlier_no_sync_forward_stays_local_if_it_ends_in_a_nested_backward():
    def nested(net, x):
        return checkpoint(net.b, net.a(x), use_reentrant=True)

    def train(model, rank):
        with model.no_sync():
            first = model(data(rank, 1), nested).sum()
        second = model(data(rank, 2), "ab").sum()
        first.backward()
        second.backward()
        return model.module.b.weight.grad

    def check():
        found = train(DDP(Net(), average=False), dist.get_rank())
        torch.testing.assert_close(found, sum(train(Alone(Net()), rank) for rank in range(2)))

    ranks.run(check, 2)
