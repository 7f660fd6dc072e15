"""After each synchronised backward, every .grad is the mean of what the ranks would have had."""

import pytest
import torch
from support import ranks
from support.oracle import Net, check_rule_one, data
from torch import nn
from torch.utils.checkpoint import checkpoint

SCRIPTS = []


def script(function):
    SCRIPTS.append(function)
    return function


def steps(model, rank, path, count=4, clear=True):
    for step in range(count):
        if clear:
            model.zero_grad()
        model(data(rank, step), path(step) if callable(path) else path).square().sum().backward()
        yield model.module


@script
def a_different_layer_skipped_on_each_rank_and_step(wrap, rank):
    model = wrap(Net(), bucket_tensors=2)
    yield from steps(model, rank, lambda step: "abcd".replace("abcd"[(rank + step) % 4], ""))


@script
def a_layer_skipped_on_all_ranks_in_some_steps(wrap, rank):
    yield from steps(wrap(Net()), rank, lambda step: "abcd" if step % 2 else "acd")


@script
def a_rank_that_uses_no_parameter(wrap, rank):
    model = wrap(Net(), bucket_tensors=3)
    for step in range(3):
        model.zero_grad()
        model(
            data(rank).requires_grad_(), "ab" if rank != step else lambda _, x: x * 2
        ).sum().backward()
        yield model.module


@script
def a_layer_used_only_under_no_sync(wrap, rank):
    model = wrap(Net(), bucket_tensors=2, static_graph=True)
    for step in range(3):
        model.zero_grad()
        with model.no_sync():
            model(data(rank, step, 1), "abd" if rank == 0 else "ab").sum().backward()
        model(data(rank, step), "ac").sum().backward()
        yield model.module


@script
def one_layer_twice_under_reentrant_checkpointing(wrap, rank):
    def path(times):
        def forward(net, x):
            x = net.a(x)
            for _ in range(times):
                x = checkpoint(net.d, checkpoint(net.b, x, use_reentrant=True), use_reentrant=True)
            return x

        return forward

    model = wrap(Net(), bucket_tensors=1)
    yield from steps(model, rank, lambda step: path(2 + (step == 2 and rank == 1) - (step == 3)), 5)
    yield from steps(model, rank, lambda step: path(1 + step), 3, clear=False)


@script
def a_loss_that_bypasses_the_output_of_a_checkpointed_model(wrap, rank):
    def forward(net, x):
        net.loss = checkpoint(net.b, net.a(x), use_reentrant=True).square().sum()

    model = wrap(Net(), bucket_tensors=1)
    for step in range(2):
        model(data(rank, step), forward)
        model.module.loss.backward()
        yield model.module


@script
def the_wrapper_inside_a_checkpoint(wrap, rank):
    model = wrap(Net(), bucket_tensors=2)
    for reentrant in (True, False, True):
        x = model.module.a(data(rank))
        checkpoint(model, x, "abc", use_reentrant=reentrant).square().sum().backward()
        yield model.module


@script
def layers_in_opposite_orders(wrap, rank):
    yield from steps(wrap(Net(), bucket_tensors=2), rank, "abc" if rank == 0 else "cba")


@script
def layers_registered_in_opposite_orders(wrap, rank):
    net = Net()
    if rank == 1:
        net._modules = dict(reversed(net._modules.items()))
    yield from steps(wrap(net, bucket_tensors=3), rank, "abcd")


@script
def two_models_in_one_backward(wrap, rank):
    first, second = wrap(Net(), bucket_tensors=3), wrap(Net())
    for step in range(3):
        outer, inner = (first, second) if (rank + step) % 2 else (second, first)
        outer(inner(data(rank, step))).square().sum().backward()
        yield nn.ModuleList([first.module, second.module])


@script
def two_models_that_share_a_layer(wrap, rank):
    one, other = Net(), Net()
    other.b = one.b
    first, second = wrap(one, bucket_tensors=1), wrap(other, bucket_tensors=1)
    for step in range(4):
        if step == 2:
            first.zero_grad()
        first(second(data(rank, step))).square().sum().backward()
        yield nn.ModuleList([one, other])


@script
def gradients_that_share_a_storage(wrap, rank):
    def forward(net, x):
        return torch.cat([net.a.bias, net.b.bias]) * x.reshape(-1)[:12]

    yield from steps(wrap(Net(), bucket_tensors=1), rank, lambda _: forward)
    yield from steps(wrap(Net(), bucket_tensors=1), rank, lambda _: forward, clear=False)


@script
def gradients_in_a_flat_buffer_of_the_users(wrap, rank):
    model = wrap(Net(), bucket_tensors=2)
    flat = torch.zeros(4 * 42, dtype=torch.float64)
    parts = flat.split([p.numel() for p in model.parameters()])
    for step in range(3):
        flat.zero_()
        for parameter, part in zip(model.parameters(), parts, strict=True):
            parameter.grad = part.view_as(parameter)
        model(data(rank, step)).sum().backward()
        assert torch.equal(flat, torch.cat([p.grad.reshape(-1) for p in model.parameters()]))
        yield model.module


@script
def gradients_set_by_hand_in_other_layouts(wrap, rank):
    model = wrap(Net())
    for step in range(2):
        model.module.a.weight.grad = data(rank, step, shape=(6, 6)).t()
        model.module.d.weight.grad = data(rank, step, shape=(6,)).expand(6, 6)
        model(data(rank), "ab").sum().backward()
        yield model.module


