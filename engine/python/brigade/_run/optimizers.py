"""`--optim`: has one of torch's fused kernels do the update of Adam, AdamW and SGD.

The optimizer stays as it is. Its step hands its own tensors to a function, and only that function
is wrapped. Tensors that the kernel would treat in another way go on to the function.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from brigade import _torch
from brigade._patches import Patch
from brigade._run.outcome import note

_FORMATS = torch.contiguous_format, torch.channels_last, torch.channels_last_3d

Columns = Sequence[Sequence[Any]]  # parameters, gradients, and each kind of state; some are empty


def replace() -> None:
    for name, kernel, columns in ("adam", _adam, 6), ("sgd", _sgd, 3):
        module = importlib.import_module(f"torch.optim.{name}")
        Patch(module, name, functools.partial(_fusing, kernel=kernel, count=columns)).hold(module)


def _fusing(update: Callable[..., None], kernel: Callable[..., None], count: int) -> Any:
    @functools.wraps(update)
    def call(*columns: Any, **options: Any) -> None:
        if (
            torch.compiler.is_compiling()
            or len(columns) != count
            or not _may_fuse(columns, options)
        ):
            return update(*columns, **options)
        rows = list(zip(*filter(None, columns), strict=False))
        # Adam's last column holds the counts of steps.
        fused = {at for at, row in enumerate(rows) if _fits(row[:-1] if kernel is _adam else row)}
        if not fused or _overlap([rows[at] for at in fused]):
            return update(*columns, **options)
        note("optimizer")
        if rest := [at for at in range(len(rows)) if at not in fused]:
            update(*(part := _rows(columns, rest)), **options)
            for at, state in zip(rest, part[2], strict=False):
                columns[2][at] = state  # SGD returns a new momentum buffer there
        alike: dict[Any, list[int]] = {}
        for at in fused:
            alike.setdefault((rows[at][0].device, rows[at][0].dtype), []).append(at)
        for indices in alike.values():
            kernel(*(part := _rows(columns, indices)), **options)
            # Autograd must see that the weights and the state have changed, as it would have.
            torch.autograd.graph.increment_version(sum(part[2:5], part[0]))

    return call


def _may_fuse(columns: Columns, options: dict[str, Any]) -> bool:
    """Whether the script has chosen no way to do the update, and cannot tell which one is taken."""
    if options.get("fused"):
        note("optimizer")
    return not (
        options.get("fused") is not None
        or options.get("foreach") is not None
        or options.get("capturable")
        or torch.is_grad_enabled()  # as in a differentiable optimizer
        or any(isinstance(option, Tensor) for option in options.values())
        # On GPUs torch then leaves the update's direction in .grad.
        or (
            options.get("nesterov")
            and not options["weight_decay"]
            and any(parameter.is_cuda for parameter in columns[0])
        )
    )


def _fits(tensors: Sequence[Any]) -> bool:
    """The kernels walk plain memory in step, and round 16-bit values less often than torch does."""
    first = tensors[0]
    kind = first.shape, first.dtype, first.device, torch.strided
    return (
        first.dtype in (torch.float32, torch.float64)
        and (first.is_cpu or first.is_cuda)
        and all(type(one) in (Tensor, nn.Parameter) for one in tensors)
        and all((one.shape, one.dtype, one.device, one.layout) == kind for one in tensors)
        and any(all(one.is_contiguous(memory_format=way) for one in tensors) for way in _FORMATS)
        and first.numel() > 0
    )


def _overlap(rows: Columns) -> bool:
    """A tensor that is listed twice takes two updates, one after the other."""
    addresses = [tensor.data_ptr() for row in rows for tensor in row]
    return len(set(addresses)) < len(addresses)


def _rows(columns: Columns, indices: list[int]) -> list[list[Any]]:
    return [[column[at] for at in indices] if column else [] for column in columns]


def _adam(*columns: list[Tensor], **options: Any) -> None:
    *tensors, maxima, steps = columns
    tensors.append(maxima if options["amsgrad"] else [])
    _torch.add_to_each(steps, 1)
    # The optimizer counts on the host, and the kernel reads the counts on its own device.
    counts, device = [step.item() for step in steps], tensors[0][0].device
    there = {n: torch.full((), n, dtype=torch.float32, device=device) for n in set(counts)}
    decoupled = options.get("decoupled_weight_decay")
    kernel: Any = _torch.fused_adamw if decoupled else _torch.fused_adam
    names = "lr", "beta1", "beta2", "weight_decay", "eps", "amsgrad", "maximize"
    kernel(*tensors, [there[n] for n in counts], **_plain(options, names))


def _sgd(*columns: list[Tensor], **options: Any) -> None:
    names = "lr", "weight_decay", "momentum", "dampening", "nesterov", "maximize"
    buffers = columns[2] if options["momentum"] else []
    _torch.fused_sgd(columns[0], columns[1], buffers, is_first_step=False, **_plain(options, names))


def _plain(options: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """Scripts give 1 for True, and NumPy's numbers."""
    flags = "amsgrad", "maximize", "nesterov"
    return {name: (bool if name in flags else float)(options[name]) for name in names}
