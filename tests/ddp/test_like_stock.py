"""A script that is right on torch's DistributedDataParallel gives the same results on ours."""

import copy
import io
import pathlib

import pytest
import torch
import torch.distributed as dist
from support import jit, ranks
from support.oracle import Net, assert_equal_on_all_ranks, data
from support.stock import compare, evaluated, normed, train
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer

import brigade


@pytest.mark.filterwarnings("ignore:`broadcast_buffers` is deprecated")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"broadcast_buffers": False},
        {"init_sync": False, "broadcast_buffers": False},
        {"find_unused_parameters": True, "gradient_as_bucket_view": True, "bucket_cap_mb": 1e-4},
        {"static_graph": True},
    ],
    ids=str,
)
@pytest.mark.any_device
def test_weights_and_buffers(options):
    compare(lambda wrap: evaluated(train(wrap(normed(), **options))), 3)


def test_positional_arguments_a_subgroup_and_a_device_mesh():
    def scenario(wrap):
        groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
        positional = wrap(normed(), None, None, 0, True, True, groups[dist.get_rank() % 2], 1)
        mesh = dist.init_device_mesh(ranks.DEVICE, (4,))
        return evaluated(train(positional)), evaluated(train(wrap(normed(), device_mesh=mesh)))

    compare(scenario, 4)


def test_ignored_parameters_and_buffers_stay_each_ranks_own():
    def scenario(wrap):
        net = normed()
        wrap._set_params_and_buffers_to_ignore_for_model(net, ["0.weight", "1.running_mean"])
        return evaluated(train(wrap(net)))

    compare(scenario)


@pytest.mark.any_device
def test_copies_and_pickles_train_on():
    def scenario(wrap):
        model = train(wrap(normed()), 2)
        if dist.get_rank() == 0:
            copy.deepcopy(model)  # as for a moving average: it must not wait for the peers
        file = io.BytesIO()
        torch.save(model, file)
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        assert type(loaded) is wrap
        return [evaluated(train(each)) for each in (copy.deepcopy(model), loaded, model)]

    compare(scenario)


def test_a_wrapper_pickled_in_format_1_opens_with_its_options():
    def check():
        model = torch.load(pathlib.Path(__file__).with_name("wrapper-1.pt"), weights_only=False)
        model(torch.full((1, 2), dist.get_rank() + 1 + 2.0**-10)).sum().backward()
        assert model.plan().buckets == [["bias"], ["weight"]]
        assert model.module.weight.grad.tolist() == [[3, 3]]  # summed, and rounded to bf16

    ranks.run(check, 2, backend="gloo")


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("way", ["scripted", "traced", "partly scripted"])
def test_torchscript(way):
    def scenario(wrap):
        net = normed()
        if way == "partly scripted":
            net[1] = jit.script(net[1])
        else:
            net = jit.script(net) if way == "scripted" else jit.trace(net, data(0))
        return dict(train(wrap(net)).state_dict())

    compare(scenario)


def test_compile():
    compare(lambda wrap: evaluated(train(torch.compile(wrap(normed()), backend="aot_eager"))))


@pytest.mark.any_device
def test_zero_redundancy_optimizer():
    def scenario(wrap):
        model = wrap(normed())
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9
        )
        return evaluated(train(model, optimizer=optimizer))

    compare(scenario, 3)


@pytest.mark.parametrize("divide_by_all", [True, False])
@pytest.mark.parametrize("steps", [(2, 4), (4, 0, 3)])
@pytest.mark.any_device
def test_join(steps, divide_by_all):
    def scenario(wrap):
        model = wrap(normed())
        with Join([model], divide_by_initial_world_size=divide_by_all):
            train(model, steps[dist.get_rank()])
        return dict(model.state_dict())

    compare(scenario, len(steps))


def test_join_with_no_sync_a_sharded_optimizer_and_a_hook():
    def scenario(wrap):
        model = wrap(Net())
        model.register_comm_hook(None, default_hooks.allreduce_hook)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
        with Join([model, optimizer]):
            train(model, 2 + dist.get_rank(), optimizer)
        model = wrap(model.module)
        with model.join():
            for step in range(1 + dist.get_rank()):
                with model.no_sync():
                    model(data(step)).sum().backward()
                model(data(step, 1)).sum().backward()
        return [(p, p.grad) for p in model.parameters()]

    compare(scenario)


def test_join_allows_two_forwards_for_a_backward_and_can_throw():
    def check():
        model = brigade.DistributedDataParallel(Net())
        with model.join():
            for _ in range(1 + dist.get_rank()):
                (model(data(0)) + model(data(1))).sum().backward()
        assert_equal_on_all_ranks(train(model).module.a.weight.grad)
        with pytest.raises(RuntimeError, match="exhausted"), model.join(True, True, True):
            train(model, 1 + dist.get_rank())

    ranks.run(check, 2, backend="gloo")


@pytest.mark.any_device
def test_the_fp16_hook():
    def scenario(wrap):
        model = wrap(normed().float(), bucket_cap_mb=1e-4)
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        model(data(dist.get_rank()).float()).square().mean().backward()
        return [p.grad for p in model.parameters()]

    compare(scenario, rtol=0, atol=0)


def test_the_powersgd_hook():
    def scenario(wrap):
        torch.manual_seed(0)
        model = wrap(nn.Linear(6, 16).double())
        state = powerSGD_hook.PowerSGDState(None, 1, 2, min_compression_rate=1)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        train(model, 6)
        assert state.total_numel_after_compression < state.total_numel_before_compression
        return evaluated(model)

    compare(scenario)


def test_powersgd_keeps_its_order_over_several_buckets():
    def check():
        model = brigade.DistributedDataParallel(Net(), bucket_tensors=2)
        state = powerSGD_hook.PowerSGDState(None, 1, 2, min_compression_rate=1)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        for parameter in train(model, 10).parameters():
            assert_equal_on_all_ranks(parameter)

    ranks.run(check, 3, backend="gloo")


def test_a_hook_sees_whole_buckets_and_its_faults_are_named():
    def check():
        seen = []

        def hook(_, bucket):
            sizes = [g.shape for g in bucket.gradients()]
            assert sizes == [p.shape for p in bucket.parameters()]
            seen.append((bucket.index(), bucket.is_last(), bucket.buffer().numel()))
            future = torch.futures.Future()
            future.set_result(torch.full((bucket.buffer().numel() - (len(seen) > 2),), 7.0))
            return future

        model = brigade.DistributedDataParallel(Net(), bucket_splits=[1])
        model.register_comm_hook(None, hook)
        with pytest.raises(brigade.UsageError, match="only be called once"):
            model.register_comm_hook(None, hook)
        model(data(0)).sum().backward()
        assert seen == [(0, False, 126), (1, True, 42)]
        assert all((p.grad == 7).all() for p in model.parameters())
        with pytest.raises(brigade.UsageError, match="125 elements for bucket 0, which has 126"):
            model(data(0)).sum().backward()
        with pytest.raises(brigade.UsageError, match="wire_dtype='bf16' would have no effect"):
            brigade.DistributedDataParallel(Net(), wire_dtype="bf16").register_comm_hook(None, hook)

    ranks.run(check, 1, backend="gloo")
