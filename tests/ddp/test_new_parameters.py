"""A model that changes after it is wrapped keeps equal replicas, and its options."""

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.oracle import Alone, Net, assert_equal_on_all_ranks, check_rule_one, data
from torch import nn
from torch.utils._pytree import tree_map_only

import brigade
from brigade import DistributedDataParallel as DDP


def drawn(rank, *shape):
    return data(rank, 99, shape=shape)


def add(net, rank):
    net.e = nn.Linear(6, 6, dtype=torch.float64)
    net.e.weight.data, net.e.bias.data = drawn(rank, 6, 6), drawn(rank, 6)
    return "abcde"


def resize(net, rank):
    net.d.weight, net.d.bias = nn.Parameter(drawn(rank, 9, 6)), nn.Parameter(drawn(rank, 9))
    return "abcd"


def resize_through_data(net, rank):
    net.d.weight.data, net.d.bias.data = drawn(rank, 9, 6), drawn(rank, 9)
    return "abcd"


@pytest.mark.parametrize("change", [add, resize, resize_through_data])
@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.any_device
def test_a_new_parameter_has_rank_0s_values_in_its_first_forward(change, steps_before):
    def script(wrap, rank):
        model = wrap(Net(), bucket_tensors=3)
        for step in range(steps_before):
            model(data(rank, step)).sum().backward()
        model.zero_grad()
        path = change(model.module, 0 if wrap is Alone else rank)
        for step in range(2):
            model(data(rank, step), path).square().sum().backward()
            yield model.module

    ranks.run(lambda: check_rule_one(script), 3, backend="gloo")


def test_one_that_is_replaced_or_born_in_forward_has_them_when_backward_ends():
    def check():
        rank, model = dist.get_rank(), DDP(Net())
        model.module.a.weight = nn.Parameter(drawn(rank, 6, 6))
        model(data(rank), lambda net, x: net(x, add(net, rank))).sum().backward()
        for layer in (model.module.a, model.module.e):
            assert torch.equal(layer.weight, drawn(0, 6, 6))
            assert_equal_on_all_ranks(layer.weight.grad)

    ranks.run(check, 2, backend="gloo")


def test_a_frozen_replacement_has_them_when_backward_ends():
    def check():
        model = DDP(Net())
        model.module.a.weight = nn.Parameter(drawn(dist.get_rank(), 6, 6), requires_grad=False)
        model(data(0)).sum().backward()
        assert torch.equal(model.module.a.weight, drawn(0, 6, 6))

    ranks.run(check, 2, backend="gloo")


def add_an_expert(net, rank):
    path = add(net, rank)
    nn.init.zeros_(net.e.bias)  # equal on all ranks, but judged with the weight
    return path


def add_one_of_its_own_name(net, rank):
    net.add_module("xy"[rank], nn.Linear(6, 2 + rank, dtype=torch.float64))
    return "abcd" + "xy"[rank]


def add_on_one_rank(net, rank):
    return add(net, 0) if rank == 1 else "abcd"


def unfreeze_its_own(net, rank):
    net.requires_grad_(True).d.bias.data += rank
    return "abcd"


def add_and_unfreeze_alike(net, _):
    net.requires_grad_(True)
    return add(net, 0)


@pytest.mark.any_device
@pytest.mark.parametrize(
    "change",
    [
        add_an_expert,
        add_one_of_its_own_name,
        add_on_one_rank,
        unfreeze_its_own,
        add_and_unfreeze_alike,
    ],
)
def test_under_patch_late_parameters_are_averaged_only_if_all_are_equal(change, capfd):
    alike = change is add_and_unfreeze_alike

    def trained(wrap, rank):
        net = Net()
        net.d.requires_grad_(False)
        model = wrap(net)
        model(data(rank)).sum().backward()
        path = change(net, rank)
        for step in range(2):
            model.zero_grad()
            model(data(rank, step), path).square().sum().backward()
        return dict(net.named_parameters())

    def check():
        brigade.patch(check_replicas_every=1)
        rank, alone = dist.get_rank(), [trained(Alone, each) for each in range(2)]
        for name, found in trained(nn.parallel.DistributedDataParallel, rank).items():
            assert torch.equal(found, alone[rank][name])
            if found.requires_grad:
                sources = alone if alike or name[0] in "abc" else [alone[rank]]
                mean = sum(each[name].grad for each in sources) / len(sources)
                torch.testing.assert_close(found.grad, mean)

    ranks.run(check, 2, backend="gloo")
    (warning,) = (
        line for line in capfd.readouterr().err.splitlines() if "became trainable" in line
    )
    assert ".bias, " in warning and ("are averaged" if alike else "are not averaged") in warning


