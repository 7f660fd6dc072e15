"""Times torch.distributed's collectives on the brigade backend and on Gloo, in one run.

mpirun -np 2 --bind-to none .venv/bin/python bench/backend.py
"""

import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

import brigade

SIZES = [4 << 10, 64 << 10, 1 << 20, 4 << 20, 25 << 20, 100 << 20]
ROUNDS = 9

Call = Callable[[torch.Tensor, dist.ProcessGroup], object]


def all_reduce(tensor: torch.Tensor, group: dist.ProcessGroup) -> None:
    dist.all_reduce(tensor, group=group)


def all_reduce_async(tensor: torch.Tensor, group: dist.ProcessGroup) -> None:
    dist.all_reduce(tensor, group=group, async_op=True).wait()


def seconds_a_call(call: Call, tensors: torch.Tensor, group: dist.ProcessGroup) -> float:
    """The slowest rank's mean, over one call for each row."""
    rows = tensors.fill_(dist.get_rank() + 1).unbind()
    dist.barrier()
    start = time.perf_counter()
    for row in rows:
        call(row, group)
    elapsed = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    expected = sum(range(1, dist.get_world_size() + 1))
    if [bound.item() for bound in tensors.aminmax()] != [expected, expected]:
        raise RuntimeError(f"{dist.get_backend(group)} gave a wrong sum")
    return elapsed.item() / len(rows)


def main() -> None:
    torch.set_num_threads(1)
    brigade.init()
    groups = [dist.new_group(backend=backend) for backend in ["brigade", "gloo"]]
    show = print if dist.get_rank() == 0 else lambda _: None
    show(f"{'call':<18}{'KiB':>8}{'brigade, us':>14}{'gloo, us':>12}{'ratio':>8}")
    for call in [all_reduce, all_reduce_async]:
        for size in SIZES:
            # Many tensors in turn, so that the large ones are not in a cache.
            tensors = torch.empty(min(50, (200 << 20) // size), size // 4)
            rounds = [[seconds_a_call(call, tensors, g) for g in groups] for _ in range(ROUNDS)]
            ours, gloos = (statistics.median(times) * 1e6 for times in zip(*rounds, strict=True))
            show(
                f"{call.__name__:<18}{size >> 10:>8}{ours:>14.1f}{gloos:>12.1f}{gloos / ours:>8.1f}"
            )


if __name__ == "__main__":
    main()
