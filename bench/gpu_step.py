"""A training step's time and memory on GPUs: brigade beside torch's own DDP on NCCL.

Example:
  torchrun --nproc-per-node gpu bench/gpu_step.py
"""

import argparse
import copy
import random
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as StockDDP

import brigade

GPU = "cuda"
STEPS_IN_ROUND = 5  # with no wait between them, so that the host may run ahead

Wrap = Callable[[nn.Module], nn.Module]


def transformer(small: bool) -> tuple[nn.Module, Tensor]:
    width, length = (24, 4) if small else (768, 256)
    layers = (
        nn.TransformerEncoderLayer(width, 12, 4 * width, 0, batch_first=True) for _ in range(12)
    )
    return nn.Sequential(*layers), torch.randn(8, length, width)


def resnet50(small: bool) -> tuple[nn.Module, Tensor]:
    from torchvision import models  # type: ignore

    if small:  # its stem and its first stage
        return nn.Sequential(*list(models.resnet50().children())[:5]), torch.randn(2, 3, 16, 16)
    return models.resnet50(), torch.randn(32, 3, 224, 224)


class Trainer:
    def __init__(self, wrap: Wrap, module: nn.Module, batch: Tensor) -> None:
        self.model = wrap(copy.deepcopy(module).to(GPU))
        self.batch = batch.to(GPU)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-4)
        self.step()
        self.first_gradient = torch.cat([g.flatten().cpu() for g in self.gradients()])

    def gradients(self) -> list[Tensor]:
        return [p.grad for p in self.model.parameters() if p.grad is not None]

    def step(self) -> None:
        self.optimizer.zero_grad()
        self.model(self.batch).sin().mean().backward()
        self.optimizer.step()


def seconds_for(step: Callable[[], object]) -> float:
    """For one step, on the slowest rank."""
    torch.cuda.synchronize()
    dist.barrier()
    start = time.perf_counter()
    for _ in range(STEPS_IN_ROUND):
        step()
    torch.cuda.synchronize()
    seconds = torch.tensor((time.perf_counter() - start) / STEPS_IN_ROUND)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def variants() -> dict[str, Wrap]:
    nccl = dist.new_group(backend="nccl")
    return {
        "stock": lambda m: StockDDP(m, process_group=nccl),
        "stock, bucket views": lambda m: StockDDP(
            m, process_group=nccl, gradient_as_bucket_view=True
        ),
        "brigade": brigade.DistributedDataParallel,
        "no averaging": lambda m: m,
    }


def report_memory(label: str, module: nn.Module, batch: Tensor) -> None:
    """Since the process began, so through the second plan too. Without NCCL's buffers."""
    seconds_for(Trainer(variants()[label], module, batch).step)
    if dist.get_rank() == 0:
        allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        print(f"{label}: a peak of {allocated >> 20} MiB, with {reserved >> 20} MiB reserved")


def compare(name: str, module: nn.Module, batch: Tensor, rounds: int) -> None:
    wraps = variants()
    trainers = {label: Trainer(wrap, module, batch) for label, wrap in wraps.items()}
    watched = trainers["brigade, monitored"] = Trainer(wraps["brigade"], module, batch)
    monitor = brigade.Monitor(watched.model, watched.optimizer)
    expected = trainers["stock"].first_gradient
    error = (trainers["brigade"].first_gradient - expected).norm() / expected.norm()
    if not error < 1e-2:  # cuDNN's sums are not repeatable
        raise SystemExit(f"{name}: brigade's gradient differs from stock DDP's by {error:.1e}")

    times: dict[str, list[float]] = {label: [] for label in trainers}
    order = random.Random(0)  # the same on every rank
    for _ in range(rounds + 1):
        for label in order.sample(list(trainers), len(trainers)):
            times[label].append(seconds_for(trainers[label].step))
    monitor.close()
    medians = {label: statistics.median(seconds[1:]) for label, seconds in times.items()}
    if dist.get_rank() == 0:
        print(f"\n{name}, {dist.get_world_size()} ranks; gradients agree within {error:.1e}")
        for label, median in medians.items():
            low, _, high = statistics.quantiles(times[label][1:])
            print(
                f"{label:20}{median * 1e3:9.2f} +- {(high - low) / 2 * 1e3:4.2f} ms"
                f"{median / medians['stock']:7.3f} x"
            )


def compare_updates(module: nn.Module, batch: Tensor, rounds: int) -> None:
    """A clip and AdamW, from the same gradients."""
    ours, theirs = (Trainer(brigade.DistributedDataParallel, module, batch) for _ in range(2))
    mine, stock = list(ours.model.parameters()), list(theirs.model.parameters())
    for a, b in zip(mine, stock, strict=True):
        b.data, b.grad = a.detach().clone(), a.grad if a.grad is None else a.grad.clone()
    fused = torch.optim.AdamW(stock, fused=True)
    updates: dict[str, Callable[[], object]] = {
        "torch's clip and fused AdamW": lambda: (nn.utils.clip_grad_norm_(stock, 1), fused.step()),
        "brigade.optim.AdamW": brigade.optim.AdamW(mine, max_grad_norm=1).step,
    }
    times: dict[str, list[float]] = {label: [] for label in updates}
    for _ in range(rounds + 1):
        for label, update in updates.items():
            times[label].append(seconds_for(update))
    torch.testing.assert_close(mine, stock, rtol=1e-3, atol=1e-4)
    for label, seconds in times.items() if dist.get_rank() == 0 else ():
        print(f"{label:30}{statistics.median(seconds[1:]) * 1e3:9.2f} ms")


def main() -> None:
    models = {"transformer": transformer, "resnet50": resnet50}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", choices=models, default="transformer")
    parser.add_argument("--small", action="store_true", help="shrink the model, to try this script")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument(
        "--memory", choices=["stock", "brigade"], help="measure only the peak memory, of this one"
    )
    arguments = parser.parse_args()
    if arguments.rounds < 2:
        parser.error(f"--rounds must be 2 or more, not {arguments.rounds}")
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU here")

    brigade.init()
    torch.manual_seed(dist.get_rank())
    module, batch = models[arguments.model](arguments.small)
    if arguments.memory:
        report_memory(arguments.memory, module, batch)
    else:
        compare(arguments.model, module, batch, arguments.rounds)
        compare_updates(module, batch, arguments.rounds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
