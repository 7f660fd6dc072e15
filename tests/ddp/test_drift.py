"""Replicas that drift apart: the sample of every step, and check_replicas_every."""

import pytest
import torch
import torch.distributed as dist
from support import ranks
from torch import nn
from torch.distributed.algorithms.join import Join

import brigade


def wrap(every):
    layers = nn.Sequential(nn.Linear(3, 11), nn.Linear(11, 1))
    return brigade.DistributedDataParallel(layers, check_replicas_every=every)


def take_step(model):
    model.zero_grad()
    model(torch.full((3,), float(dist.get_rank()))).sum().backward()
    for parameter in model.parameters():
        parameter.data -= 0.01 * parameter.grad


def in_a_hook(weight):
    weight.data.sub_(weight.grad)
    weight.grad = None


@pytest.mark.any_device
@pytest.mark.parametrize("drifts", [False, True])
def test_the_log_names_a_parameter_that_an_optimizer_steps_inside_backward(drifts, capfd):
    def work():
        layers = nn.Sequential(*(nn.Linear(3, 3) for _ in range(20)))
        model = brigade.DistributedDataParallel(layers)
        for step in range(44):
            if step == 17 and drifts:
                layers[19].bias.register_post_accumulate_grad_hook(in_a_hook)
            model.zero_grad()
            (model(torch.ones(3)).sum() * dist.get_rank()).backward()
            layers[0].bias.grad.cpu()  # which lets a GPU's sample arrive

    ranks.run(work, 2)
    said = capfd.readouterr().err
    assert said.count("drifted apart") == said.count("19.bias differs") == 2 * drifts


def flip_last_bit(weight):
    weight.view(torch.int32).view(-1)[-1] ^= 1


def swap_two_rows(weight):
    weight[[0, 8]] = weight[[8, 0]]


@pytest.mark.parametrize(("odd", "edit"), [(0, flip_last_bit), (2, swap_two_rows)])
def test_the_parameter_and_the_odd_rank_are_named_at_the_next_check(odd, edit):
    def work():
        model = wrap(3)
        for step in range(1, 7):
            if step == 6 and dist.get_rank() == odd:
                edit(model.module[0].weight.data)
            take_step(model)

    for error in ranks.outcomes(work, 3):
        assert isinstance(error, brigade.MismatchError)
        assert f"by step 6: 0.weight on rank {odd} differs from that on ranks " in str(error)
        assert "(1 of 4 parameters differ)" in str(error)


def test_ranks_that_have_joined_are_not_drift_and_bad_values_are_refused():
    def work():
        for bad in (0, -1, 1.5, True, "2"):
            with pytest.raises(brigade.UsageError, match="check_replicas_every"):
                wrap(bad)
        model = wrap(1)
        with Join([model]):
            for _ in range(2 + 2 * dist.get_rank()):
                take_step(model)
        take_step(model)

    ranks.run(work, 2)