def test_brigades_optimizer_steps_a_ranks_own_parameter_by_itself():
    def check():
        brigade.patch()
        model = nn.parallel.DistributedDataParallel(net := Net())
        model(data(0), add(net, dist.get_rank())).sum().backward()
        expected = net.e.bias - net.e.bias.grad
        brigade.optim.SGD(net.parameters(), 1.0).step()
        torch.testing.assert_close(net.e.bias, expected)

    ranks.run(check, 2, backend="gloo")


def test_one_that_is_resized_through_data_trains_in_eval_mode():
    def check():
        model = DDP(Net()).eval()
        model(data(0)).sum().backward()
        model.zero_grad()
        resize_through_data(model.module, dist.get_rank())
        model(data(dist.get_rank())).sum().backward()
        for parameter in model.parameters():
            assert_equal_on_all_ranks(parameter)
            assert_equal_on_all_ranks(parameter.grad)

    ranks.run(check, 2, backend="gloo", timeout=10)


def test_old_parameters_keep_what_each_rank_gave_them():
    def check():
        rank, net = dist.get_rank(), Net()
        net.a.weight.data = drawn(rank, 6, 6)
        model = DDP(net, init_sync=False)
        model(data(rank), add(net, rank)).sum().backward()
        assert torch.equal(net.a.weight, drawn(rank, 6, 6))

    ranks.run(check, 2, backend="gloo")


@pytest.mark.parametrize("option", ["plan", "bucket_splits", "wire_deny"])
def test_options_that_name_parameters_outlive_them(option):
    def check():
        options = {
            "plan": {"plan": DDP(Net(), bucket_tensors=3).plan()},
            "bucket_splits": {"bucket_splits": [1, 6]},
            "wire_deny": {"wire_dtype": "bf16", "wire_deny": ["a.*", "[b-e].*"]},
        }[option]

        def script(wrap, rank):
            net = Net(dtype=torch.float32)
            model = wrap(net, **options)
            for path in ("abcd", "abcde", "bcde", "b", "b"):
                if "e" in path and not hasattr(net, "e"):
                    net.e = Net(dtype=torch.float32).c
                for name in set(net._modules) - set(path):
                    delattr(net, name)
                model(data(rank, dtype=torch.float32), path).sum().backward()
                yield net

        check_rule_one(script)

    ranks.run(check, 2, backend="gloo")


def test_a_sparse_gradient_keeps_its_own_wider_type():
    def check():
        table = nn.Embedding(3, 2, sparse=True, dtype=torch.bfloat16)
        table.weight.grad_dtype = torch.float64
        model = DDP(table)
        (model(torch.tensor([2])) * 2.0 ** (-30 * dist.get_rank())).sum().backward()
        assert table.weight.grad.to_dense()[2].tolist() == [0.5 + 2.0**-31] * 2

    ranks.run(check, 2, backend="gloo")


class Packed(torch.Tensor):
    """Like a quantized weight: it holds codes and a scale, and has no memory of its own."""

    @staticmethod
    def __new__(cls, codes, scale):
        return cls._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Packed(**parts)

    @classmethod
    def __torch_dispatch__(cls, function, _, args, kwargs=None):
        if function is torch.ops.aten.detach.default:
            return Packed(args[0].codes, args[0].scale)
        return function(*tree_map_only(Packed, lambda p: p.codes * p.scale, args), **kwargs or {})


@pytest.mark.parametrize("trains", [False, True])
def test_a_tensor_subclass_starts_from_rank_0s(trains):
    def packed(rank):
        return nn.Parameter(Packed((drawn(rank, 6, 6) * 9).char(), drawn(rank, 1)), trains)

    def script(wrap, rank):
        net = Net()
        net.b.weight = packed(0 if wrap is Alone else rank)
        model = wrap(net)
        for step in range(2):
            model(data(rank, step)).sum().backward()
            yield net

    ranks.run(lambda: check_rule_one(script), 2, backend="gloo")


def test_a_gradient_that_is_a_tensor_subclass_is_refused_by_name():
    def check():
        model = DDP(Net())
        model.module.b.weight.grad = Packed(torch.ones(6, 6), drawn(0, 1))
        with pytest.raises(brigade.UsageError, match=r"gradient of b\.weight is neither"):
            model(data(0), "a").sum().backward()

    ranks.run(check, 2, backend="gloo")
