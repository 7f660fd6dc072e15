"""Follows a model's steps for a `Monitor`: reads each one, checks it, and publishes its records."""

import contextlib
import dataclasses
import functools
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from brigade._C import Error
from brigade._monitor import later
from brigade._monitor.activations import Activations
from brigade._monitor.alarm import Alarm
from brigade._monitor.delta import Delta
from brigade._monitor.forward import Forward
from brigade._monitor.gradients import Gradients, Reading
from brigade._monitor.guard import Fault, Guard
from brigade._monitor.joins import Joins
from brigade._monitor.noise import NoiseScale
from brigade._monitor.omissions import Omissions
from brigade._monitor.optimizers import StepEvents
from brigade._monitor.options import Options
from brigade._monitor.parameter_table import ParameterTable
from brigade._monitor.progress import Progress, parts_of
from brigade._monitor.publisher import Publisher
from brigade._monitor.records import WHOLE_MODEL, Alert, Block, NonFiniteError, Record
from brigade._monitor.scalars import Scalars
from brigade._monitor.scaling import Scale, Scaling
from brigade._monitor.sink import Sink
from brigade._monitor.state import State
from brigade._monitor.steps import Steps
from brigade._monitor.times import Times
from brigade._monitor.weak import Anchor, at_exit, in_finalizer
from brigade._patches import Listeners, weakly

_EDITED = (
    "step %d: the script averages the gradients itself, and has changed them since. So grad comes "
    "after that change in each step that has a record of grad_edited."
)

recorders: "Listeners[Recorder]" = Listeners()  # of the open monitors


@dataclasses.dataclass
class _Step:
    """What is needed to check a step. One that is left to the GPU is checked as the next begins."""

    step: int
    read: Callable[[], Reading]
    scale: Scale
    forward: Forward
    occasion: object  # see Peers.begin
    # The other fields matter only while the step is queued.
    unpublished: bool  # the step is one to record, and its records are still to come
    updated: bool | later.Later = False
    written: bool = False  # the output's thread writes its rows, and may be first to read it
    lock: threading.RLock = dataclasses.field(default_factory=threading.RLock)
    blocks: list[Block] = dataclasses.field(default_factory=list)
    error: Error | None = None  # of the only read that there can be


