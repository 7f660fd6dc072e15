"""brigade.Monitor."""

import contextlib
import dataclasses
import logging
import multiprocessing.util
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.amp.grad_scaler import GradScaler

from brigade import _logging, _torch
from brigade._C import Error, MismatchError, UsageError
from brigade._ddp import wrapper as ddp
from brigade._monitor import later
from brigade._monitor.activations import Activations
from brigade._monitor.adapters import adapter_for, unknown_wrapper, unwrapped
from brigade._monitor.adapters.any_optimizer import AnyOptimizer
from brigade._monitor.adapters.several import ListAdapter
from brigade._monitor.alarm import Alarm
from brigade._monitor.delta import Delta
from brigade._monitor.forward import Forward
from brigade._monitor.gradients import Gradients, Reading
from brigade._monitor.noise import NoiseScale
from brigade._monitor.omissions import Omissions
from brigade._monitor.options import Options, check_others
from brigade._monitor.output import open_output
from brigade._monitor.parameter_table import ParameterTable
from brigade._monitor.peers import Peers
from brigade._monitor.publisher import Publisher
from brigade._monitor.records import ACTIVATION_KINDS, Alert, Block, NonFiniteError, Record
from brigade._monitor.scalars import Scalars
from brigade._monitor.scaling import Scale, Scaling
from brigade._monitor.state import State
from brigade._monitor.steps import Steps
from brigade._monitor.times import Times
from brigade._monitor.wrappers import find_wrappers

log = logging.getLogger("brigade.monitor")


@dataclasses.dataclass
class _Queued:
    """A step that the host has left to the GPU. It is checked as the next one begins."""

    step: int
    read: Callable[[], Reading]
    scale: Scale
    forward: Forward
    unpublished: bool  # it is one to record, and has not been
    updated: bool | later.Later = False


