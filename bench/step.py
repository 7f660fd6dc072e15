"""What averaging adds to a training step on CPUs: brigade beside torch's own DDP.

Examples:
  mpirun -np 2 --bind-to none python bench/step.py --model resnet50
  mpirun -np 2 --bind-to none python bench/step.py --model mlp --alone brigade
  HOST_RATE=1gbit tests/support/hosts.sh python bench/step.py --variants gloo-5 brigade-5

The variants live in the same processes, and take one forward and backward each in every round, in
shuffled order. A step takes as long as on its slowest rank. A variant's overhead is its step less
the same round's step with no averaging. Each figure is a median, with its quartiles.

With --alone one variant has the processes to itself, and a step includes fused AdamW. That also
gives the job's peak memory, with shared pages counted once.
"""

import argparse
import copy
import functools
import json
import random
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from models import MODELS
from torch import Tensor, nn

import brigade

WARM_UP = 3  # both reducers plan again after their first step


@functools.cache
def gloo() -> dist.ProcessGroup:
    return dist.new_group(backend="gloo")


def stock(module: nn.Module, group: dist.ProcessGroup | None, megabytes: int) -> nn.Module:
    return nn.parallel.DistributedDataParallel(
        module, process_group=group, bucket_cap_mb=megabytes, gradient_as_bucket_view=True
    )


VARIANTS: dict[str, Callable[[nn.Module], nn.Module]] = {
    "none": lambda module: module,
    "gloo-5": lambda module: stock(module, gloo(), 5),
    "gloo-25": lambda module: stock(module, gloo(), 25),
    "backend": lambda module: stock(module, None, 25),
    "brigade": brigade.DistributedDataParallel,
    "brigade-5": functools.partial(brigade.DistributedDataParallel, bucket_cap_mb=5),
    "brigade-5-bf16": functools.partial(
        brigade.DistributedDataParallel, bucket_cap_mb=5, wire_dtype="bf16"
    ),
}


def timed_step(model: nn.Module, batch: Tensor, update: Callable[[], object] | None) -> float:
    dist.barrier()
    start = time.perf_counter()
    model.zero_grad()
    model(batch).square().mean().backward()
    if update is not None:
        update()
    seconds = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def verify(name: str, model: nn.Module, plain: nn.Module) -> None:
    """Against Gloo's mean of the gradients that `plain` holds."""
    error = norm = 0.0
    for ours, own in zip(model.parameters(), plain.parameters(), strict=True):
        assert ours.grad is not None and own.grad is not None
        mean = own.grad / dist.get_world_size()
        dist.all_reduce(mean, group=gloo())
        error += (ours.grad - mean).square().sum().item()
        norm += mean.square().sum().item()
    if not (off := (error / norm) ** 0.5) < (1e-2 if "bf16" in name else 1e-5):
        raise SystemExit(f"{name}: the gradients are off by {off:.2g} of their norm")


def quartiles(seconds: list[float]) -> list[float]:
    return [1e3 * value for value in statistics.quantiles(seconds, method="inclusive")]


def together(module: nn.Module, batch: Tensor, names: list[str], rounds: int) -> dict[str, dict]:
    models = {name: VARIANTS[name](copy.deepcopy(module)) for name in names if name != "none"}
    models = {"none": module, **models}
    times: dict[str, list[float]] = {name: [] for name in models}
    order = random.Random(0)  # the same on every rank
    for _ in range(WARM_UP + rounds):
        for name in order.sample(list(models), len(models)):
            times[name].append(timed_step(models[name], batch, None))
    results = {}
    for name, model in models.items():
        extras = [a - b for a, b in zip(times[name], times["none"], strict=True)]
        results[name] = {"step_ms": quartiles(times[name][WARM_UP:])}
        if model is not module:
            verify(name, model, module)
            results[name]["overhead_ms"] = quartiles(extras[WARM_UP:])
    return results


def kibibytes(file: str, field: str) -> int:
    return int(re.findall(rf"^{field}:\s+(\d+)", Path("/proc/self", file).read_text(), re.M)[0])


def alone(module: nn.Module, batch: Tensor, name: str, rounds: int) -> dict[str, dict]:
    model = VARIANTS[name](module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    for _ in range(WARM_UP):
        timed_step(model, batch, optimizer.step)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    times = [timed_step(model, batch, optimizer.step) for _ in range(rounds)]
    # Shared pages do not come and go in a step, so all that has gone since the peak was private.
    gone = kibibytes("status", "VmHWM") - kibibytes("status", "VmRSS")
    peak = torch.tensor(kibibytes("smaps_rollup", "Pss") + gone)
    dist.all_reduce(peak)
    if name != "none":
        plain = copy.deepcopy(module)
        for each in (plain, model):
            timed_step(each, batch, None)
        verify(name, model, plain)
    return {name: {"step_ms": quartiles(times), "peak_mib": peak.item() / 1024}}


def describe(name: str, figures: dict) -> str:
    line = f"{name:16}"
    for key, value in figures.items():
        label, unit = key.split("_")
        text = (
            "{1:7.1f} ms ({0:.1f} to {2:.1f})".format(*value)
            if unit == "ms"
            else f"{value:.0f} MiB"
        )
        line += f"{label} {text:32}"
    return line.rstrip()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", choices=MODELS, default="resnet50")
    parser.add_argument("--batch", choices=["small", "large"], default="small")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS)[:5])
    which.add_argument("--alone", choices=VARIANTS)
    parser.add_argument("--rounds", type=int, default=60, help="default: %(default)s")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if arguments.rounds < 2:
        parser.error("--rounds must be at least 2")

    torch.set_num_threads(1)
    brigade.init()
    torch.manual_seed(0)
    module, batch = MODELS[arguments.model](arguments.batch == "large")
    batch = batch.roll(dist.get_rank(), -1)
    if arguments.alone:
        results = alone(module, batch, arguments.alone, arguments.rounds)
    else:
        results = together(module, batch, arguments.variants, arguments.rounds)
    if dist.get_rank() == 0:
        lines = [describe(name, figures) for name, figures in results.items()]
        print(json.dumps(results) if arguments.json else "\n".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
