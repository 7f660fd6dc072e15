"""The wrapper's own arguments: checked, and turned into the engine's options."""

import dataclasses
import fnmatch
import math
import numbers
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from brigade import _C
from brigade._C import UsageError

Selector = str | type[nn.Module]

# The ways to cut buckets, of which a wrapper takes one.
CUTS = "bucket_cap_mb", "bucket_tensors", "bucket_splits", "plan"

_WIRE_TYPES: dict[object, _C.DType] = {
    **dict.fromkeys([torch.float16, "fp16", "float16"], _C.DType.fp16),
    **dict.fromkeys([torch.bfloat16, "bf16", "bfloat16"], _C.DType.bf16),
}


@dataclasses.dataclass(frozen=True)
class Options:
    """The options as the user gave them. A pickled wrapper stores these fields."""

    bucket_cap_mb: float | str | None = None
    bucket_tensors: int | None = None
    bucket_splits: list[int] | None = None
    average: bool = True
    wire_dtype: torch.dtype | str | None = None
    wire_allow: list[Selector] | None = None
    wire_deny: list[Selector] | None = None
    accumulate: str | None = None
    plan: str | None = None  # as JSON
    check_replicas_every: int | None = None

    def rounds_between_checks(self) -> int:
        """Zero if the replicas are never compared."""
        if self.check_replicas_every is None:
            return 0
        if (every := _whole("check_replicas_every", self.check_replicas_every)) < 1:
            raise UsageError(f"check_replicas_every must be positive or None, but it is {every}.")
        return every

    def for_engine(self, module: nn.Module, names: list[str], changed: bool) -> _C.Options:
        """`names` are those of the parameters that are not ignored. In a model that has `changed`
        since it was wrapped, an index or a class may refer to nothing."""
        if len(given := [name for name in CUTS if getattr(self, name) is not None]) > 1:
            raise UsageError(
                f"buckets are cut in one way, but {' and '.join(given)} were given. Keep one."
            )
        if not isinstance(self.average, bool):
            raise UsageError(f"average must be True or False, not {self.average!r}.")

        options = _C.Options()
        options.average = self.average
        if self.plan is not None:
            options.set_plan(self.plan)
        if isinstance(self.bucket_cap_mb, str) and self.bucket_cap_mb.lower() == "auto":
            options.bucket_auto = True
        elif self.bucket_cap_mb is not None:
            options.bucket_bytes = _bucket_bytes(self.bucket_cap_mb)
        if self.bucket_tensors is not None:
            options.bucket_tensors = _whole("bucket_tensors", self.bucket_tensors)
        if self.bucket_splits is not None:
            options.bucket_splits = _splits(self.bucket_splits, module, names, changed)
        if self.accumulate is not None:
            options.accumulate = _accumulate(self.accumulate)
        if self.wire_dtype is not None:
            options.wire_dtype = _wire_type(self.wire_dtype)
        if self.wire_allow is not None:
            options.wire_allow = _patterns("wire_allow", self.wire_allow, module, names, changed)
        if self.wire_deny is not None:
            options.wire_deny = _patterns("wire_deny", self.wire_deny, module, names, changed)
        return options


def as_list(value: Any) -> Any:
    """None stays None, and one value stands for a list of one."""
    if value is None:
        return None
    one = isinstance(value, str | bytes) or getattr(value, "ndim", None) == 0
    return list(value) if isinstance(value, Iterable) and not one else [value]


def _bucket_bytes(megabytes: Any) -> int:
    if not isinstance(megabytes, numbers.Real) or isinstance(megabytes, bool):
        raise UsageError(f'bucket_cap_mb must be a number of MiB or "auto", not {megabytes!r}.')
    if megabytes <= 0 or megabytes != megabytes:
        raise UsageError(f"bucket_cap_mb must be positive, but it is {megabytes}.")
    return max(math.ceil(float(megabytes) * 2**20), 1) if megabytes < 2**40 else 2**60


def _whole(option: str, value: object) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise UsageError(f"{option} takes whole numbers, not {value!r}.")
    return max(-(2**62), min(int(value), 2**62))


def _splits(splits: list[int], module: nn.Module, names: list[str], changed: bool) -> list[int]:
    """Indices in `parameters()` order become indices among the parameters that are not ignored."""
    indices = [_whole("bucket_splits", split) for split in splits]
    every = [name for name, _ in module.named_parameters()]
    if len(every) == len(names):
        return indices
    within = all(0 <= index < len(every) for index in indices)
    if not changed and (indices != sorted(set(indices)) or not within):
        raise UsageError(f"bucket_splits must increase within 0 to {len(every) - 1}: {indices}.")
    kept = set(names)
    return sorted({sum(name in kept for name in every[: i + 1]) - 1 for i in indices} - {-1})


def _accumulate(name: object) -> _C.Accumulate:
    if not isinstance(name, str) or name not in ("fp32", "native"):
        raise UsageError(f'accumulate must be "fp32" or "native", not {name!r}.')
    return _C.Accumulate.fp32 if name == "fp32" else _C.Accumulate.native


def _wire_type(dtype: object) -> _C.DType:
    key = dtype.lower() if isinstance(dtype, str) else dtype
    wire = _WIRE_TYPES.get(key) if isinstance(key, str | torch.dtype) else None
    if wire is None:
        raise UsageError(
            f'wire_dtype must be torch.float16 ("fp16") or torch.bfloat16 ("bf16"), not {dtype!r}. '
            "Leave it out to send gradients in their own type."
        )
    return wire


def _patterns(
    option: str, selectors: list[Selector], module: nn.Module, names: list[str], changed: bool
) -> list[str]:
    """Globs stay as they are. A class, or a tied parameter's other name, becomes a plain name."""
    kept = set(names)
    name_of = {parameter: name for name, parameter in module.named_parameters() if name in kept}
    aliases = {
        alias: name_of[parameter]
        for alias, parameter in module.named_parameters(remove_duplicate=False)
        if parameter in name_of and alias not in kept
    }
    patterns = []
    for selector in selectors:
        if isinstance(selector, str):
            tied = [name for alias, name in aliases.items() if fnmatch.fnmatchcase(alias, selector)]
            only_tied = tied and not any(fnmatch.fnmatchcase(name, selector) for name in names)
            patterns += tied if only_tied else [selector, *tied]
        elif isinstance(selector, type) and issubclass(selector, nn.Module):
            layers = [layer for layer in module.modules() if isinstance(layer, selector)]
            found = [name_of[p] for layer in layers for p in layer.parameters() if p in name_of]
            if not found and not changed:
                raise UsageError(
                    f"{option}: {selector.__name__} matches nothing, as the model has no such "
                    "layer with parameters. Remove it."
                )
            patterns += found
        else:
            raise UsageError(
                f"{option} takes globs on parameter names, and module classes, not {selector!r}."
            )
    return patterns
