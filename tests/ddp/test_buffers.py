"""Whenever a script reads a buffer, it finds what it would on stock DDP."""

import copy
import os
import pickle
import signal
import time
from datetime import timedelta
from pathlib import Path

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


@pytest.mark.any_device
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_validation_takes_what_rank_0_has_at_that_moment(mode):
    def scenario(wrap):
        model, seen = train(wrap(Counter()), 2), []
        for number, each in enumerate(
            [model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        ):
            if dist.get_rank() == 0:
                time.sleep(0.1)  # so that its peers ask how far it is
            each.module.scale.fill_(number + dist.get_rank() + 2)
            for batch in range(2):
                with mode():
                    seen.append(each.eval()(data(dist.get_rank(), batch)).detach())
            step(each.train())
            seen.append(buffers_of(each))
        return seen

    compare(scenario, 3)


@pytest.mark.any_device
def test_large_buffers_are_rank_0s_whether_or_not_they_differ():
    def scenario(wrap):
        net, seen = Counter(), []
        net.register_buffer("table", torch.ones(20_001))
        net.register_forward_hook(lambda *_: seen.append(net.table.clone()))
        model = wrap(net)
        for number, editor in enumerate([None, 0, 1, None]):
            for place in (5, -1):
                if dist.get_rank() == editor:
                    net.table[place] = -number - 1
                loss = model(data(number)).sum()
                net.table[7] += number  # while a peer may yet ask for the earlier values
            loss.backward()
        return seen

    compare(scenario, 3)


@pytest.mark.parametrize("backend", ["gloo", "brigade"])
@pytest.mark.parametrize("lone", [0, 1])
@pytest.mark.any_device
def test_a_lone_validation_has_rank_0s_buffers_and_misses_no_later_edit(lone, backend, capfd):
    def check():
        rank, model = dist.get_rank(), train(DDP(Counter()), 2)
        model.module.scale = torch.full_like(model.module.scale, rank + 3)
        if rank == lone:
            for _ in range(2):
                evaluated(model)
            assert model.module.scale[0] == 3
        dist.all_reduce(torch.ones(1))
        if rank == 0:
            model.module.scale.fill_(5)
        loss = model.train()(data(0)).sum()
        assert model.module.scale[0] == 5
        loss.backward()

    ranks.run(check, 2, backend=backend)
    assert "as they are" not in capfd.readouterr().err


def test_rank_0_is_asked_for_its_buffers_if_it_waits_where_brigade_cannot_see(capfd):
    def check():
        store = dist.group.WORLD.get_group_store()
        model = DDP(Counter())
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=4))
        model.module.scale.fill_(dist.get_rank() + 3)
        if dist.get_rank() == 0:
            return store.wait(["validated"])
        for _ in range(3):
            model.eval()(data(0))
        store.set("validated", "")
        assert model.module.scale[0] == 3

    ranks.run(check, 2, backend="gloo")
    assert capfd.readouterr().err.count("takes its buffers as they are") == 1


@pytest.mark.any_device
def test_a_validation_after_rank_0_has_ended_takes_its_last_buffers():
    def check():
        model = train(DDP(Counter()), 1)
        model.module.scale.fill_(dist.get_rank() + 3)
        if dist.get_rank() == 1:
            evaluated(model)
            assert model.module.scale[0] == 3

    ranks.run(check, 2, backend="gloo")


@pytest.mark.any_device
@pytest.mark.parametrize("lone", [0, 1])
def test_one_rank_may_run_a_copy_with_gradients_enabled(lone):
    def check():
        for model in (DDP(Net()), DDP(Counter())):
            twin = copy.deepcopy(model)
            if dist.get_rank() == lone:
                twin.eval()(data(0))
                twin.train()(data(0))
            step(model)
            step(twin.train())
            for parameter in twin.parameters():
                assert_equal_on_all_ranks(parameter.grad)

    ranks.run(check, 2, backend="gloo")


@pytest.mark.parametrize("alone", ["made", "run"])
def test_copies_are_not_mistaken_for_each_other(alone):
    def check():
        rank, model = dist.get_rank(), DDP(Counter())
        other = copy.deepcopy(model) if rank == 0 or alone == "run" else None
        twin = copy.deepcopy(model)
        twin.module.scale.fill_(rank + 3)
        if rank == 0 and alone == "run":
            evaluated(other)
        evaluated(twin)
        assert twin.module.scale[0] == 3

    ranks.run(check, 2, backend="gloo")


def test_a_copy_that_is_dropped_before_its_first_backward_averages_that():
    def check():
        twin = copy.deepcopy(DDP(Net()))
        weight, loss = twin.module.a.weight, twin(data(dist.get_rank())).sum()
        del twin
        loss.backward()
        assert_equal_on_all_ranks(weight.grad)

    ranks.run(check, 2, backend="gloo")


def validate_amid_accumulation(model, validates=True):
    """Stock sends nothing after no_sync, until a forward outside it has recorded gradients."""
    with model.no_sync():
        step(model)
    model.eval()(data(1))
    if validates:
        evaluated(model)
    return model.train()


def test_a_validation_after_no_sync_takes_them_as_on_stock():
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
def test_a_forward_keeps_what_the_one_before_wrote_if_stock_sends_nothing(edit):
    def scenario(wrap):
        model, seen = wrap(Counter()), []
        for number in range(2):
            step(model, number)
            if edit == "averaged":
                dist.all_reduce(model.module.total)
            elif edit == "loaded":
                model.module.total.fill_(number)
            else:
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
        model.module.scale.fill_(dist.get_rank() + 7)
        if dist.get_rank() == 10:
            evaluated(model)
            assert (model.module.scale == 7).all()
        dist.barrier()

    ranks.run(check, 11, backend="gloo")


def test_a_forward_names_a_rank_0_that_is_frozen():
    def check():
        model, pids = DDP(Counter()), [None, None]
        dist.all_gather_object(pids, os.getpid())
        if dist.get_rank() == 0:
            return os.kill(pids[0], signal.SIGSTOP)
        while Path(f"/proc/{pids[0]}/stat").read_text().rpartition(") ")[2][0] != "T":
            time.sleep(0.01)
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1))
        try:
            with pytest.raises(brigade.TimeoutError, match=r"takes the buffers.*rank 0"):
                model(data(0))
        finally:
            os.kill(pids[0], signal.SIGCONT)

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
