"""brigade.record_profile."""

import os
import re
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from brigade import _C
from brigade._C import UsageError
from brigade._ddp.parameters import normalizes
from brigade._files import path_of, printable

_TYPES = {
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
}
_TIMED_STEPS = 3


def record_profile(
    model: nn.Module, loss: Callable[[], Tensor], path: str | os.PathLike[str]
) -> None:
    """Writes when each of the model's gradients is ready, for `brigade bench --model PATH`.

    `loss` runs one forward and returns its loss. It is called four times, in this process alone.
    Gradients and buffers are left as they were.
    """
    _C.write_file(path_of("path", path, "a file"), profile_text(model, loss, time.perf_counter))


def profile_text(model: nn.Module, loss: Callable[[], Tensor], clock: Callable[[], float]) -> str:
    if not isinstance(model, nn.Module):
        raise UsageError(f"the model must be a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise UsageError("a profile times backward alone. Pass and call the wrapper's .module.")
    if not callable(loss) or isinstance(loss, Tensor):
        raise UsageError("loss must be a function that runs a forward, such as lambda: f(x).sum().")
    named = {p: name for name, p in model.named_parameters() if p.requires_grad}
    for parameter, name in named.items():
        if parameter.dtype not in _TYPES:
            raise UsageError(f"{name} is {parameter.dtype}, and a profile holds only real types.")
    times = _arrival_times(model, list(named), loss, clock)
    if not times:
        raise UsageError("that loss gave none of the model's parameters a gradient.")

    layers = filter(normalizes, model.modules())
    normalizing = {p for layer in layers for p in layer.parameters(recurse=False)}
    end = max(times.values())
    rows = (
        f"{_cell(name)},{'x'.join(map(str, p.shape)) or 1},{_TYPES[p.dtype]},"
        f"{int(p in normalizing)},{times.get(p, end) * 1e3:.4f}\n"
        for p, name in named.items()
    )
    return "# brigade profile 1\nname,shape,dtype,normalization,ready_ms\n" + "".join(rows)


def _cell(name: str) -> str:
    """A name that starts with a sign could pass for a comment, or for a spreadsheet's formula."""
    name = printable(name)
    name = name if re.match(r"\w", name) else f"'{name}"
    return name if re.fullmatch(r"['\w.]+", name) else '"' + name.replace('"', '""') + '"'


def _arrival_times(
    model: nn.Module,
    parameters: list[nn.Parameter],
    loss: Callable[[], Tensor],
    clock: Callable[[], float],
) -> dict[Tensor, float]:
    """Median seconds from the start of backward, for the parameters that got a gradient."""

    def now(tensor: Tensor) -> float:
        if tensor.is_cuda:
            torch.cuda.synchronize(tensor.device)
        return clock()

    arrivals: dict[Tensor, float] = {}
    seen: dict[Tensor, list[float]] = {}
    gradients = [p.grad for p in parameters]
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    hooks = [
        p.register_post_accumulate_grad_hook(lambda p: arrivals.update({p: now(p)}))
        for p in parameters
    ]
    try:
        for step in range(1 + _TIMED_STEPS):
            for parameter in parameters:
                parameter.grad = None
            arrivals.clear()
            value = loss()
            start = now(value)
            value.backward()
            for tensor, arrival in arrivals.items() if step > 0 else ():
                seen.setdefault(tensor, []).append(arrival - start)
    finally:
        for parameter, hook, gradient in zip(parameters, hooks, gradients, strict=True):
            hook.remove()
            parameter.grad = gradient
        for buffer, before in buffers:
            buffer.data.copy_(before)
    return {parameter: statistics.median(times) for parameter, times in seen.items()}
