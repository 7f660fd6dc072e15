"""Whenever a script reads a buffer, it finds what it would on stock DDP."""

import copy
import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.oracle import Net, assert_equal_on_all_ranks, data
from support.stock import compare, evaluated, normed, train
from torch import nn

import brigade
from brigade import DistributedDataParallel as DDP


def buffers_of(model):
    return {name: buffer.clone() for name, buffer in model.named_buffers()}


def step(model, *seed):
    model(data(dist.get_rank(), *seed)).square().sum().backward()


class Counter(nn.Module):
    """Its forward adds the input to a buffer, and is scaled by another."""

    def __init__(self):
        super().__init__()
        self.net = Net()
        self.register_buffer("total", torch.zeros(6, dtype=torch.float64))
        self.register_buffer("scale", torch.ones(6, dtype=torch.float64))

    def forward(self, x):
        self.total += x.sum(0)
        return self.net(x) * self.scale.clone()


@pytest.mark.any_device
def test_each_rank_keeps_its_own_values_from_a_forward_to_the_next():
    def scenario(wrap):
        model, seen = wrap(Counter()), []
        for number in range(4):
            if number == 2:
                with model.no_sync():
                    step(model, 7)
                seen.append(buffers_of(model))
            step(model, number)
            seen.append(buffers_of(model))
            if number % 2:
                dist.all_reduce(model.module.total)
                seen.append(buffers_of(model))
        return seen

    compare(scenario, 3)


@pytest.mark.parametrize("way", ["in place", "through .data", "through NumPy", "by assignment"])
def test_an_edit_on_rank_0_reaches_the_very_next_forward(way):
    def edit(net, value):
        if way == "by assignment":
            net.scale = torch.full_like(net.scale, value)
        else:
            views = {"in place": net.scale, "through .data": net.scale.data}
            views.get(way, net.scale.numpy())[:] = value

    def scenario(wrap):
        model = wrap(Counter())
        for number in range(4):
            if dist.get_rank() == number % 2:  # and one on rank 1 is overwritten
                edit(model.module, number + 2)
            step(model, number)
        return buffers_of(model), [p.grad for p in model.parameters()]

    compare(scenario)


@pytest.mark.any_device
def test_statistics_that_the_script_averages_after_an_epoch_give_stocks_checkpoint():
    def scenario(wrap):
        model, checkpoints = wrap(normed()), []
        for _ in range(2):
            train(model.train())
            for name, buffer in model.named_buffers():
                if "running" in name:
                    dist.all_reduce(buffer)
                    buffer /= dist.get_world_size()
            output, state = evaluated(model)
            checkpoints.append((output, {name: each.clone() for name, each in state.items()}))
        return checkpoints

    compare(scenario, 3)


@pytest.mark.any_device
def test_two_forwards_through_batchnorm_and_one_backward():
    def scenario(wrap):
        model = wrap(normed())
        if not isinstance(model, DDP):  # in torch 2.11 its broadcast counts as an edit
            sync, buffers = model._sync_buffers, tuple(model.buffers())

            def unversioned():
                with torch.autograd._unsafe_preserve_version_counter(buffers):
                    sync()

            model._sync_buffers = unversioned
        for _ in range(2):
            sum(model(data(dist.get_rank(), i)).square().sum() for i in range(2)).backward()
        return buffers_of(model), [p.grad for p in model.parameters()]

    compare(scenario)


def test_a_retained_graph_outlives_the_close():
    def check():
        model = DDP(normed())
        loss = model(data(dist.get_rank())).square().sum()
        loss.backward(retain_graph=True)
        step(model)
        loss.backward()  # no version of a buffer has changed
        for parameter in model.parameters():
            assert_equal_on_all_ranks(parameter.grad)

    ranks.run(check, 2, backend="gloo")


