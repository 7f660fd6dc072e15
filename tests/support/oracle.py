"""The oracle for the wrapper: one process that plays every rank, and averages in float64."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn

import brigade


class Alone(nn.Module):
    """A wrapper that does nothing."""

    def __init__(self, module, **_):
        super().__init__()
        self.module = module

    def forward(self, *args, **kwargs):
        return self.module(*args, **kwargs)

    no_sync = staticmethod(contextlib.nullcontext)


class Net(nn.Module):
    """Linear layers a, b, c and d. The forward runs those that it is told to, or a function."""

    def __init__(self, width=6, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        for name in "abcd":
            self.add_module(name, nn.Linear(width, width, dtype=dtype))

    def forward(self, x, path="abcd"):
        if callable(path):
            return path(self, x)
        for name in path:
            x = getattr(self, name)(x).tanh()
        return x


def data(*seed, shape=(3, 6), dtype=torch.float64):
    generator = torch.Generator().manual_seed(hash(seed) % 2**31)
    values = torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
    return values.to(torch.get_default_device(), dtype)


def assert_next_step_is_right(model):
    model.zero_grad(set_to_none=False)
    model(data(dist.get_rank())).sum().backward()
    alone = Net()
    size = dist.get_world_size()
    (sum(alone(data(rank)).sum() for rank in range(size)) / size).backward()
    for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


def check_rule_one(script, units=None):
    """Runs `script(wrap, rank)` on this rank, and checks its gradients at every yield.

    The script is a generator that yields its module after each backward that synchronises. Each
    `.grad` must then be the mean of what the ranks would have had alone, and equal on all ranks.
    `units` is an absolute tolerance, in each type's epsilon, in place of torch's default.
    """
    alone = [script(Alone, rank) for rank in range(dist.get_world_size())]
    steps = 0
    for module in script(brigade.DistributedDataParallel, dist.get_rank()):
        twins = [dict(next(rank).named_parameters()) for rank in alone]
        for name, parameter in sorted(module.named_parameters(), key=lambda named: named[0]):
            expected = _mean([twin[name].grad for twin in twins])
            tolerance = (
                {"rtol": 0, "atol": units * torch.finfo(parameter.dtype).eps} if units else {}
            )
            torch.testing.assert_close(
                parameter.grad, expected, **tolerance, msg=_about(name, steps)
            )
            if expected is not None:
                assert_equal_on_all_ranks(parameter.grad.to_dense())
                # The twins go on from the same bits, so that rounding does not add up.
                for twin in twins:
                    twin[name].grad = parameter.grad.detach().clone()
        steps += 1
    assert steps > 0


def assert_equal_on_all_ranks(tensor, group=None):
    if tensor.numel() == 0:
        return
    bits = tensor.detach().resolve_conj().reshape(-1).contiguous().view(torch.uint8)
    gathered = [torch.empty_like(bits) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, bits, group)
    assert all(torch.equal(theirs, bits) for theirs in gathered)


def _about(name, step):
    return lambda message: f"{name} after backward {step}: {message}"


def _mean(gradients):
    present = [gradient.detach() for gradient in gradients if gradient is not None]
    if not present:
        return None
    wide = torch.promote_types(present[0].dtype, torch.float64)
    if not all(gradient.is_sparse for gradient in present):
        present = [gradient.to_dense() for gradient in present]
    total = sum((gradient.to(wide) for gradient in present[1:]), present[0].to(wide))
    mean = (total / len(gradients)).to(present[0].dtype)
    return mean.coalesce() if mean.is_sparse else mean
