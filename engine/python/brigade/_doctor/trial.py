"""A short allreduce through the wrapper, on each device that can have one."""

import dataclasses
import os
import time

import torch
import torch.distributed as dist

import brigade
from brigade._doctor.facts import Facts, hosts_of

_ELEMENTS = 1 << 20
_STEPS = 5


@dataclasses.dataclass
class Trial:
    device: str
    transport: str = ""
    seconds: float = 0
    problem: str = ""

    def describe(self) -> str:
        outcome = f"verified, {self.seconds * 1e3:.2f} ms for a backward with 4 MiB of gradients"
        return (
            f"{self.device:12}{self.transport or 'no transport'}\n"
            f"{'allreduce':12}{'FAILED' if self.problem else outcome}"
        )


def run_trials(facts: list[Facts]) -> list[Trial]:
    """Collective."""
    trials = [_try("cpu", _reason(facts))]
    if all(own.gpu and own.cuda for own in facts) and len({f.gpu for f in facts}) == len(facts):
        trials.append(_try("cuda", "GPU gradients always take NCCL"))
    return trials


def _reason(facts: list[Facts]) -> str:
    if (forced := os.environ.get("BRIGADE_TRANSPORT", "").lower()) not in ("", "auto"):
        return f"BRIGADE_TRANSPORT={forced}"
    hosts = len(hosts_of(facts))
    if hosts == 1:
        return "all ranks are on one host"
    return "each rank is alone on its host" if hosts == len(facts) else f"there are {hosts} hosts"


class _Scale(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(_ELEMENTS))

    def forward(self, gradient: torch.Tensor) -> torch.Tensor:
        return self.weight @ gradient


def _try(device: str, reason: str) -> Trial:
    trial = Trial(device)
    rank, size = dist.get_rank(), dist.get_world_size()
    # Even ranks add one and odd ranks take one away, so sums are small and exact in any order.
    offset = 0 if size % 2 == 1 and rank == size - 1 else (-1) ** rank
    times = []
    try:
        module = _Scale().to(device)
        model = brigade.DistributedDataParallel(module)
        trial.transport = f"{model.reducer.native.transport(module.weight)} ({reason})"
        for step in range(_STEPS):
            mean = ((torch.arange(_ELEMENTS, device=device) + step) % 7).float()
            model.zero_grad()
            loss = model(mean + offset)
            dist.barrier()
            start = time.perf_counter()
            loss.backward()
            assert module.weight.grad is not None
            module.weight.grad[0].item()  # waits for a GPU
            times.append(time.perf_counter() - start)
            if not torch.equal(module.weight.grad, mean):
                trial.problem = (
                    f"rank {rank}: the mean of {device} gradients is wrong. Do not train here. If "
                    "another host gives the right one, suspect this host's memory."
                )
        trial.seconds = min(times)
    except (brigade.Error, torch.OutOfMemoryError) as error:
        trial.problem = str(error)
    return trial