@pytest.mark.parametrize("busy", [0, 1])
def test_ranks_may_run_different_numbers_of_training_forwards(busy):
    def check():
        rank, model = dist.get_rank(), DDP(Counter())
        for number in range(3):
            if rank == 0:
                model.module.scale.fill_(number + 2)
            outputs = [model(data(rank, i)) for i in range(3 if rank == busy else 1)]
            assert (model.module.scale == number + 2).all()
            sum(outputs).sum().backward()
            assert_equal_on_all_ranks(model.module.net.a.weight.grad)

    ranks.run(check, 3, backend="gloo", timeout=10)


@pytest.mark.parametrize("lone", [0, 1])
def test_validation_on_one_rank_and_then_on_all(lone):
    def check():
        model, twin = train(DDP(normed())), train(DDP(normed()))
        if dist.get_rank() == lone:
            evaluated(model)
        dist.barrier()
        assert_equal_on_all_ranks(evaluated(model)[0])
        evaluated(twin)
        torch.testing.assert_close(*(train(each.train()).state_dict() for each in (model, twin)))

    ranks.run(check, 2, backend="gloo", timeout=10)


@pytest.mark.parametrize("copies", [1, 2])
def test_a_copy_of_the_wrapper_validates_with_rank_0s_buffers(copies):
    def scenario(wrap):
        model = twin = train(wrap(normed()))
        for _ in range(copies):
            twin = copy.deepcopy(twin)
        train(model)
        return copy.deepcopy(twin.state_dict()), evaluated(twin)

    compare(scenario)


def test_a_copy_of_the_wrapper_keeps_the_buffers_that_are_loaded_into_it():
    def scenario(wrap):
        model = wrap(normed())
        first = copy.deepcopy(model.state_dict())
        twin = copy.deepcopy(train(model))
        twin.load_state_dict(first)
        return evaluated(twin)

    compare(scenario)


def test_an_edit_that_a_validation_missed_arrives_with_the_next_training_forward():
    def check():
        model = train(DDP(Counter()), 2)
        if dist.get_rank() == 0:
            model.module.scale.fill_(5)
        evaluated(model)
        assert model.module.scale[0] == (1 if dist.get_rank() else 5)
        step(model.train())
        assert model.module.scale[0] == 5

    ranks.run(check, 2, backend="gloo", timeout=10)


def validate_amid_accumulation(model, validates=True):
    """Stock sends nothing after no_sync, until a forward outside it has recorded gradients."""
    with model.no_sync():
        step(model)
    model.eval()(data(1))
    if validates:
        evaluated(model)
    return model.train()


def test_what_a_validation_missed_after_no_sync_arrives_with_the_next_training_forward():
    def scenario(wrap):
        model = validate_amid_accumulation(wrap(normed()))
        step(model, 2)
        return buffers_of(model)

    compare(scenario)


@pytest.mark.parametrize("lone", [0, 1])
def test_a_lone_validation_after_no_sync_leaves_the_ranks_in_step(lone):
    def check():
        model = validate_amid_accumulation(DDP(Counter()), dist.get_rank() == lone)
        if dist.get_rank() == 0:
            model.module.scale.fill_(5)
        loss = model(data(2)).sum()
        dist.barrier()  # so that no forward can have waited for rank 0's backward
        loss.backward()
        assert model.module.scale[0] == 5

    ranks.run(check, 2, backend="gloo", timeout=10)


@pytest.mark.any_device
@pytest.mark.parametrize("edit", ["averaged", "loaded", "scaled"])
def test_a_forward_that_missed_nothing_keeps_what_it_wrote(edit):
    def scenario(wrap):
        model, seen = wrap(Counter()), []
        for number in range(2):
            step(model, number)
            if edit == "averaged":
                dist.all_reduce(model.module.total)
            elif edit == "loaded":
                model.module.total.fill_(number)
            else:  # and `total` is rank 0's by the private copy
                model.module.scale.mul_(2)
            with torch.no_grad():
                model(data(dist.get_rank(), 7))
            step(model, 8)  # for which stock sends nothing
            seen.append(buffers_of(model))
        return seen

    compare(scenario, 3)


