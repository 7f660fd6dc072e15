"""What brigade.Monitor adds to a training step.

Example:
  OMP_NUM_THREADS=1 mpirun -np 2 --bind-to none python bench/monitor.py --model mlp

One model is trained throughout. In each round every variant takes a few steps, in shuffled order.
A step is forward, backward and fused AdamW, and takes as long as on its slowest rank. A variant's
cost is the median over rounds of its steps' median, less the same for that round's plain steps,
plus its share of the time to write the files. The monitor writes by itself after half a second,
which that median would miss, so keep a variant's steps together shorter than that or few.
"""

import argparse
import contextlib
import math
import random
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from models import MODELS
from torch import Tensor, nn

import brigade

KINDS = ("exp_avg", "exp_avg_sq", "update", "ratio", "direction")

Figures = dict[tuple[str, str], list[float]]


def figures_of(values: Tensor, histogram: bool) -> list[float]:
    """As few operators as give the monitor's figures. Finite tensors take a short cut."""
    values = values.view(-1)
    count, nans, infs = values.numel(), 0, 0
    if not math.isfinite(squares := torch.dot(values, values).item()):
        nans = int(values.isnan().count_nonzero())
        values = values[values.isfinite()]
        infs, squares = count - values.numel() - nans, torch.dot(values, values).item()
    if values.numel() == 0:
        return [math.nan, math.nan, math.nan, 0, 0, nans, infs]
    lowest, highest = values.aminmax()
    zeros = int((values.abs() < 1e-8).count_nonzero())
    if histogram:
        values.clamp(-1.5, 1.5).histc(31, -1.55, 1.55)
    mean = values.mean().item()
    return [lowest.item(), highest.item(), mean, math.sqrt(squares), zeros / count, nans, infs]


@torch.no_grad()
def with_torch(parameters: dict[str, Tensor], optimizer: torch.optim.Optimizer) -> Figures:
    (beta1, beta2), eps = optimizer.defaults["betas"], optimizer.defaults["eps"]
    found = {}
    for name, parameter in parameters.items():
        state = optimizer.state[parameter]
        m, v, step = state["exp_avg"], state["exp_avg_sq"], int(state["step"])
        mean, root = m / (1 - beta1**step), v.sqrt().div_(math.sqrt(1 - beta2**step))
        ratio = mean / root
        assert parameter.grad is not None
        agreement = parameter.grad.sign().eq_(m.sign())
        for kind, values in zip(
            KINDS, (m, v, mean.div_(root.add_(eps)), ratio, agreement), strict=True
        ):
            found[kind, name] = figures_of(values, kind in ("update", "ratio"))
    return found


def share_of(model: nn.Module) -> dict[str, Tensor]:
    """The monitor shares replicated state out among the ranks, so the operators do too."""
    loads, mine = [0] * dist.get_world_size(), {}
    for name, parameter in sorted(model.named_parameters(), key=lambda pair: -pair[1].numel()):
        loads[rank := loads.index(min(loads))] += parameter.numel()
        if rank == dist.get_rank():
            mine[name] = parameter
    return dict(mine)


def verify(monitor: brigade.Monitor, expected: Figures) -> None:
    found = {(record.kind, record.name): record[4:11] for record in monitor.latest()}
    for key, figures in expected.items():
        margin = 1e-3 * max(abs(figures[0]), abs(figures[1]))
        for ours, theirs in zip(found[key], figures, strict=True):
            same = math.isclose(ours, theirs, rel_tol=5e-3, abs_tol=margin)
            if not same and not (math.isnan(ours) and math.isnan(theirs)):
                raise SystemExit(f"{key}: the monitor gives {found[key]}, and torch {figures}.")


def timed(work: Callable[[], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    work()
    seconds = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", choices=MODELS, default="mlp")
    parser.add_argument("--watch", choices=["grad", "optimizer"], default="grad")
    parser.add_argument("--optimizer", choices=["torch", "brigade"], default="torch")
    parser.add_argument("--tensorboard", action="store_true", help="write its events too")
    parser.add_argument("--steps", type=int, default=3, help="of each variant in a round")
    parser.add_argument("--rounds", type=int, default=30, help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.rounds < 2:
        parser.error("--rounds must be at least 2")

    brigade.init()
    torch.manual_seed(dist.get_rank())
    module, data = MODELS[arguments.model](False)
    model = brigade.DistributedDataParallel(module)
    package = brigade.optim if arguments.optimizer == "brigade" else torch.optim
    optimizer = package.AdamW(model.parameters(), lr=1e-5, fused=True)
    mine = share_of(module)

    def step() -> None:
        optimizer.zero_grad()
        model(
            torch.randn_like(data) if data.is_floating_point() else data
        ).square().mean().backward()
        optimizer.step()

    def plain(settle: Callable[[], object] = lambda: None) -> float:
        step()
        settle()  # the files are made once in a run, so that is not timed
        return statistics.median(timed(step) for _ in range(arguments.steps))

    def operators() -> float:
        return plain() + timed(lambda: with_torch(mine, optimizer))

    def monitored() -> float:
        watch = KINDS if arguments.watch == "optimizer" else ("grad",)
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            monitor = stack.enter_context(
                brigade.Monitor(
                    model, optimizer, out=folder, watch=watch, tensorboard=arguments.tensorboard
                )
            )
            seconds = plain(monitor.flush) + timed(monitor.flush) / arguments.steps
        if not times[monitored]:
            gradients = {("grad", n): figures_of(p.grad, False) for n, p in mine.items()}  # type: ignore[arg-type]
            verify(monitor, with_torch(mine, optimizer) if watch is KINDS else gradients)
        return seconds

    variants = [plain, monitored]
    if (arguments.watch, arguments.optimizer) == ("optimizer", "torch"):
        variants.append(operators)
    times: dict[Callable[[], float], list[float]] = {variant: [] for variant in variants}
    plain()
    for seed in range(arguments.rounds):
        for variant in random.Random(seed).sample(variants, len(variants)):
            times[variant].append(variant())

    base = statistics.median(times[plain])
    lines = [
        f"{arguments.model}, {dist.get_world_size()} ranks: a plain step takes {base * 1e3:.1f} ms"
    ]
    costs = []
    for variant in variants[1:]:
        extras = [a - b for a, b in zip(times[variant], times[plain], strict=True)]
        low, cost, high = statistics.quantiles(extras, method="inclusive")
        costs.append(cost)
        lines.append(
            f"{arguments.watch}, {variant.__name__}: {cost * 1e3:+.1f} ms, {cost / base:+.1%} "
            f"(quartiles {low * 1e3:+.1f} and {high * 1e3:+.1f} ms)"
        )
    if len(costs) == 2:
        lines.append(f"the monitor costs {costs[0] / costs[1]:.2f} of what torch's operators do")
    if dist.get_rank() == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