@script
def tied_weights(wrap, rank):
    net = Net()
    net.c.weight = net.a.weight
    yield from steps(wrap(net, bucket_tensors=2), rank, "abc")


@script
def every_way_of_clearing(wrap, rank):
    for first in range(3):
        model = wrap(Net(), bucket_tensors=3)
        for step in range(5):
            way = (first + step + rank * (step > 2)) % 3
            if way < 2:
                model.zero_grad(set_to_none=way == 0)
            model(data(rank, step), "cab").square().sum().backward()
            yield model.module


@script
def two_forwards_then_two_backwards_and_a_retained_graph(wrap, rank):
    model = wrap(Net(), bucket_tensors=3)
    first, second = model(data(rank, 0)).sum(), model(data(rank, 1)).sum()
    for loss in (first, second, first):
        loss.backward(retain_graph=True)
        yield model.module


@script
def a_gradient_penalty(wrap, rank):
    model = wrap(Net(), bucket_tensors=3)
    for step in range(2):
        x = data(rank, step).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
        yield model.module


@script
def a_backward_to_chosen_inputs(wrap, rank):
    model = wrap(Net(), bucket_tensors=3)
    model(data(rank)).sum().backward(inputs=[model.module.b.weight])
    yield model.module


@script
def a_layer_unfrozen_at_step_two_and_frozen_again(wrap, rank):
    net = Net()
    net.b.requires_grad_(False)
    net.c.requires_grad_(False)
    model = wrap(net, bucket_tensors=2)
    yield from steps(model, rank, "abcd", 2)
    net.b.requires_grad_(True)
    yield from steps(model, rank, "abcd", 2, clear=False)
    net.c.requires_grad_(rank == 1)
    net.a.requires_grad_(False)
    yield from steps(model, rank, "abcd", 2)


@script
def a_model_that_changes_after_it_is_wrapped(wrap, rank):
    model = wrap(Net(), bucket_tensors=2)
    yield from steps(model, rank, "abcd", 1)
    model.module.b = Net().a
    yield from steps(model, rank, "abcd", 1)
    model.module.e = Net().c
    del model.module.a
    yield from steps(model, rank, "bcde", 2)
    model.float()
    for step in range(2):
        model(data(rank, step).float(), "bcde").sum().backward()
        yield model.module


@script
def a_sparse_embedding_that_is_empty_or_unused_on_a_rank(wrap, rank):
    net = Net()
    net.table = nn.Embedding(10, 6, sparse=True, dtype=torch.float64)
    model = wrap(net)
    for step in range(4):
        if step < 3:
            model.zero_grad()
        rows = torch.tensor([] if (rank, step) == (0, 0) else [rank, 7, 7, step], dtype=torch.long)
        if (rank, step) == (1, 1):
            model(data(rank), "a").sum().backward()
        else:
            model(rows, lambda net, rows: net.a(net.table(rows))).square().sum().backward()
        assert net.table.weight.grad is None or net.table.weight.grad.is_sparse
        yield net


@script
def a_gradient_that_is_sparse_on_one_rank_and_dense_on_another(wrap, rank):
    def forward(net, x):
        rows = torch.tensor([1, rank])
        looked_up = nn.functional.embedding(rows, net.a.weight, sparse=rank == 0)
        return looked_up.sum() + (net.table(rows).sum() if rank else (x @ net.table.weight).sum())

    net = Net()
    net.table = nn.Embedding(6, 6, sparse=True, dtype=torch.float64)
    yield from steps(wrap(net), rank, lambda _: forward, 3)


@script
def complex_scalar_and_empty_parameters(wrap, rank):
    net = Net()
    net.z = nn.Parameter(torch.complex(data(1), data(2)))
    net.scale = nn.Parameter(torch.tensor(2.0, dtype=torch.float64))
    net.nothing = nn.Parameter(torch.empty(0, 3, dtype=torch.float64))
    net.count = nn.Parameter(torch.tensor([1]), requires_grad=False)

    def forward(net, x):
        return (net.z.conj() * x).abs() * net.scale + net.nothing.sum()

    yield from steps(wrap(net, bucket_tensors=1), rank, lambda _: forward, 3)


@script
def a_channels_last_convolution(wrap, rank):
    torch.manual_seed(0)
    conv = nn.Conv2d(3, 4, 2, dtype=torch.float64).to(memory_format=torch.channels_last)
    both = Net()
    both.conv = conv
    model = wrap(both)
    for step in range(3):
        model.zero_grad()
        if rank == step:
            model(data(rank), "a").sum().backward()
        else:
            model(data(rank, shape=(2, 3, 4, 4)), lambda net, x: net.conv(x)).sum().backward()
        assert conv.weight.grad is None or conv.weight.grad.stride() == conv.weight.stride()
        yield both


@script
def a_gradient_type_of_its_own(wrap, rank):
    net = Net(dtype=torch.bfloat16)
    net.a.weight.grad_dtype = torch.float32
    model = wrap(net)
    for step in range(2):
        model(data(rank, step, dtype=torch.bfloat16), "a").sum().backward()
        yield net


@pytest.mark.parametrize("transport", [pytest.param("shm", marks=pytest.mark.any_device), "gloo"])
@pytest.mark.parametrize("size", [2, 3])
def test_rule_one(size, transport):
    def each():
        for function in SCRIPTS:
            try:
                check_rule_one(function)
            except Exception as error:
                raise AssertionError(function.__name__) from error

    ranks.run(each, size, backend="gloo", env={"BRIGADE_TRANSPORT": transport})
