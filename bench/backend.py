"""Times torch.distributed's collectives on the brigade backend and on Gloo, in one run.

Example:
  mpirun -np 2 --bind-to none python bench/backend.py

It prints a line of JSON for each size: the seconds of a call on brigade, and on Gloo.
"""

import json
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

import brigade

SIZES = {f"{n}KiB": n << 10 for n in (4, 64)} | {f"{n}MiB": n << 20 for n in (1, 4, 25, 100)}
ROUNDS = 9

Call = Callable[[torch.Tensor, dist.ProcessGroup], object]


def all_reduce(tensor: torch.Tensor, group: dist.ProcessGroup) -> None:
    dist.all_reduce(tensor, group=group)


def all_reduce_async(tensor: torch.Tensor, group: dist.ProcessGroup) -> None:
    work = dist.all_reduce(tensor, group=group, async_op=True)
    assert work is not None
    work.wait()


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
    for name, size in SIZES.items():
        # Many tensors in turn, so that the large ones are not in a cache.
        tensors = torch.empty(min(50, (200 << 20) // size), size // 4)
        line: dict[str, object] = {"size": name}
        for call in [all_reduce, all_reduce_async]:
            rounds = [[seconds_a_call(call, tensors, g) for g in groups] for _ in range(ROUNDS)]
            line[call.__name__] = [statistics.median(times) for times in zip(*rounds, strict=True)]
        if dist.get_rank() == 0:
            print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
