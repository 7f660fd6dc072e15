"""The bits of a mean, and the precision policy."""

import itertools

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.oracle import Net, assert_equal_on_all_ranks, data
from torch import nn

from brigade import DistributedDataParallel as DDP

pytestmark = pytest.mark.parametrize("transport", ["shm", "gloo"])


def run(function, size, transport):
    ranks.run(function, size, backend="gloo", env={"BRIGADE_TRANSPORT": transport})


class Given(nn.Module):
    """Gives every parameter of `module` a gradient full of one value."""

    def __init__(self, module):
        super().__init__()
        self.m = module

    def forward(self, value):
        return sum((p.double() * value).sum() for p in self.parameters())


def mean_of(values, dtype, **options):
    model = DDP(Given(nn.Linear(9, 9, dtype=dtype)), **options)
    model(values[dist.get_rank()]).backward()
    assert model.module.m.weight.grad.dtype == dtype
    return model.module.m.weight.grad.unique().item()


def test_an_fp16_mean_neither_overflows_nor_underflows(transport):
    def check():
        assert mean_of([40000, 40000], torch.float16) == 40000
        assert mean_of([40000, 40000], torch.float16, accumulate="native") == 40000
        assert mean_of([40000, 40000], torch.float32, wire_dtype=torch.float16) == 40000
        assert mean_of([2**-24, 2**-24], torch.float16) == 2**-24
        assert mean_of([1, 2], torch.float32, average=False) == 3

    run(check, 2, transport)


def test_a_bf16_mean_is_rounded_once_in_any_order(transport):
    def check():
        model = DDP(Given(nn.Linear(9, 9, dtype=torch.bfloat16)))
        for values in sorted(set(itertools.permutations([256, 1, 1, 0]))):
            model.zero_grad()
            model(values[dist.get_rank()]).backward()
            assert (model.module.m.weight.grad == 64.5).all()

    run(check, 4, transport)


def test_the_bits_do_not_depend_on_the_bucket_size(transport):
    def gradients(megabytes):
        model = DDP(Net(200, torch.float32), bucket_cap_mb=megabytes)
        model(data(dist.get_rank(), shape=(3, 200), dtype=torch.float32)).sum().backward()
        return [p.grad for p in model.parameters()]

    def check():
        for megabytes in (0.001, 0.4):
            torch.testing.assert_close(gradients(megabytes), gradients(25), rtol=0, atol=0)

    run(check, 3, transport)


class LlamaRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2))


class NormalBlock(nn.Linear):
    pass


@pytest.mark.parametrize("wire", [torch.float16, torch.bfloat16])
def test_which_parameters_travel_in_the_wire_type(transport, wire):
    def rounded(**options):
        layers = {
            "embed": nn.Embedding(2, 2),
            "fc": NormalBlock(2, 2, bias=False),
            "head": nn.Linear(2, 2, bias=False),
            "ln": nn.LayerNorm(2, bias=False),
            "rms": LlamaRMSNorm(),
        }
        layers["head"].weight = layers["embed"].weight
        model = DDP(Given(nn.ModuleDict(layers)), wire_dtype=wire, **options)
        model(1 + 2**-14).backward()
        results = {n: p.grad.unique().item() for n, p in model.module.m.named_parameters()}
        assert set(results.values()) <= {1, 1 + 2**-14}
        return {name.removesuffix(".weight") for name, value in results.items() if value == 1}

    def check():
        assert rounded() == {"embed", "fc"}
        assert rounded(wire_allow=["*.fc.*"]) == {"fc"}
        assert rounded(wire_allow=[LlamaRMSNorm, "m.fc.weight"]) == {"rms", "fc"}
        assert rounded(wire_deny=nn.Embedding) == {"fc"}
        assert rounded(wire_deny="*head*") == {"fc"}  # by its other name

    run(check, 2, transport)


@pytest.mark.any_device
def test_an_overflow_on_one_rank_makes_every_scaler_skip_the_step(transport):
    def check():
        model = DDP(Net(dtype=torch.float32), wire_dtype=torch.float16)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scaler = torch.amp.GradScaler(ranks.DEVICE, init_scale=8)
        for step in range(3):
            before = model.module.a.weight.clone()
            optimizer.zero_grad()
            with torch.autocast(ranks.DEVICE, torch.float16):
                loss = model(data(dist.get_rank(), step).float()).float().mean()
            scaler.scale(loss * (1e9 if (step, dist.get_rank()) == (1, 1) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            assert torch.equal(before, model.module.a.weight) == (step == 1)
            assert scaler.get_scale() == (8 if step == 0 else 4)
            assert_equal_on_all_ranks(model.module.a.weight)

    run(check, 3, transport)
