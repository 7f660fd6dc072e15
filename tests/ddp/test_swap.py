"""Each reason not to move a gradient into its bucket, apart from the others."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.oracle import Net, assert_equal_on_all_ranks, data
from torch.utils.checkpoint import checkpoint

import brigade


def is_in_a_bucket(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        low, high = (int(address, 16) for address in line.split()[0].split("-"))
        if low <= tensor.data_ptr() < high:
            return "brigade" in line and "memfd" in line
    raise AssertionError("its memory is not mapped")


def backward(model, bias=lambda net: net.d.bias):
    """`bias` gives what is added last, so the gradient of that comes first."""
    x = data(dist.get_rank())
    model(x, lambda net, x: net(x, "abc") + bias(net)).square().sum().backward()


def no_reason(model):
    backward(model)


def a_hook_saw_it_arrive(model):
    model.module.d.bias.register_hook(lambda _: None)
    backward(model)


def a_hook_saw_it_arrive_and_it_waited_for_a_second_part(model):
    def once(layer, x):
        return checkpoint(layer, x, use_reentrant=True)

    model(data(0), lambda net, x: once(net.d, once(net.d, net.a(x)))).sum().backward()
    model.zero_grad()
    a_hook_saw_it_arrive(model)


def it_is_from_an_earlier_backward(model):
    with model.no_sync(), model.module.d.bias.register_hook(lambda _: None):
        backward(model)
    backward(model)


def a_later_hook_looked_at_it(model):
    net, addresses = model.module, []
    net.a.bias.register_hook(lambda _: addresses.append(net.d.bias.grad.data_ptr()))
    backward(model)


def another_gradient_has_the_same_memory(model):
    other = torch.zeros_like(model.module.d.bias, requires_grad=True)
    backward(model, lambda net: net.d.bias.view(1, 6) + other.view(1, 6))
    assert other.grad.data_ptr() == model.module.d.bias.grad.data_ptr()


def it_is_a_part_of_its_memory(model):
    backward(model, lambda net: torch.cat([net.d.bias, torch.ones(6)]).view(2, 6).prod(0))


@pytest.mark.parametrize(
    "script",
    [
        no_reason,
        a_hook_saw_it_arrive,
        a_hook_saw_it_arrive_and_it_waited_for_a_second_part,
        it_is_from_an_earlier_backward,
        a_later_hook_looked_at_it,
        another_gradient_has_the_same_memory,
        it_is_a_part_of_its_memory,
    ],
)
def test_a_gradient_stays_where_it_is_if(script):
    def check():
        model = brigade.DistributedDataParallel(Net())
        script(model)
        assert is_in_a_bucket(model.module.d.bias.grad) == (script.__name__ == "no_reason")
        assert_equal_on_all_ranks(model.module.d.bias.grad)

    ranks.run(check, 2)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_gradient_moves_before_backward_ends_unless_that_may_run_the_scripts_code(checkpointed):
    def forward(net, x):
        return checkpoint(net, x, use_reentrant=False) if checkpointed else net(x)

    def check():
        model = brigade.DistributedDataParallel(Net(100), bucket_tensors=1)
        loss = model(data(0, shape=(3, 100)), forward).sum()
        with torch.profiler.profile(profile_memory=True) as profile:
            loss.backward()
        events = sorted(profile.profiler.kineto_results.events(), key=lambda e: e.start_ns())
        close = [event.name() for event in events].index("brigade::flush")
        return sum(event.nbytes() == -100 * 100 * 8 for event in events[:close])

    assert (ranks.run(check, 1) == [0]) == checkpointed


def test_a_view_taken_before_a_late_part_sees_the_mean():
    def twice(net, x):
        x = checkpoint(net.d, net.a(x), use_reentrant=True)
        x.register_hook(lambda _: net.views.append(net.d.bias.grad.view(2, 3)))
        return checkpoint(net.d, x, use_reentrant=True)

    def check():
        model = brigade.DistributedDataParallel(net := Net())
        net.views = []
        model(data(dist.get_rank()), twice).square().sum().backward()
        assert torch.equal(net.views[0].flatten(), net.d.bias.grad)
        assert_equal_on_all_ranks(net.d.bias.grad)

    ranks.run(check, 2)


def test_a_gradient_that_came_in_two_parts_waits_for_both_from_then_on():
    def twice(net, x):
        return checkpoint(
            net.d, checkpoint(net.d, net.a(x), use_reentrant=True), use_reentrant=True
        )

    def check():
        model, whole = brigade.DistributedDataParallel(Net(), bucket_tensors=1), []
        with brigade.Monitor(model, watch="local_grad", targets="d.bias") as monitor:
            for _ in range(2):
                model(data(0), twice).sum().backward()
                # A rank's own gradient has figures only if no part of it was late.
                whole.append(any(row.name == "d.bias" and row.norm for row in monitor.latest()))
        assert whole == [False, True]

    ranks.run(check, 2)
