"""brigade.Monitor."""

import contextlib
import dataclasses
import logging
import multiprocessing.util
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from brigade import _logging
from brigade._C import Error, MismatchError, UsageError
from brigade._ddp import wrapper as ddp
from brigade._monitor import alerts, later
from brigade._monitor.activations import Activations
from brigade._monitor.adapters import adapter_for, unwrapped
from brigade._monitor.gradients import Gradients, Reading
from brigade._monitor.omissions import Omissions
from brigade._monitor.options import Options, check_others
from brigade._monitor.output import Output
from brigade._monitor.parameter_table import ParameterTable
from brigade._monitor.peers import Peers
from brigade._monitor.records import ACTIVATION_KINDS, Alert, Block, NonFiniteError, Record
from brigade._monitor.scaling import Scale, Scaling
from brigade._monitor.state import State
from brigade._monitor.wrappers import find_wrappers

log = logging.getLogger("brigade.monitor")


@dataclasses.dataclass
class _Queued:
    """A step that the host has left to the GPU. It is checked as the next one begins."""

    step: int
    read: Callable[[], Reading]
    scale: Scale
    unpublished: bool  # it is one to record, and has not been
    updated: bool | later.Later = False


class Monitor:
    """Records statistics of a model's tensors at each optimizer step, and raises the alarm.

    Every rank makes one, with the same arguments, after the model has been wrapped.

    Args:
        model: A module, wrapped or not, or a list of Megatron's model chunks.
        optimizer: Without one, each backward that averages the gradients counts as a step.
        out: The folder for stats.csv. A resumed run appends.
        watch: Kinds, of grad, local_grad, param, exp_avg, exp_avg_sq, update, ratio, direction,
            activation, activation_grad, and those added with `register_metric`.
        targets: Globs on the names of parameters and modules. The default is all.
        every: Record every so many steps. NaNs and spikes are looked for at all steps.
        start: The first step to record. Steps count from 1.
        steps: How many steps to record.
        eps: Values smaller than this in size count as zero.
        on_alert: Called on every rank with each `Alert`, before the update.
        on_nonfinite: "warn", or "raise" for a `NonFiniteError` on every rank before the update.
        spike: A gradient norm this many times its running mean is a spike. None: none is.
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
        on_nonfinite: str = "warn",
        spike: float | None = 10.0,
        tensorboard: bool = False,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        options = Options.checked(watch, targets, every, start, steps, eps, on_nonfinite, spike)
        check_others(out, on_alert, tensorboard, process_group)
        eps, spike = options.eps, options.spike
        _logging.adopt(log)
        module, wrapper, engine = find_wrappers(model)
        optimizer = engine.optimizer if optimizer is None and engine is not None else optimizer
        fused = wrapper if isinstance(wrapper, ddp.DistributedDataParallel) else None
        options.require(optimizer is not None, fused is not None)
        self._options = options
        self._on_alert = on_alert
        self._wrapper = wrapper
        self._adapter = adapter = adapter_for(optimizer)
        self._peers = peers = Peers(
            process_group or getattr(wrapper, "process_group", None), wrapper
        )
        _require_equal(peers, options)
        self._parameters = parameters = ParameterTable(
            module, adapter, peers, options.targets, getattr(wrapper, "parameters_to_ignore", ())
        )
        _require_tensors(parameters, options)
        self._output, self._last_run = self._open(out, tensorboard)
        if peers.leads and optimizer is not None:
            log.info("%s is read by %s", type(optimizer).__name__, type(adapter).__name__)

        self._taken: int | None = None  # steps; known once the script has loaded its checkpoint
        self._first = 1  # of this run's steps
        self._due: list[Block] | None = None  # the records so far of the step that is under way
        self._latest: list[Block] = []
        self._queued: _Queued | None = None
        # The ranks confer about a NaN, so all must look for one at the same point.
        asks = on_alert is not None or options.on_nonfinite == "raise"
        behind = fused is not None and any(map(later.runs_behind, module.parameters()))
        self._runs_ahead = all(peers.gather(behind and not asks).values())
        self._omissions = Omissions(parameters, peers.leads)
        self._repeats = alerts.Repeats()
        self._spikes = alerts.Spikes(parameters, spike) if spike is not None else None
        self._scaling = scaling = Scaling(
            adapter, unwrapped(optimizer), lambda: self._gradients.expect_backward(), self._skipped
        )
        on_backward = self._step_without_optimizer if optimizer is None else None
        self._gradients = Gradients(fused, parameters, scaling, eps, on_backward)
        self._state = State(options.watch, parameters, eps)
        self._activations = Activations(
            options.watch, parameters, self._omissions, eps, self._may_record, scaling.of_backward
        )
        self._undo = [scaling.close, self._gradients.close, self._activations.close]
        if self._runs_ahead:  # unlike atexit, this also runs in a child that was forked
            self._undo.append(
                multiprocessing.util.Finalize(None, self._at_exit, (), None, 0).cancel
            )
        if optimizer is not None:
            self._undo.append(adapter.attach(self._before_update, self._after_update))

    def latest(self) -> list[Record]:
        """The records of the last step that was recorded, which are the same on every rank."""
        self._publish_queued()
        return [Record(*row) for block in self._latest for row in block.rows()]

    def flush(self) -> None:
        """Waits until the records so far are in the files."""
        self._publish_queued()
        if self._output is not None:
            self._output.flush()

    def close(self) -> None:
        """Stops monitoring, and flushes. Call it on all ranks, between the same two steps."""
        while self._undo:
            self._undo.pop()()
        self._peers.parted = True
        self._check_queued()
        self.flush()

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _at_exit(self) -> None:
        self._peers.parted = True
        writing = self._output.at_exit() if self._output else contextlib.nullcontext()
        with writing, contextlib.suppress(Error):  # which is why the script is ending
            self._check_queued()

    def _open(self, out: Any, tensorboard: bool) -> tuple[Output | None, int]:
        """One rank writes. If it cannot, all of them raise."""
        output = None
        outcome: int | UsageError = 0
        if self._peers.leads and out is not None:
            try:
                output = Output(out, tensorboard)
                outcome = output.step
            except UsageError as error:
                outcome = error
        outcome = next(iter(self._peers.gather(outcome).values()))
        if isinstance(outcome, UsageError):
            raise outcome
        return output, outcome

    def _resume(self, taken: int) -> None:
        self._taken, self._first = taken, taken + 1

    def _may_record(self) -> bool:
        self._count_queued()
        return self._taken is None or self._options.records(self._taken + 1, self._first)

    def _next_step(self) -> int:
        if self._taken is None:
            taken = np.array([self._adapter.steps_taken()])
            self._peers.reduce([taken], dist.ReduceOp.MAX)
            self._resume(int(taken[0]) or self._last_run)
        assert self._taken is not None
        return self._taken + 1

    def _step_without_optimizer(self) -> None:
        if getattr(self._wrapper, "require_forward_param_sync", True):  # False under no_sync
            self._before_update()
            self._after_update(True)

    def _before_update(self) -> None:
        self._check_queued()
        step, records = self._next_step(), self._may_record()
        with torch.no_grad():
            read = self._gradients.read()
            self._due = []
            if not records and step == self._first:
                self._activations.forget()
            if self._runs_ahead and (not records or set(self._options.watch) == {"grad"}):
                self._queued = _Queued(step, read, self._scaling.now(), records)
                return
            if records:
                self._due = self._gradient_blocks(step, read()) + self._activations.blocks(step)
                self._state.before_update(self._scaling.of_step())
        self._check(step, read(), self._scaling.now())

    def _after_update(self, updated: bool | later.Later) -> None:
        if self._due is None:
            return
        if self._queued is not None:
            self._queued.updated = updated
        elif updated:
            step = self._next_step()
            if self._may_record():
                with torch.no_grad():
                    self._publish(self._due + self._state.after_update(step))
            self._reach(step)
        self._end_step()

    def _reach(self, step: int) -> None:
        self._taken = step
        if self._output is not None:
            self._output.reached(step)

    # These three wait for the GPU's last step. By the next one it has a backward to go on with.

    def _count_queued(self) -> None:
        if (queued := self._queued) and self._taken != queued.step and queued.updated:
            self._reach(queued.step)

    def _publish_queued(self) -> None:
        self._count_queued()
        if (queued := self._queued) and queued.unpublished:
            reading = queued.read()
            if queued.updated or (reading.bad.any() and not queued.scale.handles_overflow()):
                queued.unpublished = False
                self._publish(self._gradient_blocks(queued.step, reading))

    def _check_queued(self) -> None:
        """Collective."""
        self._publish_queued()
        if queued := self._queued:
            self._queued = self._due = None
            self._check(queued.step, queued.read(), queued.scale)

    def _end_step(self) -> None:
        self._due = None
        self._state.forget()
        self._scaling.reset()

    def _skipped(self) -> None:
        """GradScaler has left a step out."""
        if not self._scaling.now().handles_overflow():
            self._before_update()
        self._gradients.forget()
        self._activations.forget()
        self._end_step()

    def _gradient_blocks(self, step: int, reading: Reading) -> list[Block]:
        block, blocks = self._parameters.block, []
        if "grad" in self._options.watch:
            blocks.append(block(step, "grad", None, reading.table, reading.types))
        if "local_grad" in self._options.watch:
            everyone = self._peers.gather((reading.local, reading.local_types))
            blocks += [block(step, "local_grad", rank, *its) for rank, its in everyone.items()]
        return blocks

    def _check(self, step: int, reading: Reading, scale: Scale) -> None:
        if not reading.bad.any():
            self._alert(self._spikes.check(step, reading) if self._spikes else None)
        elif not scale.handles_overflow():
            alert = alerts.nonfinite(step, reading, self._parameters, self._peers)
            if self._due:  # there may be no update
                self._publish(self._due)
                self._due = []
            self._alert(alert)
            if self._options.on_nonfinite == "raise":
                self._end_step()
                self.flush()
                self._peers.gather(None)  # a launcher kills all ranks as soon as one has ended
                raise NonFiniteError(alert.message)

    def _alert(self, alert: Alert | None) -> None:
        alert, is_news = self._repeats.count(alert)
        if alert is None:
            return
        if is_news:
            if self._peers.leads or self._peers.apart:
                log.warning("%s", alert)
            if self._output is not None:
                self._output.add_alert(alert)
        if self._on_alert is not None:
            self._on_alert(alert)

    def _publish(self, blocks: list[Block]) -> None:
        if not blocks:
            return
        same_step = [
            block
            for block in self._latest
            if block.step == blocks[0].step and all(block.kind != new.kind for new in blocks)
        ]
        self._latest = same_step + blocks
        if self._output is not None:
            self._output.add_blocks(blocks)
        self._omissions.check(blocks)


def _require_equal(peers: Peers, options: Options) -> None:
    (first, expected), *others = peers.gather(dataclasses.asdict(options)).items()
    for rank, theirs in others:
        for name in (name for name in expected if expected[name] != theirs[name]):
            raise MismatchError(
                f"the monitor has {name}={expected[name]!r} on rank {first}, but "
                f"{name}={theirs[name]!r} on rank {rank}. Give all ranks the same."
            )


def _require_tensors(parameters: ParameterTable, options: Options) -> None:
    if not parameters.names:
        raise UsageError("the model has no parameters, so there is nothing to monitor.")
    for kind in options.watch:
        if not (parameters.any_modules if kind in ACTIVATION_KINDS else parameters.wanted.any()):
            what = "module outside TorchScript" if kind in ACTIVATION_KINDS else "parameter"
            raise UsageError(f"{kind} is watched, but the targets match no {what}.")
