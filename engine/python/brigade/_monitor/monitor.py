"""brigade.Monitor."""

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.amp.grad_scaler import GradScaler

from brigade import _logging
from brigade._C import UsageError
from brigade._ddp import wrapper as ddp
from brigade._monitor.adapters import unknown_wrapper
from brigade._monitor.optimizers import Optimizers, listed
from brigade._monitor.options import Options, check_others
from brigade._monitor.parameter_table import ParameterTable
from brigade._monitor.peers import Peers
from brigade._monitor.recorder import Recorder
from brigade._monitor.records import Alert, Record
from brigade._monitor.sink import Sink
from brigade._monitor.wrappers import find_wrappers

log = logging.getLogger("brigade.monitor")


class Monitor:
    """Records statistics of a model's tensors at each optimizer step, and raises the alarm.

    Every rank makes one, with the same arguments, after the model has been wrapped. Unless it is
    closed, it lasts as long as the model or the optimizer does.

    Args:
        model: A module, wrapped or not, or a list of Megatron's model chunks.
        optimizer: One, or a list. Without any, each backward that averages counts as a step.
        out: The folder for the files. A resumed run appends, and a new one moves the old aside.
        watch: Kinds, of grad, local_grad, param, exp_avg, exp_avg_sq, update, ratio, direction,
            delta, noise_scale, activation, activation_grad, and those added with `register_metric`.
        targets: Globs on the names of parameters and modules. The default is all.
        every: Record every so many steps. NaNs and spikes are looked for at all steps.
        start: The first step to record. Steps count from 1.
        steps: How many steps to record.
        eps: Values smaller than this in size count as zero.
        on_alert: Called on every rank with each `Alert`, before the update.
        on_records: Called on every rank with a list of each recorded step's records.
        on_nonfinite: "warn"; "raise" for a `NonFiniteError` on every rank before the update; or
            "skip" to leave the update out, and raise only after ten such steps in a row.
        spike: A gradient norm this many times its running mean is a spike. None: none is.
        scaler: The script's GradScaler. Without it, the monitor listens to all.
        steps_taken: Where the count starts: 0 for a new run. The default is the checkpoint's.
        tensorboard: Also write TensorBoard's events into `out`.
        process_group: The ranks that train this model. The default is the wrapper's, or all.
    """

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        optimizer: Any = None,
        *,
        out: str | os.PathLike[str] | None = None,
        watch: str | Iterable[str] = ("grad",),
        targets: str | Iterable[str] | None = None,
        every: int = 1,
        start: int | None = None,
        steps: int | None = None,
        eps: float = 1e-8,
        on_alert: Callable[[Alert], object] | None = None,
        on_records: Callable[[list[Record]], object] | None = None,
        on_nonfinite: str = "warn",
        spike: float | None = 10.0,
        scaler: GradScaler | None = None,
        steps_taken: int | None = None,
        tensorboard: bool = False,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        options = Options.checked(
            watch, targets, every, start, steps, eps, on_nonfinite, spike, steps_taken
        )
        check_others(out, on_alert, on_records, scaler, tensorboard, process_group)
        _logging.adopt(log)
        module, wrapper, engine = find_wrappers(model)
        optimizer = engine.optimizer if optimizer is None and engine is not None else optimizer
        brigade_wrapper = wrapper if isinstance(wrapper, ddp.DistributedDataParallel) else None
        given: list[Any] = []
        if isinstance(optimizer, Optimizers):  # from `brigade run`
            optimizers = optimizer
        else:
            optimizers, given = Optimizers(optimizer), listed(optimizer)
        options.require(optimizers, brigade_wrapper is not None, unknown_wrapper(given))
        peers = Peers(process_group or getattr(wrapper, "process_group", None), wrapper)
        options.require_equal(peers)
        parameters = ParameterTable(
            module, optimizers, peers, options.targets, getattr(wrapper, "parameters_to_ignore", ())
        )
        options.require_tensors(parameters)
        sink = Sink(out, tensorboard, peers)
        for each, adapter in zip(given, optimizers.adapters, strict=False) if peers.leads else ():
            log.info("%s is read by %s", type(each).__name__, type(adapter).__name__)
        self._recorder = Recorder(options, parameters, brigade_wrapper, sink, on_alert, on_records)
        self._recorder.watch(model, brigade_wrapper, given, scaler)

    def log(self, /, **scalars: Any) -> None:
        """Stores numbers, such as `loss=loss`, with the step whose forward ran last.

        No peer takes part. The files get those of the group's first rank.
        """
        if not self._recorder.is_open:
            raise UsageError("the monitor has been closed, so it logs no more.")
        self._recorder.scalars.add(scalars)

    def latest(self) -> list[Record]:
        """The records of the last step that was recorded, which are the same on every rank."""
        return self._recorder.latest()

    def flush(self) -> None:
        """Waits until the records so far are in the files."""
        self._recorder.flush()

    def close(self) -> None:
        """Stops monitoring, and flushes. Call it on all ranks, between the same two steps."""
        self._recorder.close()

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