class Monitor:
    """Records statistics of a model's tensors at each optimizer step, and raises the alarm.

    Every rank makes one, with the same arguments, after the model has been wrapped.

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
        self._options = options = Options.checked(
            watch, targets, every, start, steps, eps, on_nonfinite, spike, steps_taken
        )
        check_others(out, on_alert, on_records, scaler, tensorboard, process_group)
        _logging.adopt(log)
        module, wrapper, engine = find_wrappers(model)
        optimizer = engine.optimizer if optimizer is None and engine is not None else optimizer
        fused = wrapper if isinstance(wrapper, ddp.DistributedDataParallel) else None
        self._wrapper = wrapper
        self._adapter = adapter = adapter_for(optimizer)
        options.require(adapter, fused is not None, unknown_wrapper(optimizer))
        self._peers = peers = Peers(
            process_group or getattr(wrapper, "process_group", None), wrapper
        )
        _require_equal(peers, options)
        self._parameters = parameters = ParameterTable(
            module, adapter, peers, options.targets, getattr(wrapper, "parameters_to_ignore", ())
        )
        _require_tensors(parameters, options)
        self._output = open_output(out, tensorboard, peers)
        if peers.leads and optimizer is not None:
            log.info("%s is read by %s", type(optimizer).__name__, type(adapter).__name__)

        self._steps = Steps(options, parameters, self._output)
        self._due: list[Block] | None = None  # the records so far of the step that is under way
        self._queued: _Queued | None = None
        # The ranks confer about a NaN, so all must look for one at the same point.
        asks = on_alert is not None or options.on_nonfinite != "warn"
        behind = fused is not None and any(map(later.runs_behind, module.parameters()))
        self._runs_ahead = all(peers.gather(behind and not asks).values())
        omissions = Omissions(parameters, peers.leads)
        self._publisher = Publisher(self._output, omissions, on_records, peers.rank)
        self._alarm = Alarm(options, parameters, peers.of_wrapper(fused), self._output, on_alert)
        self._watch(fused, optimizer, scaler, omissions)

    def _watch(self, fused: Any, optimizer: Any, scaler: Any, omissions: Omissions) -> None:
        """Puts the hooks on."""
        options, parameters, adapter = self._options, self._parameters, self._adapter
        given = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        self._scaling = scaling = Scaling(
            adapter,
            [unwrapped(each) for each in given],
            scaler,
            lambda: self._gradients.expect_backward(),
            self._left_out,
        )
        on_backward = self._step_without_optimizer if optimizer is None else None
        self._gradients = gradients = Gradients(
            fused, parameters, scaling, options.eps, on_backward
        )
        self._state = State(options.watch, parameters, options.eps)
        self._delta = Delta(parameters, options.eps) if options.watches("delta") else None
        self._noise = None
        if options.watches("noise_scale"):
            self._noise = NoiseScale(self._peers, omissions, fused)
        self._activations = Activations(
            options.watch, parameters, omissions, options.eps, self._may_record, scaling.of_backward
        )
        self._times = fused and Times(lambda: gradients.wrapper, self._peers, self._output)
        self._scalars = Scalars(self._progress, lambda now: self._publisher.publish([], now))
        self._undo = [scaling.close, gradients.close, self._activations.close]
        if self._runs_ahead:
            self._at_exit(self._check_queued)
        if isinstance(adapter, ListAdapter):
            adapter.has_new_gradients, adapter.on_update = (
                gradients.are_new,
                self._scalars.note_update,
            )
        if isinstance(adapter, AnyOptimizer):
            adapter.has_new_gradients, adapter.on_found = (
                gradients.are_new,
                scaling.await_optimizer(),
            )
        if optimizer is not None:
            self._undo.append(adapter.attach(self._before_update, self._after_update))

    def log(self, /, **scalars: Any) -> None:
        """Stores numbers, such as `loss=loss`, with the step whose forward ran last.

        No peer takes part. The files get those of the group's first rank.
        """
        if not self._undo:
            raise UsageError("the monitor has been closed, so it logs no more.")
        self._scalars.add(scalars)

    def latest(self) -> list[Record]:
        """The records of the last step that was recorded, which are the same on every rank."""
        self._publish_queued()
        return self._publisher.latest()

    def flush(self) -> None:
        """Waits until the records so far are in the files."""
        self._publish_queued()
        if self._output is not None:
            self._output.flush()

    def close(self) -> None:
        """Stops monitoring, and flushes. Call it on all ranks, between the same two steps."""
        if not self._undo:
            return self.flush()
        try:
            self._finish()
        finally:
            if self._output is not None:
                self._output.close()

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _finish(self) -> None:
        while self._undo:
            self._undo.pop()()
        self._peers.parted = True
        self._adapter._end_step()
        self._check_queued()
        if self._scalars:
            self._publisher.publish([], self._scalars.end_step(self._steps.next()))
        if self._times and self._steps.settled:
            self._times.write(self._steps.next() - 1, at_once=True)
        self._steps.close()

    def _at_exit(self, action: Callable[[], None]) -> None:
        """Has it run as the process ends, unless the monitor has been closed."""

        def run() -> None:
            self._peers.parted = True
            with contextlib.suppress(Error):  # which is why the script is ending
                action()

        # Unlike atexit, this also runs in a child that was forked.
        self._undo.append(multiprocessing.util.Finalize(None, run, (), None, 0).cancel)

    def _progress(self) -> object:
        """Changes with each training forward. Without brigade's wrapper, only autograd can tell."""
        if (wrapper := self._gradients.wrapper) is None:
            return _torch.next_node_number()
        return wrapper.reducer.training_forwards, wrapper.reducer.native.rounds

    def _may_record(self) -> bool:
        self._count_queued()
        return self._steps.may_record()

    def _step_without_optimizer(self) -> None:
        if getattr(self._wrapper, "require_forward_param_sync", True):  # False under no_sync
            self._before_update()
            self._after_update(True)

    def _before_update(self) -> bool:
        """Returns whether to skip the update."""
        self._check_queued()
        steps = self._steps
        step, records = steps.next(), self._may_record()
        steps.before_update()
        with torch.no_grad():
            read, forward = self._gradients.read(), self._activations.take_forward()
            self._due = []
            if not records and step == steps.first:
                self._activations.forget()
            for alert in self._times.alerts(step) if self._times else ():
                self._alarm.tell(alert)
            needs_peers = records and set(self._options.watch) != {"grad"}
            if self._runs_ahead and not needs_peers:
                self._queued = _Queued(step, read, self._scaling.now(), forward, records)
                return False
            if records:
                self._due = self._gradient_blocks(step, read()) + self._activations.blocks(step)
                self._state.before_update(self._scaling.of_step)
                if self._delta is not None:
                    self._delta.before_update()
        return self._check(step, read(), self._scaling.now(), forward)

    def _after_update(self, updated: bool | later.Later) -> None:
        if (blocks := self._due) is None:
            return
        if self._queued is not None:
            self._queued.updated = updated
            self._steps.after_update(self._queued.step, updated)
            return self._end_step(self._queued.step, [])
        if not updated:
            return self._end_without_update(self._steps.next())
        step = self._steps.next()
        if not self._may_record():
            blocks = []
        elif not self._peers.parted or len(self._peers.ranks) == 1:  # each has only its share
            with torch.no_grad():
                blocks = blocks + self._state.after_update(step)
                blocks += self._delta.after_update(step) if self._delta else []
        for block in blocks:
            block.step = step
        self._steps.reach(step)
        self._end_step(step, blocks)

    def _end_without_update(self, step: int) -> None:
        self._alarm.leave_out(step)
        self._end_step(step, [])

    def _end_step(self, step: int, blocks: list[Block]) -> None:
        self._due = None
        self._state.forget()
        if self._delta is not None:
            self._delta.forget()
        self._scaling.reset()
        if self._steps.settled:
            if self._times:
                self._times.write(step)
            self._publisher.publish(blocks, self._scalars.end_step(step))

    def _left_out(self) -> None:
        """GradScaler has left out a step, or that of one of several optimizers."""
        if self._adapter._end_step():
            return
        if not self._scaling.now().handles_overflow():
            self._before_update()
        self._gradients.forget()
        self._activations.forget()
        self._activations.take_forward()
        self._end_without_update((self._steps.taken or 0) + 1)

    # These three wait for the GPU's last step. By the next one it has a backward to go on with.

    def _count_queued(self) -> None:
        if (queued := self._queued) and self._steps.taken != queued.step and queued.updated:
            self._steps.reach(queued.step)

    def _publish_queued(self) -> None:
        self._count_queued()
        if (queued := self._queued) and queued.unpublished:
            reading = queued.read()
            if queued.updated or (reading.bad.any() and not queued.scale.handles_overflow()):
                queued.unpublished = False
                self._publisher.publish(self._gradient_blocks(queued.step, reading), [])

    def _check_queued(self) -> None:
        """Collective."""
        self._publish_queued()
        if queued := self._queued:
            self._queued = self._due = None
            self._check(queued.step, queued.read(), queued.scale, queued.forward)
            if not queued.updated:
                self._alarm.leave_out(queued.step)

    def _gradient_blocks(self, step: int, reading: Reading) -> list[Block]:
        block, blocks = self._parameters.block, []
        if "grad" in self._options.watch:
            blocks.append(block(step, "grad", None, reading.table, reading.types))
        if "local_grad" in self._options.watch:
            everyone = self._peers.gather((reading.local, reading.local_types))
            blocks += [block(step, "local_grad", rank, *its) for rank, its in everyone.items()]
        return blocks + (self._noise.blocks(step, reading) if self._noise else [])

    def _check(self, step: int, reading: Reading, scale: Scale, forward: Forward) -> bool:
        """Returns whether to skip the update."""
        if not reading.bad.any():
            self._alarm.check_finite(step, reading, forward)
            return False
        skips = self._options.on_nonfinite == "skip"
        if scale.handles_overflow():
            return skips  # of several optimizers, a scaler stops only those that have overflowed
        if self._due:  # there may be no update
            blocks, self._due = self._due, []
            self._publisher.publish(blocks, [])
        if (words := self._alarm.check_nonfinite(step, reading, forward)) is not None:
            self._end_without_update(step)
            self.flush()
            self._peers.gather(None)  # a launcher kills all ranks as soon as one has ended
            raise NonFiniteError(words)
        return skips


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