class Recorder:
    """The model and the optimizer keep the recorder alive, and it closes when they are freed."""

    def __init__(
        self,
        options: Options,
        parameters: ParameterTable,
        brigade_wrapper: Any,
        sink: Sink,
        on_alert: Callable[[Alert], object] | None,
        on_records: Callable[[list[Record]], object] | None,
    ) -> None:
        """Collective. `brigade_wrapper` is None if the model has another wrapper, or none."""
        self.undo: list[Callable[[], object]] = []  # what closing must call
        self._pid = os.getpid()
        self._options = options
        self._parameters = parameters
        self._optimizers = parameters.optimizers
        self.peers = peers = parameters.peers
        self._sink = sink
        self.steps = Steps(options, parameters, sink)
        self._due: list[Block] | None = None  # the records so far of the step that is under way
        self._queued: _Step | None = None
        # The ranks confer about a NaN, so all must look for one at the same point.
        asks = on_alert is not None or options.on_nonfinite != "warn"
        behind = brigade_wrapper is not None and any(
            map(later.runs_behind, parameters.module.parameters())
        )
        self._runs_ahead = all(peers.gather(behind and not asks).values())
        self._omissions = Omissions(parameters)
        self.publisher = Publisher(sink, self._omissions, on_records, peers)
        self._averaging = peers.of_wrapper(brigade_wrapper)
        self._alarm = Alarm(options, parameters, self._averaging, sink, on_alert)
        self._times = brigade_wrapper and Times(brigade_wrapper.reducer, peers, sink)
        peers.start(self._optimizers.independent)

    @property
    def is_open(self) -> bool:
        return bool(self.undo)

    def watch(self, model: Any, brigade_wrapper: Any, given: Sequence[Any], scaler: Any) -> None:
        """Puts the hooks on. `model` and the `given` optimizers are as the script passed them.

        The parts refer to the recorder weakly, and so form no cycle.
        """
        omissions, peers = self._omissions, self.peers
        options, parameters, optimizers = self._options, self._parameters, self._optimizers
        has_optimizer = bool(given) or optimizers.independent
        on_scale, on_skip = weakly(self._expect_backward), weakly(self._left_out)
        self._scaling = scaling = Scaling(optimizers, given, scaler, on_scale, on_skip)
        on_backward = None if has_optimizer else weakly(self._step_without_optimizer)
        self._gradients = gradients = Gradients(
            brigade_wrapper, parameters, scaling, options.eps, on_backward
        )
        self._state = State(options.watch, parameters, options.eps)
        self._delta = Delta(parameters, options.eps) if "delta" in options.watch else None
        self._noise = NoiseScale(peers, omissions) if "noise_scale" in options.watch else None
        may_record = weakly(self._may_record)
        self._activations = Activations(
            options.watch, parameters, omissions, options.eps, may_record, scaling.of_backward
        )
        self._progress = progress = Progress(model, parameters, gradients)
        self.scalars = Scalars(progress, functools.partial(self.publisher.publish, []))
        self.undo += [scaling.close, gradients.close, self._activations.close, progress.close]
        recorders.add(self)
        if self._runs_ahead or peers.independent:
            self.undo.append(at_exit(self._exit, priority=0))
        if peers.name:
            in_join = weakly(self._run_out), weakly(self._catch_up)
            self.undo.append(Joins(peers, self.steps, self._times, self._sink, *in_join).close)
        if not optimizers.independent:  # `brigade run` keeps its own monitors alive
            module = parameters.module
            is_container = not given and isinstance(module, nn.ModuleList | nn.ModuleDict)
            keepers = parts_of(module) if is_container else [module]
            self.undo += [Anchor(keeper, self).remove for keeper in keepers]
        if has_optimizer:
            events = StepEvents(
                self._before_update,
                self._after_update,
                gradients.are_new,
                self.scalars.note_update,
                scaling.add_optimizer,
            )
            self.undo.append(optimizers.attach(events))
        self._guard = None
        if options.on_nonfinite != "warn":
            calls = weakly(self._in_foreign_step), weakly(self._stop_update)
            self._guard = Guard(parameters, gradients.backwards, *calls)
            self.undo.append(self._guard.close)

    def regroup(self) -> None:
        """Collective, once the groups have new members. The step that was under way is dropped."""
        self._queued = self._due = None
        self._gradients.forget()
        self._activations.forget()
        self._activations.take_forward()
        self._scaling.reset()
        self._averaging.read_members()
        self.peers.read_members()
        wrote = self._sink.output is not None
        with self.peers.meeting_again():
            self._gradients.agree_on_rows()
            self._sink.open()
            self.steps.regroup(has_new_writer=not wrote)
            if self._times:
                self._times.meet(self.peers)

    def latest(self) -> list[Record]:
        self._publish_queued()
        return self.publisher.latest()

    def flush(self) -> None:
        self._publish_queued()
        if self._sink.output is not None:
            self._sink.output.flush()

    def close(self, raised: bool = True) -> None:
        """If an exception is being handled, `raised` says that it is the cause."""
        if not self.is_open:
            return self.flush()
        try:
            self._finish(raised)
        finally:
            if self._sink.output is not None:
                self._sink.output.close()

    def __del__(self) -> None:
        self.let_go()

    def let_go(self) -> None:
        """Closes the monitor, as the script has dropped the model. A forked child does nothing."""
        if self.is_open and not sys.is_finalizing() and os.getpid() == self._pid:
            with in_finalizer(), contextlib.suppress(Error):  # which is why the model was dropped
                self.close(raised=False)

    def _finish(self, raised: bool = True) -> None:
        recorders.discard(self)
        while self.undo:
            self.undo.pop()()
        self.peers.parted = True
        if self._sink.output is not None:
            self._sink.output.stop_deferring()
        self._optimizers.end_step()
        self._check_queued()
        if self.scalars:
            self.publisher.publish([], self.scalars.end_step(self.steps.next()))
        if self._times and self.steps.settled:
            self._times.write(self.steps.next() - 1, at_once=True)
        self.steps.close(raised)

    def _exit(self) -> None:
        """The process is ending, and the monitor has not been closed."""
        self.peers.parted = True
        with contextlib.suppress(Error):  # which is why the script is ending
            self._finish() if self.peers.independent else self._check_queued()

    def _run_out(self) -> None:
        """This rank's data has run out, in a Join."""
        self._optimizers.end_step()
        self._check_queued()

    def _catch_up(self) -> None:
        """The rounds that this rank has shadowed were the peers' steps, and begin no new one."""
        self._gradients.forget()
        self.publisher.publish([], self.scalars.end_step(self.steps.taken or 0))

    def _expect_backward(self) -> None:
        self._gradients.expect_backward()

    def _may_record(self) -> bool:
        self._count_queued()
        return self.steps.may_record()

    def _step_without_optimizer(self) -> None:
        if self._progress.has_averaged():
            self._before_update()
            self._after_update(True)

    def _before_update(self, updates: bool = True) -> bool:
        """Returns whether to skip the update."""
        self._check_queued()
        steps = self.steps
        step, records = steps.next(), self._may_record()
        steps.before_update()
        with torch.no_grad():
            read, forward = self._gradients.read(), self._activations.take_forward()
            self._due = []
            if not records and step == steps.first:
                self._activations.forget()
            reducer, rounds = self._gradients.reducer, self._gradients.backwards()[0]
            occasion = rounds if self.peers.independent else step
            for alert in self._times.alerts(step, reducer) if self._times else ():
                self._alarm.tell(alert)
            begun = _Step(step, read, self._scaling.now(), forward, occasion, records)
            needs_peers = records and set(self._options.watch) != {"grad"}
            if self._runs_ahead and not needs_peers:
                self._queued = begun
                return False
            if records:
                self._due = self._gradient_blocks(step, read()) + self._activations.blocks(step)
                self._state.before_update(self._scaling.of_step)
                if self._delta is not None:
                    self._delta.before_update()
        return self._check(begun, updates)

    def _after_update(self, updated: bool | later.Later) -> None:
        if (blocks := self._due) is None:
            return
        if self._queued is not None:
            self._queued.updated = updated
            self.steps.after_update(self._queued.step, updated)
            if self._queued.unpublished and self._sink.output is not None:
                self._queued.written = True
                self._sink.output.add_later(functools.partial(self._blocks_of, self._queued))
            return self._end_step(self._queued.step, [])
        if not updated:
            return self._end_without_update(self.steps.next())
        step = self.steps.next()
        if not self._may_record():
            blocks = []
        elif not self.peers.parted or len(self.peers.ranks) == 1:  # each has only its share
            with torch.no_grad():
                blocks = blocks + self._state.after_update(step)
                blocks += self._delta.after_update(step) if self._delta else []
        for block in blocks:
            block.step = step
        self.steps.reach(step)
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
        if self.steps.settled:
            if self._times:
                self._times.write(step)
            self.publisher.publish(blocks, self.scalars.end_step(step))

    def _left_out(self) -> None:
        """GradScaler has left out a step, or that of one of several optimizers."""
        if (self.peers.independent and os.getpid() != self._pid) or self._optimizers.end_step():
            return
        if not self._scaling.now().handles_overflow():
            self._before_update(updates=False)
        elif self._guard is not None and (fault := self._guard.check_step(True)) is not None:
            self._stop_update(fault)  # on a rank that has not overflowed
        self._gradients.forget()
        self._activations.forget()
        self._activations.take_forward()
        self._end_without_update((self.steps.taken or 0) + 1)

    # The next four methods wait for the GPU to finish the queued step. When the next step calls
    # them, the GPU has another backward to go on with, so it does not stand idle.

    def _count_queued(self) -> None:
        if (queued := self._queued) and self.steps.taken != queued.step and queued.updated:
            self.steps.reach(queued.step)

    def _publish_queued(self) -> None:
        self._count_queued()
        if (queued := self._queued) and queued.unpublished and (blocks := self._blocks_of(queued)):
            queued.unpublished = False
            self.publisher.publish(blocks, [], queued.written)

    def _blocks_of(self, queued: _Step) -> list[Block]:
        """A step that a loss scale has left out has no blocks. Any thread may ask."""
        with queued.lock:
            if queued.error is not None:
                raise queued.error
            try:
                reading = queued.read()
            except Error as error:
                queued.error = error
                raise
            counts = queued.updated or (reading.bad.any() and not queued.scale.handles_overflow())
            if counts and not queued.blocks:
                queued.blocks = self._gradient_blocks(queued.step, reading)
            return queued.blocks

    def _check_queued(self) -> None:
        """Collective."""
        self._publish_queued()
        if queued := self._queued:
            self._queued = self._due = None
            self._check(queued)
            if not queued.updated:
                self._alarm.leave_out(queued.step)

    def _gradient_blocks(self, step: int, reading: Reading) -> list[Block]:
        block, reducer, blocks = self._parameters.block, self._gradients.reducer, []
        if "grad" in self._options.watch:
            blocks.append(block(step, "grad", None, reading.table, reading.types))
            if reading.edited:
                blocks.append(Block.of_number(step, "grad_edited", None, WHOLE_MODEL, 1))
                self._omissions.say(_EDITED, step)
        if "local_grad" in self._options.watch:
            everyone = self.peers.confer((reading.local, reading.local_types))
            blocks += [block(step, "local_grad", rank, *its) for rank, its in everyone.items()]
        return blocks + (self._noise.blocks(step, reading, reducer) if self._noise else [])

    def _check(self, begun: _Step, updates: bool = True) -> bool:
        """Returns whether to skip the update. An update follows unless `updates` is False."""
        step, reading, forward = begun.step, begun.read(), begun.forward
        self.peers.begin(begun.occasion)
        bad, guard = bool(reading.bad.any()), self._guard
        scaled = (bad or guard is not None) and begun.scale.handles_overflow()
        fault = None
        if guard is not None:
            if guard.is_skipping():
                return True
            fault = guard.check_step(scaled, None if updates or not bad else reading)
        if fault is None and not bad:
            self._alarm.check_finite(step, reading, forward)
            return False
        if fault is None and scaled:
            # Of several optimizers, a scaler stops only those that have overflowed.
            return self._options.on_nonfinite == "skip"
        if self._due:  # there may be no update
            blocks, self._due = self._due, []
            self.publisher.publish(blocks, [])
        if (words := self._alarm.check_nonfinite(step, reading, forward, fault)) is not None:
            self._end_without_update(step)
            self._raise(words, True)
        if guard is not None and fault is not None:
            guard.note_skip()
        return fault is not None

    def _in_foreign_step(self) -> bool:
        return self._due is not None and not self._optimizers.can_skip()

    def _stop_update(self, fault: Fault) -> None:
        """For an update that does not begin a step. If this returns, the update is skipped."""
        step = self.steps.next() if fault.shared else (self.steps.taken or 0) + 1
        self.peers.begin(step)
        self.peers.speaks |= not fault.shared
        if (words := self._alarm.check_update(step, fault)) is not None:
            self._raise(words, fault.shared)

    def _raise(self, words: str, shared: bool) -> None:
        self.flush()
        if shared:
            self.peers.confer(None)  # a launcher kills all ranks as soon as one has ended
        raise NonFiniteError(words)
