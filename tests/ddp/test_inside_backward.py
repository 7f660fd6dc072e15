"""What a script's hooks see and do while backward runs."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.oracle import Net, data
from support.stock import compare, train
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import brigade
from brigade import DistributedDataParallel as DDP


class Twice(torch.nn.Module):
    """Its gradient comes in two parts, each from a backward of its own."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, x):
        for _ in range(2):
            x = checkpoint(self.weight.mul, x, use_reentrant=True)
        return x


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


class Watching(TorchDispatchMode):
    def __init__(self, look):
        super().__init__()
        self.look = look

    def __torch_dispatch__(self, operator, types, args, kwargs=None):
        if operator is torch.ops.aten.sigmoid_backward.default:
            self.look(None)
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("reader", ["a recomputation", "an unpack hook", "a dispatch mode"])
def test_code_that_the_graph_does_not_show_reads_its_own_ranks_gradients(reader, set_to_none):
    def scenario(wrap):
        model, seen = wrap(Net(), bucket_cap_mb=1e-5), []
        net = model.module

        def look(x):
            dist.barrier()
            if net.b.bias.grad is not None:  # by when layer d has had every chance to be swapped
                seen.append(net.d.weight.grad.clone())
            return x

        def watched(_layer, _inputs, x):
            if reader == "a recomputation":
                return checkpoint(lambda x: look(x).sigmoid(), x, use_reentrant=False)
            with saved_tensors_hooks(lambda x: x.detach(), look) if "hook" in reader else nothing:
                return x.sigmoid()

        nothing = contextlib.nullcontext()
        train(model)
        for layer in net.a, net.b, net.c:
            layer.register_forward_hook(watched)
        for step in range(4):
            model.zero_grad(set_to_none)
            loss = model(data(dist.get_rank(), step)).sum()
            with Watching(look) if "mode" in reader else nothing:
                loss.backward()
        return seen, [p.grad for p in model.parameters()]

    compare(scenario)


@pytest.mark.parametrize("nested", ["the hook", "the first gradient"])
def test_a_hook_reads_its_own_ranks_gradients_across_a_nested_backward(nested):
    def scenario(wrap):
        model, seen = wrap(Net(), bucket_cap_mb=1e-5), []
        net = model.module

        def look(_):
            dist.barrier()
            seen.append(net.d.weight.grad.clone())

        def watched(x):
            if (x := net.c(x)).requires_grad:
                x.register_hook(look)
            return x

        train(model)  # which leaves the gradients in their buckets
        model.zero_grad(set_to_none=False)
        x = net(data(dist.get_rank()), "ab")
        model(x)  # arms it, and the loss then goes around it
        if nested == "the hook":
            y = net.d(checkpoint(watched, x, use_reentrant=True))
        else:
            y = checkpoint(net.d, watched(x), use_reentrant=True)
        y.sum().backward()
        return seen

    compare(scenario)


@pytest.mark.parametrize("reader", ["the parameter's hook", "another hook"])
def test_a_gradient_that_grows_after_its_bucket_has_left_is_read_whole(reader):
    def check():
        model, readings = DDP(Twice(), bucket_tensors=1), []
        weight, own = model.module.weight, dist.get_rank() + 1.0

        def read(_):
            readings.append((weight.grad.item(), weight.grad.detach()))

        x = torch.tensor([own], requires_grad=True)
        if reader == "another hook":
            x.register_hook(read)
        else:
            weight.register_post_accumulate_grad_hook(read)
        model(x).backward()
        assert readings[-1][0] == 2 * own
        assert [view.item() for _, view in readings] == [weight.grad.item()] * len(readings)
        assert weight.grad.item() == 3

    ranks.run(check, 2)


def test_compiled_autograd_is_refused_by_name():
    def check():
        loss = DDP(Net())(data(0)).sum()
        compiler = torch.compile(backend="eager")
        with (
            pytest.raises(
                (brigade.UsageError, RuntimeError), match="not support compiled autograd"
            ),
            torch._dynamo.compiled_autograd._enable(compiler),
        ):
            loss.backward()

    ranks.run(check, 1, backend="gloo")


def test_a_view_that_a_tensor_hook_took_follows_a_gradient_that_grows():
    def check():
        model, views = DDP(Twice(), bucket_tensors=1), []
        weight = model.module.weight
        weight.register_hook(lambda part: views.append(part.detach()))
        for _ in range(2):
            model(torch.tensor([dist.get_rank() + 1.0], requires_grad=True)).backward()
        return views[0].item(), weight.grad.item()

    assert ranks.run(check, 2, backend="gloo") == [(6, 6)] * 2


def test_a_view_from_an_earlier_backward_stays_the_gradient_when_a_late_part_comes():
    def check():
        model, views = DDP(Twice(), bucket_tensors=1), []
        weight = model.module.weight
        weight.register_hook(lambda part: views.append(part.detach()))
        with model.no_sync():
            model(torch.tensor([dist.get_rank() + 1.0], requires_grad=True)).backward()
        model(torch.tensor([dist.get_rank() + 1.0], requires_grad=True)).backward()
        views[0].mul_(0.5)
        return views[0].item(), weight.grad.item()

    assert ranks.run(check, 2, backend="gloo") == [(3, 3)] * 2
