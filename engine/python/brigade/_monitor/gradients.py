"""Finds the figures of the gradients, as backward left them, and where a NaN came from.

Under brigade's wrapper the transport takes them as it reduces each bucket, in the **fused pass**,
and leaves them in a RoundLog. For any other model hooks measure each rank's own gradients as they
arrive, and the averaged ones are measured when they are final.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from brigade import _C, _torch
from brigade._ddp.wrapper import takeover_observers, wrapper_of
from brigade._monitor import clipping, records
from brigade._monitor.arrivals import Arrivals
from brigade._monitor.hooked import Hooked
from brigade._monitor.parameter_hooks import EndOfBackward, Newcomers
from brigade._monitor.parameter_table import Held, ParameterTable
from brigade._monitor.records import COUNT, MISSING, SQUARES, TYPE_CODES, UNSEEN, Array, not_finite
from brigade._monitor.scaling import Scaling
from brigade._patches import weakly


@dataclasses.dataclass
class Reading:
    """One step's gradients. The first three fields are the same on every rank."""

    table: Array
    types: Array
    bad: Array  # for each row, whether any rank's averaged gradient has a value that is not finite
    local: Array
    local_types: Array
    # The place in backward order and the row: of the first of this rank's own gradients that had
    # such a value, and of the first of its copies of the averaged ones.
    produced: tuple[int, int] | None
    # The size of this rank's own gradient of a row, or of all, in some unit. NaN if it is unknown.
    own_norm: Callable[[int | None], float]
    seen: tuple[int, int] | None = None
    backwards: int = 1  # how many of the step's backwards have averaged
    edited: bool = False  # whether the script had changed the gradients since it averaged them


