"""Checks the cost model of docs/scaling.md: times one bucket and the round's close between hosts.

Example, where the link's figures are those of hosts.sh:
  HOST_RANKS="1 1 1 1" HOST_RATE=200mbit tests/support/hosts.sh \\
      python bench/cost.py 16MiB --mbit 200

Each rank must have a host of its own.
"""

import argparse
import math
import statistics
import time

import torch
import torch.distributed as dist
from torch import Tensor, nn

import brigade

TCP_SHARE = 1448 / 1514  # of a frame
# The bytes of a bucket, and its trips with the close's.
BUCKETS = {"4KiB": (4 << 10, 2), "16MiB": (16 << 20, 4)}


class Scale(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(count))

    def forward(self, gradient: Tensor) -> Tensor:
        return self.weight @ gradient


def seconds_after_the_gradient(size: int, rounds: int) -> float:
    """The median on the rank that was ready last, which is the one that waits least."""
    module = Scale(size // 4)
    ready: list[float] = []
    module.weight.register_hook(lambda _: ready.append(time.perf_counter()))
    model = brigade.DistributedDataParallel(module)
    times = []
    for _ in range(2 + rounds):
        model.zero_grad()
        model(torch.full((size // 4,), 2.0 * dist.get_rank())).backward()
        times.append(time.perf_counter() - ready[-1])
        assert module.weight.grad is not None
        if not module.weight.grad.eq(dist.get_world_size() - 1).all():
            raise SystemExit("the mean is wrong")
    dist.all_reduce(least := torch.tensor(times[2:]), dist.ReduceOp.MIN)
    return statistics.median(least.tolist())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("bucket", choices=BUCKETS)
    parser.add_argument(
        "--mbit", type=float, default=math.inf, help="of each host's link, a second"
    )
    parser.add_argument("--delay-ms", type=float, default=0, help="one way")
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    brigade.init()
    hosts = dist.get_world_size()
    size, trips = BUCKETS[arguments.bucket]
    wire = 2 * (hosts - 1) / hosts * size / (arguments.mbit * 1e6 / 8 * TCP_SHARE)
    predicted = trips * arguments.delay_ms + 1e3 * wire
    measured = 1e3 * seconds_after_the_gradient(size, 5 if size > 1 << 20 else 30)
    if dist.get_rank() == 0:
        print(f"{hosts} hosts: predicted {predicted:.1f} ms, took {measured:.1f} ms")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
