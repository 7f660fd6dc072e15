"""Times steps and collectives between hosts, beside stock DDP and Gloo in the same processes.

Examples:
  mpirun --host a:8,b:8 --bind-to none python bench/network.py
  HOST_RANKS="1 1" HOST_LAUNCHER=torchrun tests/support/hosts.sh python bench/network.py step

The contenders take turns, in shuffled order, and every result is verified. A time is the median of
the slowest rank's. For a step, stock is the faster of its buckets of 5 and of 25 MiB.
"""

import argparse
import functools
import json
import random
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from step import WARM_UP, gloo, together
from torch import Tensor, nn

import brigade

BYTES = 25 << 20

Times = tuple[float, float]  # stock's and brigade's, in ms
# Given a tensor of this rank's number plus one, it returns the result and what that must be.
Collective = Callable[[Tensor, dist.ProcessGroup | None], tuple[Tensor, float]]


def step(width: int, layers: int, variant: str, rounds: int) -> Times:
    torch.manual_seed(0)
    module = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    batch = torch.randn(1, width).roll(dist.get_rank(), -1)
    results = together(module, batch, ["gloo-5", "gloo-25", variant], rounds)
    medians = {name: figures["step_ms"][1] for name, figures in results.items()}
    return min(medians["gloo-5"], medians["gloo-25"]), medians[variant]


def total() -> float:
    return sum(range(1, dist.get_world_size() + 1))


def own_part(data: Tensor) -> Tensor:
    return data.view(dist.get_world_size(), -1)[dist.get_rank()]


def all_reduce(data: Tensor, group: dist.ProcessGroup | None) -> tuple[Tensor, float]:
    dist.all_reduce(data, group=group)
    return data, total()


def reduce_scatter(data: Tensor, group: dist.ProcessGroup | None) -> tuple[Tensor, float]:
    dist.reduce_scatter_tensor(own_part(data), data, group=group)
    return own_part(data), total()


def all_gather(data: Tensor, group: dist.ProcessGroup | None) -> tuple[Tensor, float]:
    dist.all_gather_into_tensor(data, own_part(data), group=group)
    peer = (dist.get_rank() + 1) % dist.get_world_size()
    return data.view(dist.get_world_size(), -1)[peer], peer + 1


def broadcast(data: Tensor, group: dist.ProcessGroup | None) -> tuple[Tensor, float]:
    dist.broadcast(data, 0, group=group)
    return data, 1


def collective(call: Collective, dtype: torch.dtype, rounds: int) -> Times:
    size = dist.get_world_size()
    data = torch.empty(BYTES // dtype.itemsize // size * size, dtype=dtype)
    times: dict[dist.ProcessGroup | None, list[float]] = {gloo(): [], None: []}
    order = random.Random(0)  # the same on every rank
    for _ in range(WARM_UP + rounds):
        for group in order.sample(list(times), 2):
            data.fill_(dist.get_rank() + 1)
            dist.barrier()
            start = time.perf_counter()
            result, expected = call(data, group)
            times[group].append(slowest(time.perf_counter() - start))
            if [bound.item() for bound in result.aminmax()] != [expected, expected]:
                raise SystemExit(f"{call.__name__} on {dist.get_backend(group)} is wrong")
    stock, ours = (1e3 * statistics.median(each[WARM_UP:]) for each in times.values())
    return stock, ours


def groups(rounds: int) -> Times:
    """200 calls of new_group. The last group is then checked."""
    times: dict[str, list[float]] = {"gloo": [], "brigade": []}
    for backend in [*times] * max(rounds // 8, 1):
        dist.barrier()
        start = time.perf_counter()
        made = [dist.new_group(backend=backend) for _ in range(200)]
        times[backend].append(slowest(time.perf_counter() - start))
        result, expected = all_reduce(torch.tensor([dist.get_rank() + 1.0]), made[-1])
        if result.item() != expected:
            raise SystemExit(f"a new group on {backend} gave a wrong sum")
        while made:
            dist.destroy_process_group(made.pop())
    stock, ours = (1e3 * statistics.median(each) for each in times.values())
    return stock, ours


def slowest(seconds: float) -> float:
    dist.all_reduce(value := torch.tensor(seconds), dist.ReduceOp.MAX)
    return value.item()


MEASURES: dict[str, Callable[[int], Times]] = {
    "step": functools.partial(step, 1280, 8, "brigade"),
    "small-step": functools.partial(step, 64, 8, "brigade"),
    "stock-step": functools.partial(step, 1280, 8, "backend"),
    "all-reduce": functools.partial(collective, all_reduce, torch.float32),
    "all-reduce-bf16": functools.partial(collective, all_reduce, torch.bfloat16),
    "reduce-scatter": functools.partial(collective, reduce_scatter, torch.float32),
    "all-gather": functools.partial(collective, all_gather, torch.float32),
    "broadcast": functools.partial(collective, broadcast, torch.float32),
    "groups": groups,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=", ".join(MEASURES))
    parser.add_argument("--rounds", type=int, default=40, help="default: %(default)s")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.measures) - set(MEASURES):
        parser.error(f"there is no measure {unknown.pop()}. Choose from: {', '.join(MEASURES)}")
    if arguments.rounds < 2:
        parser.error("--rounds must be at least 2")

    torch.set_num_threads(1)
    brigade.init()
    for name in arguments.measures or MEASURES:
        stock, ours = MEASURES[name](arguments.rounds)
        line = f"{name:16}stock {stock:8.2f} ms   brigade {ours:8.2f} ms   {stock / ours:.2f} x"
        if dist.get_rank() == 0:
            print(json.dumps({name: [stock, ours]}) if arguments.json else line, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
