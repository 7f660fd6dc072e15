"""Models, gradients and optimizers on several streams, and on several cards a rank."""

import pytest
import torch
import torch.distributed as dist
from support import gpus, ranks
from support.gpus import GPU, batch, contexts, delay, on_gpus
from support.oracle import Net, assert_equal_on_all_ranks, check_rule_one, data
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.utils.checkpoint import checkpoint

import brigade

pytestmark = gpus.MARKS

EVERY_KIND = [
    *("grad", "local_grad", "param", "exp_avg", "exp_avg_sq", "update", "ratio", "direction"),
    *("delta", "noise_scale", "activation", "activation_grad"),
]


def branching(side):
    """A path on which layer c runs on that stream, beside layer b."""

    def path(net, x):
        main = torch.cuda.current_stream()
        x = net.a(x).tanh()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            y = net.c(x).tanh()
        x.record_stream(side)
        z = net.b(x).tanh()
        main.wait_stream(side)
        y.record_stream(main)
        return net.d(y + z)

    return path


def two_streams(wrap, rank, hook=None, used_before=False):
    net, path = Net().to(GPU), branching(torch.cuda.Stream())
    # Autograd accumulates on the stream on which a parameter joined a graph that is still alive.
    loss = net(batch(0, rank), path) if used_before else None
    model = wrap(net, bucket_tensors=3)
    if hook and wrap is brigade.DistributedDataParallel:
        model.register_comm_hook(None, hook)
    for step in range(5):
        model.zero_grad(set_to_none=step != 3)
        loss = model(batch(step, rank), path).sum()
        delay()
        loss.backward()
        yield model.module


def two_streams_that_accumulate(wrap, rank, hook=None):
    return two_streams(wrap, rank, hook, used_before=True)


def two_streams_and_a_hook(wrap, rank):
    return two_streams_that_accumulate(wrap, rank, default_hooks.allreduce_hook)


def two_streams_and_late_parts(wrap, rank):
    model, path = wrap(Net().to(GPU), bucket_tensors=1), branching(torch.cuda.Stream())

    def twice(net, x):
        for _ in range(2):
            x = checkpoint(path, net, x, use_reentrant=True)
        return x

    for step, chosen in enumerate([path, path, twice, twice]):
        model.zero_grad()
        model(batch(step, rank).requires_grad_(), chosen).sum().backward()
        yield model.module


def a_nested_backward_that_ends_on_another_thread(wrap, rank):
    """The CPU's thread starts it, and the GPU's ends it. The round opens inside it."""
    model = wrap(Net().to(GPU), bucket_tensors=2)

    def path(net, x):
        return checkpoint(lambda y: net.b(y).cpu(), net.a(x), use_reentrant=True)

    for step in range(3):
        model.zero_grad()
        model(batch(step, rank))  # so the next backward averages
        model.module(batch(step, rank), path).sum().backward()
        yield model.module


def backward_outside_the_forwards_stream(wrap, rank):
    model, side = wrap(Net().to(GPU), bucket_tensors=2), torch.cuda.Stream()
    for step in range(4):
        model.zero_grad(set_to_none=step != 2)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            delay()
            loss = model(batch(step, rank)).sum()
        torch.cuda.current_stream().wait_stream(side)
        loss.backward()
        yield model.module


def moved_after_wrapping(wrap, rank):
    model = wrap(Net(), bucket_tensors=2)
    for step, device in enumerate(["cpu", GPU, GPU, "cpu", GPU]):
        model.zero_grad()
        model.to(device)(data(step, rank).to(device)).sum().backward()
        yield model.module


@pytest.mark.parametrize(
    "script",
    [
        two_streams,
        two_streams_that_accumulate,
        two_streams_and_a_hook,
        two_streams_and_late_parts,
        a_nested_backward_that_ends_on_another_thread,
        backward_outside_the_forwards_stream,
        moved_after_wrapping,
    ],
)
def test_gradients_are_the_mean(script):
    on_gpus(lambda: check_rule_one(script))


