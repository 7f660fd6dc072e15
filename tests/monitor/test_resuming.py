"""A run goes on at the step whose weights or optimizer's state it starts from."""

import copy
import functools

import pytest
import torch
from support import ranks
from support.monitoring import read_csv
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import brigade

SGD = functools.partial(torch.optim.SGD, lr=0.1)


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 200), nn.Tanh(), nn.Linear(200, 2))


def step(model, optimizer):
    model.zero_grad()
    model(torch.ones(3)).square().sum().backward()
    optimizer.step()


def train(out, steps, net, make=SGD, state=None, after=lambda net: None, told=True):
    """Returns the step at which the run began, and the checkpoint of each step."""
    optimizer, saved = make(net.parameters()), []
    if state is not None:
        optimizer.load_state_dict(copy.deepcopy(state))
    with brigade.Monitor(net, optimizer if told else None, out=out) as monitor:
        for _ in range(steps):
            step(net, optimizer)
            with torch.no_grad():
                after(net)
            saved.append((copy.deepcopy(net), copy.deepcopy(optimizer.state_dict())))
    return monitor.latest()[0].step - steps + 1, saved


def steps_in(out):
    return [int(row["step"]) for row in read_csv(out / "stats.csv") if row["name"] == "(all)"]


def shrink(net):
    for parameter in net.parameters():
        parameter.data.mul_(0.9)


@pytest.mark.parametrize("options", [{}, {"after": shrink}, {"told": False}])
@pytest.mark.any_device
def test_weights_alone_give_the_step_also_if_they_change_outside_the_update(options, tmp_path):
    def work():
        _, saved = train(tmp_path, 5, network(), **options)
        starts = [train(tmp_path, 1, saved[at][0], **options)[0] for at in (4, 2)]
        assert starts == [6, 4] and steps_in(tmp_path) == [1, 2, 3, 4]
        assert [train(tmp_path, 2, network(seed), **options)[0] for seed in (0, 1)] == [1, 1]
        assert steps_in(tmp_path / "previous-1") == [1, 2, 3, 4]

    ranks.run(work, 1)


@pytest.mark.parametrize("kind", [torch.optim.Adam, brigade.optim.AdamW, brigade.optim.SGD])
@pytest.mark.any_device
def test_in_a_second_phase_the_state_alone_gives_the_step(kind, tmp_path):
    make = functools.partial(kind, momentum=0.9) if kind is brigade.optim.SGD else kind

    def work():
        train(tmp_path, 5, net := network(), make)
        start, saved = train(tmp_path, 3, net, make)
        assert start == 6
        assert train(tmp_path, 1, network(), make, saved[2][1])[0] == 9
        assert train(tmp_path, 1, network(1), make, saved[1][1])[0] == 8
        assert steps_in(tmp_path) == list(range(1, 9))

    ranks.run(work, 1)


def test_weights_that_a_step_leaves_the_same_resume_at_the_last_such_step(tmp_path):
    def run(net, rates):
        optimizer = SGD(net.parameters())
        with brigade.Monitor(net, optimizer, out=tmp_path):
            for optimizer.param_groups[0]["lr"] in rates:
                step(net, optimizer)
        return steps_in(tmp_path)

    run(network(), [0, 0.1])
    assert run(net := network(), [0, 0.1, 0, 0]) == [1, 2, 3, 4]  # a warm-up is not resumed
    assert run(net, [0.1]) == [1, 2, 3, 4, 5]


def test_a_run_that_trains_other_layers_goes_on_from_the_same_weights(tmp_path):
    net = network()
    net[0].requires_grad_(False)
    train(tmp_path, 3, net, torch.optim.Adam)
    net[0].requires_grad_(True), net[2].requires_grad_(False)
    assert train(tmp_path, 1, net, torch.optim.Adam)[0] == 4


def test_all_ranks_resume_at_the_step_that_rank_0_finds_for_its_share_of_the_state(tmp_path):
    def phase(net, steps, state=None):
        model = brigade.DistributedDataParallel(net)
        optimizer = ZeroRedundancyOptimizer(net.parameters(), torch.optim.Adam)
        if state is not None:
            optimizer.optim.load_state_dict(state)
        with brigade.Monitor(model, optimizer, out=tmp_path) as monitor:
            for _ in range(steps):
                step(model, optimizer)
        return monitor.latest()[0].step, optimizer.optim.state_dict()

    def work():
        phase(net := network(), 3)
        last, state = phase(net, 2)
        return last, phase(network(), 1, state)[0]

    assert ranks.run(work, 2) == [(5, 6)] * 2
    assert steps_in(tmp_path) == [1, 2, 3, 4, 5, 6]


@pytest.mark.any_device
def test_a_state_that_is_split_among_the_ranks_gives_the_step_too(tmp_path):
    def phase(net, steps, state=None):
        model = brigade.DistributedDataParallel(net)
        optimizer = brigade.optim.AdamW(net.parameters())
        if state is not None:
            optimizer.load_state_dict(state)
        with brigade.Monitor(model, optimizer, out=tmp_path) as monitor:
            for _ in range(steps):
                step(model, optimizer)
        return monitor.latest()[0].step, optimizer.state_dict()

    def work():
        phase(net := network(), 3)
        last, state = phase(net, 2)
        return last, phase(network(1), 1, state)[0]

    assert ranks.run(work, 2) == [(5, 6)] * 2