def test_a_validation_after_join_misses_nothing():
    def scenario(wrap):
        model = wrap(normed())
        model.module.register_buffer("calls", torch.zeros(()))
        model.module.register_forward_hook(
            lambda net, *_: net.calls.add_(dist.get_rank() + 1).is_cpu and None
        )
        with model.join():
            train(model, 2)
        evaluated(model)
        step(model.train())
        return model.module.calls

    compare(scenario)


def test_buffers_of_any_type_and_layout_are_taken():
    def check():
        rank, net = dist.get_rank(), Net()

        def register(seed):
            net.register_buffer("flags", torch.tensor([rank == 0, rank == seed]))
            net.register_buffer("column", data(rank, seed)[:, 1])
            net.register_buffer("spread", torch.tensor([[rank + seed]]).expand(2, 3))
            net.register_buffer("large", data(rank, seed, shape=(600_000,)))
            net.register_buffer("empty", torch.empty(0))

        register(0)
        model = DDP(net)
        for seed in (1, 2):
            register(seed)
            step(model)
            assert net.flags.tolist() == [True, False]
            assert torch.equal(net.column, data(0, seed)[:, 1])
            assert torch.equal(net.large, data(0, seed, shape=(600_000,)))
            assert net.spread.tolist() == [[seed] * 3] * 2

    ranks.run(check, 2, backend="gloo")


def test_a_buffer_that_every_rank_adds_or_resizes_is_taken():
    def scenario(wrap):
        model, seen = wrap(Counter()), []
        for number in range(3):
            model.module.register_buffer("cache", data(dist.get_rank(), shape=(number + 1,)))
            step(model)
            seen.append(buffers_of(model))
        return seen

    compare(scenario)


def test_a_buffer_that_one_rank_alone_has_is_named_on_every_rank():
    def check():
        model = DDP(Counter())
        if dist.get_rank() == 2:
            model.module.register_buffer("cache", data(1))
        with pytest.raises(brigade.MismatchError, match="buffer cache is on rank 2 but not"):
            step(model)

    ranks.run(check, 3, backend="gloo")


@pytest.mark.filterwarnings("ignore:`broadcast_buffers` is deprecated")
@pytest.mark.parametrize("broadcast_buffers", [True, False])
def test_a_framework_that_arms_the_reducer_itself(broadcast_buffers):
    def scenario(wrap):
        model, seen = wrap(Counter(), broadcast_buffers=broadcast_buffers), []
        for number in range(3):
            if model._check_sync_bufs_pre_fwd():
                model._sync_buffers()
            loss = model.module(data(dist.get_rank(), number)).sum()
            model.reducer.prepare_for_backward([loss])
            loss.backward()
            seen.append(buffers_of(model))
        return seen, [p.grad for p in model.parameters()]

    compare(scenario)


def test_more_ranks_than_rank_0_serves_itself():
    def check():
        model = DDP(Counter())
        for number in range(2):
            model.module.scale.fill_(number + dist.get_rank())
            step(model)
            assert (model.module.scale == number).all()

    ranks.run(check, 11, backend="gloo")


def test_a_forward_names_a_rank_0_that_never_comes():
    def check():
        group = dist.new_group(timeout=timedelta(seconds=2))
        dist.barrier()
        model = DDP(Counter(), process_group=group)
        if dist.get_rank() == 1:
            with pytest.raises(brigade.TimeoutError, match=r"takes the buffers.*rank 0"):
                model(data(0))
        dist.barrier()

    ranks.run(check, 2, backend="gloo")


def test_a_forward_names_a_rank_0_that_has_died():
    def check():
        model = DDP(Counter())
        if dist.get_rank() == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        model(data(0))

    _, error = ranks.outcomes(check, 2, backend="gloo", timeout=100, deadline=60)
    assert isinstance(error, brigade.PeerError)
    assert "rank 0" in str(error)