@pytest.mark.parametrize("batched", [False, True])
# torch's newer backend keeps no memory for a dropped receive, whether or not it is a gradient's.
@pytest.mark.parametrize(
    "message", ["send", *["receive"] * (not hasattr(dist, "ProcessGroupNCCL2"))]
)
def test_the_next_step_leaves_a_gradient_alone_that_a_dropped_message_still_uses(message, batched):
    """Rank 0's gradient is in the message, and rank 1 comes to its end of that a step late."""

    def rank():
        layer = nn.Linear(1 << 18, 1, bias=False, device=GPU)
        model, group = brigade.DistributedDataParallel(layer), dist.new_group()
        number, other = dist.get_rank(), torch.full_like(layer.weight, -1)

        def start(tensor):
            call = dist.isend if (message == "send") == (number == 0) else dist.irecv
            if batched:
                return dist.batch_isend_irecv([dist.P2POp(call, tensor, 1 - number, group)])[0]
            return call(tensor, 1 - number, group)

        start(other.clone()).wait()  # NCCL connects
        for step in range(4):
            model.zero_grad()
            model(torch.full((1 << 18,), step, dtype=torch.float32, device=GPU)).backward()
            if (number, step) == (0, 2):
                start(layer.weight.grad)
        if number == 1:
            start(other).wait()
        torch.cuda.synchronize()
        return layer.weight.grad.unique().tolist(), other.unique().tolist()

    assert on_gpus(rank) == [([3], [-1]), ([3], [2 if message == "send" else -1])]


def test_a_gradient_may_be_sent_and_received_on_a_side_stream():
    def rank():
        layer, number = nn.Linear(1000, 1, bias=False, device=GPU), dist.get_rank()
        model, side, seen = brigade.DistributedDataParallel(layer), torch.cuda.Stream(), []
        for step in range(4):
            model(torch.full((1000,), step, dtype=torch.float32, device=GPU)).backward()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                delay()
                work = (dist.irecv if number else dist.isend)(layer.weight.grad, 1 - number)
            if number == 1:
                work.wait()
                delay()
                seen.append(layer.weight.grad.clone())
            del work
            model.zero_grad()
            with torch.cuda.stream(side):  # takes the gradient's memory, if that is free
                side.synchronize() if number else None
                [torch.full((1000,), -1.0, device=GPU) for _ in range(3)]
        return [values.unique().tolist() for values in seen]

    assert on_gpus(rank) == [[], [[0], [1], [2], [3]]]


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, brigade.optim.AdamW])
@pytest.mark.parametrize("where", ["all", "branch", "step"])
def test_the_monitor_and_the_optimizer_follow_a_side_stream(where, optimizer):
    def run(on_side):
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
        net = Net(dtype=torch.float32).to(GPU)
        net.register_buffer("seen", torch.zeros(3, device=GPU))
        model = brigade.DistributedDataParallel(net, bucket_tensors=2)
        update, scaler = optimizer(net.parameters()), torch.amp.GradScaler(init_scale=4)
        records = []
        monitor = brigade.Monitor(model, update, watch=EVERY_KIND, on_records=records.extend)
        path = branching(side if on_side == "branch" else main)
        side.wait_stream(main)
        with torch.cuda.stream(side if on_side == "all" else main):
            for step in range(4):
                update.zero_grad()
                x = batch(step, dist.get_rank(), dtype=torch.float32)
                scaler.scale(model(x, path).sum()).backward()
                current = torch.cuda.current_stream()
                stepping = side if on_side == "step" and step % 2 else current
                stepping.wait_stream(current)
                with torch.cuda.stream(stepping):
                    scaler.step(update)
                    scaler.update()
                current.wait_stream(stepping)
        monitor.close()
        torch.cuda.synchronize()
        figures = [(r.step, r.kind, r.name, repr(r.norm)) for r in records if r.kind in EVERY_KIND]
        return [p.tolist() for p in net.parameters()], sorted(figures)

    def rank():
        expected = run(None)
        assert run(where) == expected and len(expected[1]) > 100

    on_gpus(rank)


