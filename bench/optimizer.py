"""A whole training step on CPUs: brigade.optim beside torch's optimizer and the sharded ones.

Examples:
  mpirun -np 2 --bind-to none python bench/optimizer.py --model mlp
  mpirun -np 2 --bind-to none python bench/optimizer.py --backend gloo --variants brigade zero-25
  mpirun -np 2 --bind-to none python bench/optimizer.py --variants brigade-muon torch-muon

A step is forward, backward, a clip and AdamW, and takes as long as on its slowest rank. Its update
is the clip and AdamW. The variants live in the same processes, and take one step each in every
round, in shuffled order. A ratio is to the first variant's time in the same round. Each figure is a
median, with its quartiles. The state is what the first update adds to the memory of all ranks, with
shared pages counted once.
"""

import argparse
import copy
import ctypes
import dataclasses
import functools
import json
import os
import random
import statistics
import tempfile
import time
import uuid
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from models import MODELS
from step import WARM_UP, kibibytes, stock
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import brigade

# With a large eps an update follows its gradient's size, so a wrong clip shows in the weights.
ADAMW: dict[str, Any] = {"lr": 1e-4, "eps": 1e-3}


@dataclasses.dataclass
class Trainer:
    model: nn.Module
    update: Callable[[], object]
    backward: Callable[[Tensor], object] = Tensor.backward


def with_torch(model: nn.Module, clip: float | None, optimizer: Any = None) -> Trainer:
    parameters = list(model.parameters())
    optimizer = optimizer or torch.optim.AdamW(parameters, **ADAMW, fused=True)

    def update() -> None:
        if clip is not None:
            nn.utils.clip_grad_norm_(parameters, clip, foreach=True)
        optimizer.step()

    return Trainer(model, update)


def with_brigade(module: nn.Module, clip: float | None) -> Trainer:
    optimizer = brigade.optim.AdamW(module.parameters(), **ADAMW, max_grad_norm=clip)
    return Trainer(brigade.DistributedDataParallel(module), optimizer.step)


def zero(module: nn.Module, clip: float | None, megabytes: int) -> Trainer:
    optimizer = ZeroRedundancyOptimizer(
        module.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, **ADAMW, fused=True
    )
    return with_torch(stock(module, None, megabytes), clip, optimizer)


def fsdp2(module: nn.Module, clip: float | None, by_layer: bool) -> Trainer:
    """The weights stay gathered from forward to backward, which is its fastest setting."""
    lists = [m for m in module.modules() if isinstance(m, nn.Sequential | nn.ModuleList)]
    outer = [m for m in lists if not any(m in other.modules() for other in lists if other is not m)]
    for layer in (layer for layers in outer for layer in layers) if by_layer else ():
        if any(True for _ in layer.parameters()):
            fully_shard(layer, reshard_after_forward=False)
    fully_shard(module, reshard_after_forward=False)
    return with_torch(module, clip)


def zero_1(module: nn.Module, clip: float | None, megabytes: int) -> Trainer:
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # ZeRO does not use it
    bucket = megabytes << 18
    engine, *_ = deepspeed.initialize(
        model=module,
        optimizer=torch.optim.AdamW(module.parameters(), **ADAMW, fused=True),
        config={
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": clip or 0,
            "zero_optimization": {"stage": 1, "reduce_bucket_size": bucket},
        },
    )
    return Trainer(engine, engine.step, engine.backward)


def muon(module: nn.Module, _: float | None, package: Any) -> Trainer:
    optimizer = package.Muon([p for p in module.parameters() if p.dim() == 2])
    return Trainer(brigade.DistributedDataParallel(module), optimizer.step)


VARIANTS: dict[str, Callable[[nn.Module, float | None], Trainer]] = {
    "none": with_torch,
    "torch": lambda module, clip: with_torch(brigade.DistributedDataParallel(module), clip),
    "brigade": with_brigade,
    **{f"zero-{n}": functools.partial(zero, megabytes=n) for n in (5, 25)},
    "fsdp2-whole": functools.partial(fsdp2, by_layer=False),
    "fsdp2-layers": functools.partial(fsdp2, by_layer=True),
    **{f"deepspeed-{n}": functools.partial(zero_1, megabytes=n) for n in (25, 200)},
    "brigade-muon": functools.partial(muon, package=brigade.optim),
    "torch-muon": functools.partial(muon, package=torch.optim),
}


def narrow(_: bool) -> tuple[nn.Module, Tensor]:
    """For Muon on a CPU without bf16, where torch takes many minutes for a step of the others."""
    layers = [nn.TransformerEncoderLayer(128, 2, 512, 0, norm_first=True) for _ in range(6)]
    return nn.Sequential(*layers), torch.randn(16, 1, 128)


