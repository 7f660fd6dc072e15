"""What the tests on GPUs share. They run on real ones, or under `scripts/simulate-gpus`."""

import copy

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.oracle import assert_equal_on_all_ranks, data
from torch.nn.parallel import DistributedDataParallel as StockDDP

import brigade

GPU = "cuda"
# On simulated GPUs: a card runs one collective at a time, and starts them in any order.
CROWDED = {"SIMULATION_ANY_ORDER": "1"}


def needs(count):
    reason = f"needs {count} GPU{'s' * (count > 1)}, or scripts/simulate-gpus"
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=reason)


MARKS = [pytest.mark.gpu, needs(1)]


def on_gpus(function, size=2, **options):
    """Where there are fewer cards than ranks, the ranks share them."""
    return ranks.run(function, size, **{"timeout": 60, "device": GPU, **options})


def batch(*seed, **options):
    return data(*seed, **options).to(GPU)


def delay(times=1):
    """Keeps the current stream busy for about 50 ms each time, so that the host runs ahead."""
    torch.cuda._sleep(100_000_000 * times)


def contexts():
    return [g for g in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(g)]


def train(model, steps, make_batch=batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for step in range(steps):
        optimizer.zero_grad()
        model(make_batch(step, dist.get_rank())).square().mean().backward()
        optimizer.step()


def assert_trains_like_stock(module, make_batch=batch, hook=None, **options):
    twin = copy.deepcopy(module)
    ours = brigade.DistributedDataParallel(module, bucket_tensors=2, **options)
    stock = StockDDP(twin, process_group=dist.new_group(backend="nccl"))
    for model in ours, stock:
        if hook:
            model.register_comm_hook(model.process_group, hook)
        train(model, 10, make_batch)
    for mine, theirs in zip(module.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(mine, theirs)
        assert_equal_on_all_ranks(mine)