@gpus.needs(4)
def test_a_model_may_lie_on_two_cards_of_each_rank():
    def path(net, x):
        x = net.b(net.a(x.to(net.a.weight.device)))
        return net.d(net.c(x.to(net.c.weight.device)))

    def rank():
        number, net, alone = dist.get_rank(), Net(), Net()
        for index, layer in enumerate(net.children()):
            layer.to(2 * number + index // 2)
        model = brigade.DistributedDataParallel(net, bucket_tensors=2)
        ours = brigade.optim.AdamW(net.parameters(), max_grad_norm=1e9)
        theirs = torch.optim.AdamW(alone.parameters())
        monitor = brigade.Monitor(model, ours, watch=EVERY_KIND)
        for step in range(4):
            ours.zero_grad(), theirs.zero_grad()
            model(data(step, number), path).sum().backward()
            (sum(alone(data(step, rank), path).sum() for rank in range(2)) / 2).backward()
            ours.step(), theirs.step()
        assert {record.step for record in monitor.latest()} == {4}
        torch.testing.assert_close([p.cpu() for p in net.parameters()], list(alone.parameters()))

    ranks.run(rank, 2)


@gpus.needs(3)
def test_the_monitor_and_the_optimizer_make_no_context_on_another_gpu():
    def rank():
        own = 1 + dist.get_rank()
        net = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6)).to(own)
        model = brigade.DistributedDataParallel(net)
        optimizer = brigade.optim.AdamW(net.parameters(), max_grad_norm=1.0)
        monitor = brigade.Monitor(model, optimizer, watch=EVERY_KIND)
        for step in range(3):
            optimizer.zero_grad()
            model(data(step).float().to(own)).sum().backward()
            optimizer.step()
        monitor.latest(), optimizer.state_dict()
        return contexts()

    assert ranks.run(rank, 2) == [[1], [2]]


@gpus.needs(4)
def test_the_monitors_ranks_meet_on_nccl_whichever_card_is_current():
    def rank():
        number = dist.get_rank()
        torch.cuda.set_device(2 * number)
        model = brigade.DistributedDataParallel(Net().to(GPU))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        monitor = brigade.Monitor(model, optimizer, on_nonfinite="raise")
        for step in range(3):
            optimizer.zero_grad()
            model(batch(step, number)).sum().backward()
            with torch.cuda.device(2 * number + (step == 1 + number)):
                optimizer.step()
        return {record.step for record in monitor.latest()}

    assert ranks.run(rank, 2, backend="nccl") == [{3}, {3}]


def test_a_loader_may_fork_its_workers_and_pin_its_batches():
    def rank():
        model = brigade.DistributedDataParallel(Net().to(GPU))
        optimizer = brigade.optim.AdamW(model.parameters())
        rows = list(data(dist.get_rank(), shape=(8, 6)))
        for _ in range(2):
            for x in torch.utils.data.DataLoader(rows, 2, num_workers=1, pin_memory=True):
                optimizer.zero_grad()
                model(x.to(GPU, non_blocking=True)).sum().backward()
                optimizer.step()
        assert_equal_on_all_ranks(model.module.a.weight)

    on_gpus(rank)


def test_a_model_that_is_wrapped_on_a_side_stream_is_ready_for_any_stream():
    """Lightning does that, and has no stream wait for the other."""

    def rank():
        layer = nn.Linear(6, 6, device=GPU)
        nn.init.constant_(layer.weight, dist.get_rank() + 1)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            model = brigade.DistributedDataParallel(layer)
        return model.module.weight.unique().tolist()

    assert on_gpus(rank) == [[1], [1]]
