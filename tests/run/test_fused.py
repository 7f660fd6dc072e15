"""`--optim` leaves a script its optimizer, and changes only which kernel does the update."""

import copy

import numpy as np
import pytest
import torch
from support import ranks
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from brigade._run import optimizers

pytestmark = pytest.mark.any_device

KINDS = [
    ("Adam", {"weight_decay": 0.1, "maximize": True}),
    ("AdamW", {"amsgrad": 1, "eps": np.float32(1e-6)}),
    ("SGD", {"weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "dampening": 0.5}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
]


class Fused(TorchDispatchMode):
    """Counts the parameters that fused kernels are given."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += len(args[0]) if "_fused_" in str(function) else 0
        return function(*args, **kwargs or {})


def like_torch(script):
    """`script()` must return the same with and without --optim. Returns the count of `Fused`."""

    def compare():
        torch.manual_seed(0)
        expected = script()
        optimizers.replace()
        torch.manual_seed(0)
        with Fused() as fused:
            found = script()
        torch.testing.assert_close(found, expected)
        return fused.count

    return ranks.run(compare, 1, backend=None)[0]


def step(optimizer, gradient=torch.randn_like):
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = gradient(parameter)
    optimizer.step()


@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_all_that_a_script_holds_stays_live(kind, options):
    def script():
        convolution = torch.randn(4, 3, 2, 2).contiguous(memory_format=torch.channels_last)
        tensors = torch.randn(5, 7), torch.randn(3).double(), torch.randn(()), convolution
        weights = [*map(nn.Parameter, tensors)]
        optimizer = getattr(torch.optim, kind)(weights[:-1], 0.1, **options)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        step(optimizer)
        optimizer.param_groups[0]["params"].append(weights[-1])  # its state begins a step late
        held = optimizer.state_dict()["state"]
        for _ in range(3):
            step(optimizer)
            schedule.step()
            for entry in held.values():
                next(reversed(entry.values())).mul_(0.5)
        assert type(optimizer) is getattr(torch.optim, kind)
        saved = optimizer.state_dict()
        return weights, [weight.grad for weight in weights], held, saved, copy.deepcopy(saved)

    # torch makes a momentum buffer, in each parameter's first step.
    assert like_torch(script) == (11 if "momentum" in options else 15)


@pytest.mark.parametrize(("kind", "options"), [KINDS[0], KINDS[3]])
def test_tensors_that_the_kernel_would_get_wrong_are_left_to_torch(kind, options):
    def script():
        odd = [
            torch.randn(6, 6),  # its gradient is transposed
            torch.randn(8, 8)[::2, 1:],
            torch.randn(100).bfloat16(),
            torch.randn(4, dtype=torch.complex64),
            torch.randn(0),
        ]
        weights = [nn.Parameter(tensor) for tensor in (*odd, torch.randn(9))]
        optimizer = getattr(torch.optim, kind)(weights, 0.1, **options)
        for _ in range(3):
            step(optimizer, lambda p: torch.randn_like(p).t() if len(p) == 6 else p.detach() * 2)
        return weights, optimizer.state_dict()

    assert like_torch(script) == (2 if "momentum" in options else 3)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize(
    ("make", "gradient"),
    [
        (lambda p: torch.optim.Adam([p, p]), torch.randn_like),
        (lambda p: torch.optim.Adam([p], torch.tensor(0.1)), torch.randn_like),
        (lambda p: torch.optim.Adam([p], foreach=False), torch.randn_like),
        (lambda p: torch.optim.SGD([p], 0.1), lambda p: torch.randn_like(p).to_sparse()),
    ],
)
def test_steps_that_are_special_stay_torchs(make, gradient):
    def script():
        optimizer = make(weight := nn.Parameter(torch.randn(9)))
        for _ in range(2):
            step(optimizer, gradient)
        return weight

    assert like_torch(script) == 0


def test_autograd_sees_that_the_weights_have_changed():
    def script():
        optimizer = torch.optim.AdamW([weight := nn.Parameter(torch.randn(9))])
        stale = weight.square().sum()
        step(optimizer)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()
        return weight

    assert like_torch(script) == 1