class Gradients:
    def __init__(
        self,
        wrapper: Any,
        parameters: ParameterTable,
        scaling: Scaling,
        eps: float,
        on_backward: Callable[[], None] | None,
    ) -> None:
        """`wrapper` is brigade's, or None. `on_backward` is called as each backward ends."""
        self._module = parameters.module
        self._parameters = parameters
        self._peers = peers = parameters.peers
        self._scaling = scaling
        self._eps = eps
        self._on_backward = on_backward
        self._end = EndOfBackward(weakly(self._after_backward))
        self._backwards = 0  # how many the hooks have seen
        self._hooked: list[Held] = []  # the parameters that the fused pass does not see
        self._missed: set[str] = set()  # the paths of parameters that the pass was found to miss
        self._new: set[Held] = set()  # parameters that have come since the last step
        is_final = parameters.optimizers.final_after_backward
        self._arrivals = Arrivals(len(peers.ranks) > 1, is_final, eps, self._end.expect)
        self._triggers = Arrivals(False, False, eps, self._end.expect)  # they only end a step
        self._newcomers = Newcomers(weakly(self._add_newcomer))
        self._has_newcomers = False

        self._figures = Hooked(parameters, scaling, eps)
        # Whether the script may turn out to average the gradients itself.
        self._may_average = is_final and not peers.alone
        clipping.listen(self, self._may_average)

        self.reducer: Any = None if wrapper is None else wrapper.reducer
        self._ignored = () if wrapper is None else wrapper.parameters_to_ignore
        self._earlier_rounds = 0  # of the wrappers that the model had before
        self._log = None if wrapper is None else _C.RoundLog([])
        self._hook()
        self._name_rows()
        if wrapper is not None:
            self._observe(wrapper)
            takeover_observers.add(self)

    def close(self) -> None:
        for hooks in (self._arrivals, self._triggers, self._newcomers):
            hooks.close()
        clipping.listen(self, False)
        if self._log is not None:
            self._unobserve()
            takeover_observers.discard(self)

    def expect_backward(self) -> None:
        """Tells the fused pass what counts as zero at the present loss scale."""
        if self._log is None:
            return
        factor = self._scaling.on_device()
        if factor is None or not factor.is_cuda or self._devices != {factor.device}:
            factor, scale = None, self._scaling.of_backward()
        else:
            scale = self._scaling.now().of_optimizer
        self.reducer.native.observe(self._log, self._eps * scale, factor)

    def read(self) -> Callable[[], Reading]:
        """Collective, unless the fused pass has taken everything. Starts the next step afresh.

        Returns a function that gives the reading. That function is not collective, and only it
        waits for the figures of the fused pass.
        """
        new = self._follow_model()
        if not self._scaling.confirm():
            self._figures.drop()
            self.expect_backward()
        log = self._log.detach() if self._log is not None else None
        if log is None:
            if len(self._hooked) < len(self._parameters.held):
                self._figures.after_backward.drop()
            measured = self._measure(self._parameters.held, self._may_average)
            return lambda: measured

        self._figures.before_clipping.drop()
        clipping.listen(self, False)
        absent, scale, types = log.absent(), self._scaling.now(), self._types
        taken: list[Reading] = []

        def fused() -> Reading:
            if not taken:
                taken.append(_take_fused(log, scale.value(), types))
            return taken[0]

        # What has been replaced or resized since backward is not what the pass saw.
        for held in new:
            reading = fused()
            if held.parameter.grad is None or reading.table[held.row, COUNT] != _values_in(held):
                absent.append(held.row)
                reading.table[held.row] = reading.local[held.row] = records.empty_table(1)
                reading.types[held.row] = reading.local_types[held.row] = MISSING
                reading.bad[held.row] = False
        unhooked = (self._unhooked.get(row) for row in absent)
        if missed := {held.path for held in unhooked if held and held.parameter.grad is not None}:
            self._missed |= missed  # sparse, or averaged by a communication hook
            self._hook()
            self._name_rows()
            self._figures.drop()
        if self._hooked or len(self._parameters.held) < len(types):  # or another rank has some
            reading = fused()
            rest = self._measure(self._hooked)
            rows = rest.types != UNSEEN
            reading.table[rows], reading.types[rows] = rest.table[rows], rest.types[rows]
            reading.bad |= rest.bad
            reading.produced = reading.produced or rest.produced
            reading.seen = rest.seen
            in_pass = reading.own_norm
            reading.own_norm = lambda row: (
                rest.own_norm if row is not None and rows[row] else in_pass
            )(row)
        return fused

    def are_new(self) -> bool:
        """Whether a backward has made gradients since the last `read`."""
        return self._arrivals.any() or (self._log is not None and not self._log.empty())

    def backwards(self) -> tuple[int, int]:
        """Those that the fused pass has seen, as on all ranks, and those that hooks have seen."""
        rounds = 0 if self.reducer is None else self.reducer.native.rounds
        return self._earlier_rounds + rounds, self._backwards

    def forget(self) -> None:
        """The step was left out."""
        self._figures.drop()
        self._arrivals.take([], 0)
        if self._log is not None:
            self._log.detach()

    def agree_on_rows(self) -> None:
        """Collective."""
        self._parameters.agree()
        self._name_rows()

    def _follow_model(self) -> list[Held]:
        """Updates the parameter table, and returns the parameters that are new in this step."""
        self._rescan()
        outdated = np.array([self._parameters.outdated])
        # brigade's wrapper has compared the ranks' models, but for the parameters that it ignores.
        if self.reducer is None or self._ignored:
            self._peers.reduce([outdated], dist.ReduceOp.MAX)
        if outdated[0]:
            self.agree_on_rows()
        elif self._rehooked:
            self._name_rows()
        new, self._new = self._new, set()
        return [held for held in self._parameters.held if held in new] if new else []

    def on_takeover(self) -> None:
        """The script may have wrapped the model again."""
        latest: Any = wrapper_of(getattr(self._module, _torch.COMPILED, self._module))
        is_new = latest is not None and latest.reducer is not self.reducer
        if is_new and latest.process_group is self.reducer.group:
            self._earlier_rounds += self.reducer.native.rounds - latest.reducer.native.rounds
            self._unobserve()
            self._observe(latest)

    def _observe(self, wrapper: Any) -> None:
        self.reducer, self._ignored = wrapper.reducer, wrapper.parameters_to_ignore
        self._peers.follow(wrapper)
        self.reducer.observers.add(self)
        self.expect_backward()

    def on_comm_hook(self) -> None:
        """The fused pass does not see what a communication hook averages."""
        self._hook()

    def on_outputs(self, outputs: list[Tensor]) -> None:
        """A rank whose forward used no parameter takes part in the averaging, and in the step."""
        for output in outputs if self._on_backward is not None else ():
            if output.grad_fn is not None:
                output.register_hook(unserializable_hook(weakly(self._end.expect)))

    def _unobserve(self) -> None:
        self.reducer.observers.discard(self)
        self.reducer.native.unobserve(self._log)

    def _rescan(self) -> None:
        before = self._parameters.held
        if self._parameters.rescan() or self._has_newcomers:
            self._new |= set(self._parameters.held).difference(before)
            self._hook()

    def _add_newcomer(self, parameter: Tensor) -> None:
        self._has_newcomers = True
        self._arrivals.add(parameter)

    def _hook(self) -> None:
        module, held = self._module, self._parameters.held
        self._hooked = [each for each in held if self._bypasses_buckets(each)]
        self._arrivals.watch(module, [each.parameter for each in self._hooked])
        self._triggers.watch(module, [each.parameter for each in held if self._needs_trigger(each)])
        self._newcomers.watch(module)
        self._has_newcomers, self._rehooked = False, True

    def _needs_trigger(self, held: Held) -> bool:
        return self._on_backward is not None and not self._bypasses_buckets(held)

    def _bypasses_buckets(self, held: Held) -> bool:
        if self.reducer is None or held.path in self._missed:
            return True
        if (wrapper := self._peers.wrapper) is not None and _torch.comm_hooks(wrapper):
            return True
        owner = functools.reduce(getattr, held.path.split(".")[:-1], self._module)
        return held.path in self._ignored or getattr(owner, "sparse", None) is True

    def _name_rows(self) -> None:
        """Tells the fused pass the parameter table's rows."""
        self._rehooked = False
        if self._log is None:
            return
        # Rows that other ranks hold get a name that no parameter can have.
        paths = [f".{row}" for row in range(len(self._parameters.names))]
        self._types = np.full(len(paths), UNSEEN)
        for held in self._parameters.held:
            paths[held.row], self._types[held.row] = held.path, TYPE_CODES[held.dtype]
        self._log.set_rows(paths)
        self._devices = {held.parameter.device for held in self._parameters.held}
        self._unhooked = {held.row: held for held in set(self._parameters.held) - set(self._hooked)}

    def _after_backward(self) -> None:
        self._backwards += 1
        self._figures.drop()
        if self._figures.final_after_backward and self._hooked:
            self._rescan()
            scale = self._scaling.of_backward()
            self._figures.after_backward.read(self._hooked, lambda _: scale)
        if self._on_backward is not None:
            self._on_backward()

    def before_clipping(self) -> None:
        moment = self._figures.before_clipping
        if moment.versions is None and (self._log is None or self._log.empty()):
            moment.read(self._parameters.held, self._scaling.of_step)

    def _measure(self, parameters: list[Held], may_average: bool = False) -> Reading:
        figures = self._figures.measure(parameters)
        table, types, seen, bad, *_ = figures
        own, arrived = self._arrivals.take(self._hooked, len(table))
        clipping.listen(self, may_average and not figures.as_left)
        averages = may_average and not (self._figures.final_after_backward or bad.any())
        edited = averages and self._figures.are_edited(parameters, figures, own)

        order: list[int] = []
        if bad.any():  # without a backward, the likeliest order
            order = list(dict.fromkeys([*arrived, *(held.row for held in reversed(parameters))]))
        produced = not_finite(own) & bad
        # A parameter that was added unseen had no hooks yet. Backward reaches later layers first.
        new = (held for held in parameters if held.row not in arrived and held.everywhere)
        if produced.any() and (unhooked := [held.row for held in new if seen[held.row]]):
            last = max(unhooked)
            if last > (first := next(row for row in order if produced[row])):
                order.insert(order.index(first), last)
                produced[last] = True
        replicated = {held.row for held in parameters if held.everywhere} if order else ()
        return Reading(
            table,
            types,
            bad,
            local=own,
            local_types=np.where(types == UNSEEN, UNSEEN, MISSING),
            produced=next(((at, row) for at, row in enumerate(order) if produced[row]), None),
            own_norm=functools.partial(_norm_in, own),
            seen=next(((at, r) for at, r in enumerate(order) if seen[r] and r in replicated), None),
            edited=edited,
        )


def _take_fused(log: _C.RoundLog, scale: float, all_types: Array) -> Reading:
    taken = log.take(scale)
    assert taken is not None
    table, local, absent, late = taken
    types, local_types = all_types.copy(), all_types.copy()
    if absent or late:
        types[absent] = local_types[absent + late] = MISSING
    own = (local, local_types, log.origin(), log.own_norm)
    return Reading(table, types, not_finite(table), *own, backwards=log.backwards())


def _norm_in(table: Array, row: int | None) -> float:
    rows = table if row is None else table[[row]]
    return math.sqrt(rows[:, SQUARES].sum()) if rows[:, COUNT].any() else math.nan


def _values_in(held: Held) -> int:
    return math.prod(held.shape) * (1 + held.dtype.is_complex)
