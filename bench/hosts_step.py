"""A ResNet-50 training step across hosts: brigade beside torch's own DDP on Gloo.

Example, with two hosts on this machine (it takes root):
  HOST_RATE=1gbit tests/support/two_hosts.sh python bench/hosts_step.py
"""

import argparse
import copy
import random
import statistics
import time

import brigade
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as StockDDP
from torchvision import models  # type: ignore


def contenders(module: nn.Module) -> dict[str, nn.Module]:
    gloo = dist.new_group(backend="gloo")
    found: dict[str, nn.Module] = {
        f"stock, {size} MiB": StockDDP(
            copy.deepcopy(module),
            process_group=gloo,
            bucket_cap_mb=size,
            gradient_as_bucket_view=True,
            init_sync=False,
        )
        for size in (5, 25)
    }
    for name, wire in (("brigade", None), ("brigade, bf16 wire", "bf16")):
        found[name] = brigade.DistributedDataParallel(
            copy.deepcopy(module), bucket_cap_mb=5, wire_dtype=wire, init_sync=False
        )
    return found


def timed_step(model: nn.Module, batch: Tensor) -> float:
    """Seconds for forward and backward, on the slowest rank."""
    model.zero_grad()
    dist.barrier()
    start = time.perf_counter()
    model(batch).square().mean().backward()
    seconds = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def verify(found: dict[str, nn.Module]) -> None:
    def gradient(model: nn.Module) -> Tensor:
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])

    expected = gradient(next(iter(found.values())))
    for name, model in found.items():
        error = (gradient(model) - expected).norm() / expected.norm()
        if not error < (1e-2 if "bf16" in name else 1e-5):
            raise RuntimeError(f"{name}: the gradients are off by {error:.2g} of their norm")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    brigade.init()
    torch.manual_seed(0)
    found = contenders(models.resnet50())
    batch = torch.randn(2, 3, 64, 64, generator=torch.manual_seed(dist.get_rank()))

    times: dict[str, list[float]] = {name: [] for name in found}
    order = random.Random(0)
    for number in range(-2, arguments.rounds):  # both kinds re-plan after their first step
        for name in order.sample(list(found), len(found)):
            seconds = timed_step(found[name], batch)
            times[name] += [seconds] * (number >= 0)
    verify(found)

    stock = min(statistics.median(t) for name, t in times.items() if name.startswith("stock"))
    for name, all_times in times.items() if dist.get_rank() == 0 else ():
        median = statistics.median(all_times)
        print(
            f"{name:20} {median * 1e3:7.0f} ms ({min(all_times) * 1e3:.0f} to "
            f"{max(all_times) * 1e3:.0f})  {stock / median:.2f} x tuned stock"
        )


if __name__ == "__main__":
    main()