ALL_MODELS = {**MODELS, "narrow": narrow}


def job_mebibytes() -> float:
    ctypes.CDLL(None).malloc_trim(0)
    dist.barrier()
    mine = torch.tensor(kibibytes("smaps_rollup", "Pss"))
    dist.all_reduce(mine)
    return mine.item() / 1024


def backward(trainer: Trainer, batch: Tensor) -> None:
    trainer.model.zero_grad()
    trainer.backward(trainer.model(batch).square().mean())


def timed_step(trainer: Trainer, batch: Tensor) -> list[float]:
    """Of the step, and of its update."""
    dist.barrier()
    start = time.perf_counter()
    backward(trainer, batch)
    middle = time.perf_counter()
    trainer.update()
    seconds = torch.tensor([(end := time.perf_counter()) - start, end - middle])
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.tolist()


def verify(trainers: dict[str, Trainer], start: nn.Module) -> None:
    """All that average must have moved their weights alike."""

    def moves(trainer: Trainer) -> Tensor:
        pairs = zip(trainer.model.parameters(), start.parameters(), strict=True)
        whole = ((getattr(p, "full_tensor", p.detach)() - first) for p, first in pairs)
        return torch.cat([move.detach().flatten()[::7] for move in whole])

    names = [name for name in trainers if name != "none" or dist.get_world_size() == 1]
    expected = moves(trainers[names[0]])
    for name in names[1:]:
        if not (off := (moves(trainers[name]) - expected).norm() / expected.norm()) < 0.01:
            raise SystemExit(f"{name} and {names[0]} differ by {off:.2g} of their updates' norm")


def measure(trainers: dict[str, Trainer], module: nn.Module, batch: Tensor, rounds: int) -> dict:
    results: dict[str, dict[str, Any]] = {}
    for name, trainer in trainers.items():
        backward(trainer, batch)
        before = job_mebibytes()
        trainer.update()
        results[name] = {"state_mib": job_mebibytes() - before}
    verify(trainers, module)

    times: dict[str, list[list[float]]] = {name: [] for name in trainers}
    order = random.Random(0)  # the same on every rank
    for _ in range(WARM_UP - 1 + rounds):
        for name in order.sample(list(trainers), len(trainers)):
            times[name].append(timed_step(trainers[name], batch))
    first = torch.tensor(next(iter(times.values()))[-rounds:])
    for name, found in results.items():
        seconds = torch.tensor(times[name][-rounds:])
        for unit, table in ("ms", seconds * 1e3), ("ratio", seconds / first):
            for part, column in zip(("step", "update"), table.t().tolist(), strict=True):
                found[f"{part}_{unit}"] = statistics.quantiles(column, method="inclusive")
    return results


def describe(name: str, found: dict[str, Any]) -> str:
    line = f"{name:14}"
    for part in "step", "update":
        low, median, high = found[f"{part}_ratio"]
        line += (
            f"{part} {found[f'{part}_ms'][1]:7.1f} ms, {median:.2f} x ({low:.2f} to {high:.2f})   "
        )
    return f"{line}state {found['state_mib']:.0f} MiB"


def start_again_on_gloo() -> None:
    """DeepSpeed and FSDP2 use the default group."""
    rank, size = dist.get_rank(), dist.get_world_size()
    dist.broadcast_object_list(name := [f"{tempfile.gettempdir()}/brigade-{uuid.uuid4().hex}"])
    dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{name[0]}", rank=rank, world_size=size)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", choices=ALL_MODELS, default="resnet50")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS)[:3])
    parser.add_argument(
        "--backend", choices=["brigade", "gloo"], default="brigade", help="of peers"
    )
    parser.add_argument("--no-clip", action="store_true")
    parser.add_argument("--rounds", type=int, default=40, help="default: %(default)s")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if arguments.rounds < 2:
        parser.error("--rounds must be at least 2")

    torch.set_num_threads(1)
    brigade.init()
    if arguments.backend == "gloo":
        start_again_on_gloo()
    torch.manual_seed(0)
    module, batch = ALL_MODELS[arguments.model](False)
    clip = None if arguments.no_clip else 1.0
    trainers = {name: VARIANTS[name](copy.deepcopy(module), clip) for name in arguments.variants}
    results = measure(trainers, module, batch.roll(dist.get_rank(), -1), arguments.rounds)
    if dist.get_rank() == 0:
        lines = [describe(name, found) for name, found in results.items()]
        print(json.dumps(results) if arguments.json else "\n".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
