"""The monitor's arguments, checked."""

import dataclasses
import logging
import numbers
import sys
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.amp.grad_scaler import GradScaler

from brigade._C import MismatchError, UsageError
from brigade._ddp.options import as_list
from brigade._monitor.files import STEP_LIMIT
from brigade._monitor.optimizers import Optimizers
from brigade._monitor.parameter_table import ParameterTable
from brigade._monitor.peers import Peers
from brigade._monitor.records import ACTIVATION_KINDS, KINDS, MOMENT_KINDS
from brigade._monitor.state import metrics


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments that must be the same on every rank."""

    watch: tuple[str, ...]
    targets: tuple[str, ...] | None
    every: int
    start: int | None
    steps: int | None
    eps: float
    on_nonfinite: str
    spike: float | None
    steps_taken: int | None

    @classmethod
    def checked(cls, watch: Any, targets: Any, *others: Any) -> "Options":
        known = [*KINDS, *sorted(metrics)]
        watch = _texts("watch", watch)
        if unknown := [kind for kind in watch if kind not in known]:
            raise UsageError(f'there is no kind "{unknown[0]}". Use any of: {", ".join(known)}.')
        if targets is not None and not (targets := _texts("targets", targets)):
            raise UsageError("targets is empty, so it matches nothing. Leave it out to watch all.")
        self = cls(tuple(kind for kind in known if kind in watch), targets, *others)

        for name in ("every", "start", "steps", "steps_taken"):
            value = getattr(self, name)
            least = 0 if name in ("start", "steps_taken") else 1
            if (value is not None or name == "every") and not _is(numbers.Integral, value, least):
                raise UsageError(f"{name} must be a whole number from {least} up, not {value!r}.")
        if not _is(numbers.Real, self.eps, 0):
            raise UsageError(f"eps must be a number from 0 up, not {self.eps!r}.")
        if self.spike is not None and not (_is(numbers.Real, self.spike, 1) and self.spike > 1):
            raise UsageError(f"spike must be a factor above 1, or None, not {self.spike!r}.")
        if not isinstance(self.on_nonfinite, str) or self.on_nonfinite not in _ON_NONFINITE:
            raise UsageError(
                f'on_nonfinite must be "skip", "warn" or "raise", not {self.on_nonfinite!r}.'
            )
        if (self.steps_taken or 0) >= STEP_LIMIT:
            raise UsageError(f"steps_taken must be below {STEP_LIMIT:.0e}.")
        spike = None if self.spike is None else float(self.spike)
        taken = None if self.steps_taken is None else int(self.steps_taken)
        return dataclasses.replace(self, eps=float(self.eps), spike=spike, steps_taken=taken)

    def require(self, optimizers: Optimizers, has_wrapper: bool, around: str | None) -> None:
        """`around` names what wraps the optimizer, and may change weights by itself."""
        for kind in self.watch:
            needs_optimizer = self.source_of(kind) == _STATE or kind == "delta"
            if needs_optimizer and not optimizers.present:
                raise UsageError(f"{kind} comes from the optimizer, so give the monitor that too.")
        for kind in ("local_grad", "noise_scale"):
            if kind in self.watch and not has_wrapper:
                raise UsageError(
                    f"{kind} comes from brigade.DistributedDataParallel, so wrap the model in that "
                    "before making the monitor. grad works on any model."
                )
        if self.on_nonfinite == "skip" and not optimizers.can_skip():
            given = " and ".join(type(each).__name__ for each in optimizers.present) or "none"
            raise UsageError(
                'on_nonfinite="skip" works on optimizers that step as torch\'s do, and the monitor '
                f'was given {given}. Use "raise", and catch the error.'
            )
        if around and self.on_nonfinite == "skip":
            raise UsageError(
                f'on_nonfinite="skip" cannot stop what {around} does around its optimizer\'s step. '
                "If that changes no weight, give the monitor the optimizer inside it."
            )
        if around and "delta" in self.watch:
            logging.getLogger("brigade.monitor").warning(
                "delta leaves out whatever %s does to the weights around its optimizer's step.",
                around,
            )

    def require_equal(self, peers: Peers) -> None:
        """Collective."""
        (first, expected), *others = peers.gather(dataclasses.asdict(self)).items()
        for rank, theirs in others:
            for name in (name for name in expected if expected[name] != theirs[name]):
                raise MismatchError(
                    f"the monitor has {name}={expected[name]!r} on rank {first}, but "
                    f"{name}={theirs[name]!r} on rank {rank}. Give all ranks the same."
                )

    def require_tensors(self, table: ParameterTable) -> None:
        if not table.names:
            raise UsageError("the model has no parameters, so there is nothing to monitor.")
        for kind in self.watch:
            if not (table.any_modules if kind in ACTIVATION_KINDS else table.wanted.any()):
                what = "module outside TorchScript" if kind in ACTIVATION_KINDS else "parameter"
                raise UsageError(f"{kind} is watched, but the targets match no {what}.")

    def records(self, step: int, first: int) -> bool:
        """Whether a step is recorded, in a run that began with the step `first`."""
        start = self.start or -(-(first if self.start is None else 1) // self.every) * self.every
        index, off = divmod(step - start, self.every)
        return index >= 0 and off == 0 and (self.steps is None or index < self.steps)

    @staticmethod
    def source_of(kind: str) -> str:
        """What must exist for a record of this kind, in words."""
        kind = metrics[kind].of if kind in metrics else kind
        if kind in MOMENT_KINDS:
            return _STATE
        return "the master copy" if kind in ("param", "delta", "delta_ratio") else "the gradient"


_STATE = "Adam's state"
_ON_NONFINITE = "warn", "skip", "raise"
_LARGEST = sys.float_info.max


def check_others(
    out: Any, on_alert: Any, on_records: Any, scaler: Any, tensorboard: Any, process_group: Any
) -> None:
    """The arguments that may differ between ranks. Only the rank that writes checks `out`."""
    if on_alert is not None and not callable(on_alert):
        raise UsageError(f"on_alert must be a function of an alert, not {on_alert!r:.80}.")
    if on_records is not None and not callable(on_records):
        raise UsageError(f"on_records must be a function of a list, not {on_records!r:.80}.")
    if not isinstance(scaler, GradScaler | None):
        raise UsageError(f"scaler must be a torch.amp.GradScaler, not {scaler!r:.80}.")
    if not isinstance(tensorboard, numbers.Integral | np.bool_ | None):
        raise UsageError(
            f"tensorboard must be True or False, not {tensorboard!r:.80}. Its events go into out."
        )
    if tensorboard and out is None:
        raise UsageError("tensorboard=True needs a folder to write to. Give out.")
    if not isinstance(process_group, dist.ProcessGroup | None):
        raise UsageError(
            f"process_group must be a group that this rank is in, not {process_group!r:.80}."
        )


def _texts(name: str, value: Any) -> tuple[str, ...]:
    texts: list[Any] = [None] if value is None else as_list(value)
    if strange := [text for text in texts if not isinstance(text, str)]:
        raise UsageError(f"{name} takes a string or a list of strings, not {strange[0]!r:.80}.")
    return tuple(sorted(set(texts)))


def _is(kind: type, value: Any, least: int) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool) and least <= value <= _LARGEST  # type: ignore[operator]
