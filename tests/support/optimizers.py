"""The oracle for brigade.optim: torch's optimizer on a twin that is given the same gradients."""

import copy

import torch
import torch.distributed as dist
from support.monitoring import place
from support.oracle import Net, assert_equal_on_all_ranks, data
from torch import nn

import brigade

KINDS = ["AdamW", "Adam", "SGD", "Muon"]


class Wide(Net):
    """Its matrices are large enough to be cut among the ranks."""

    def __init__(self, width=70, dtype=torch.float64):
        super().__init__(width, dtype)


def batch(step, width=70, dtype=torch.float64):
    return data(place()[0], step, shape=(3, width), dtype=dtype)


class Pair:
    """`ours` trains `net`, and `theirs` trains `twin`, which is in fp32 for master weights."""

    def __init__(self, kind, net=None, *, twin=None, wrap=None, parameters=None, **options):
        self.net = Wide() if net is None else net
        self.twin = copy.deepcopy(self.net) if twin is None else twin
        self.tolerance = options.pop("tolerance", 1e-9)
        own = {
            key: options.pop(key) for key in options.keys() & {"max_grad_norm", "master_weights"}
        }
        if own.get("master_weights"):
            self.twin.float()
        self.clip, self.steps, self.nets = own.get("max_grad_norm"), 0, (self.net, self.twin)
        if parameters is None:

            def parameters(net):
                return [p for p in net.parameters() if kind != "Muon" or p.dim() == 2]

        options = {"lr": 0.01, **({"momentum": 0.9} if kind == "SGD" else {}), **options}
        if any(isinstance(value, torch.Tensor) for value in options.values()):
            self.tolerance = 1e-5  # torch then computes its constants in fp32
        self.ours = getattr(brigade.optim, kind)(parameters(self.net), **options, **own)
        self.theirs = getattr(torch.optim, kind)(parameters(self.twin), **options)
        self.optimizers = self.ours, self.theirs
        self.model = (wrap or brigade.DistributedDataParallel)(self.net)

    def parameters(self, side):
        return [p for group in self.optimizers[side].param_groups for p in group["params"]]

    def backward(self, path="abcd", loss=lambda loss: loss):
        self.steps += 1
        self.net.zero_grad()
        x = batch(self.steps, dtype=next(self.net.parameters()).dtype)
        loss(self.model(x, path).square().mean().sqrt()).backward()
        for p, twin in zip(self.net.parameters(), self.twin.parameters(), strict=True):
            twin.grad = None if p.grad is None else p.grad.to(twin.dtype, copy=True)

    def follow(self):
        """torch's step, after ours."""
        if self.clip is not None:
            norm = nn.utils.clip_grad_norm_(self.parameters(1), self.clip)
            torch.testing.assert_close(self.ours.grad_norm, norm, check_dtype=False)
        self.theirs.step()

    def step(self, path="abcd"):
        self.backward(path)
        self.ours.step()
        self.follow()
        self.assert_same_weights()

    def train(self, steps):
        for _ in range(steps):
            self.step()

    def assert_same_weights(self):
        for p, twin in zip(self.net.parameters(), self.twin.parameters(), strict=True):
            tolerance = max(self.tolerance, 2 * torch.finfo(p.dtype).eps)
            torch.testing.assert_close(p, twin.to(p.dtype), rtol=tolerance, atol=tolerance / 8)
            if dist.is_initialized():
                assert_equal_on_all_ranks(p)

    def assert_same_state(self):
        ours, theirs = (optimizer.state_dict() for optimizer in self.optimizers)
        assert ours["param_groups"] == theirs["param_groups"]
        torch.testing.assert_close(
            ours["state"],
            theirs["state"],
            rtol=self.tolerance,
            atol=self.tolerance,
            check_device=False,
        )
