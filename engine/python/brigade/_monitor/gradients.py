"""Finds the figures of the gradients, as backward left them, and where a NaN came from.

brigade's wrapper takes them in its fused pass. For any other model hooks measure each rank's own
gradients as they arrive, and the averaged ones are measured when they are final.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor

from brigade import _C, _torch
from brigade._ddp.wrapper import wrapper_of
from brigade._monitor import records
from brigade._monitor.arrivals import Arrivals
from brigade._monitor.hooks import EndOfBackward, Newcomers
from brigade._monitor.meter import Meter
from brigade._monitor.parameter_table import Held, ParameterTable
from brigade._monitor.records import COUNT, MISSING, SQUARES, TYPE_CODES, UNSEEN, Array, not_finite
from brigade._monitor.scaling import Scaling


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
    backwards: int = 1  # that have averaged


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
        self._adapter = adapter = parameters.adapter
        self._peers = peers = parameters.peers
        self._scaling = scaling
        self._eps = eps
        self._on_backward = on_backward
        self._meter = Meter(0, eps)  # with a row for each parameter that is being measured
        self._end = EndOfBackward(self._after_backward)
        self._hooked: list[Held] = []  # those that the fused pass does not see
        self._strays: set[str] = set()  # the paths of those that turned out to be such
        self._new: set[Held] = set()  # since the last step
        self._arrivals = Arrivals(
            len(peers.ranks) > 1, adapter._final_after_backward, eps, self._end.expect
        )
        self._triggers = Arrivals(False, False, eps, self._end.expect)  # they only end a step
        self._newcomers = Newcomers(self._welcome)
        self._welcomed = False

        # A script may clip between backward and the step, which hides spikes and spreads NaNs.
        self._reads_early = adapter._final_after_backward
        # The gradients that were read then.
        self._early: dict[Held, tuple[int, int] | None] | None = None
        self._early_meter = Meter(0, eps)

        self.wrapper = wrapper
        self._log = None if wrapper is None else _C.RoundLog([])
        self._hook()
        self._name_rows()
        if wrapper is not None:
            self._observe(wrapper)

    def close(self) -> None:
        for hooks in (self._arrivals, self._triggers, self._newcomers):
            hooks.close()
        if self._log is not None:
            self._unobserve()

    def expect_backward(self) -> None:
        """Tells the fused pass what counts as zero at the present loss scale."""
        if self._log is None:
            return
        factor = self._scaling.on_device()
        if factor is None or not factor.is_cuda or self._devices != {factor.device}:
            factor, scale = None, self._scaling.of_backward()
        else:
            scale = self._adapter.loss_scale()
        self.wrapper.reducer.native.observe(self._log, self._eps * scale, factor)

    def read(self) -> Callable[[], Reading]:
        """Collective, unless the fused pass has taken everything. Starts the next step afresh.

        The result is not collective. Only it waits for what the fused pass has taken.
        """
        new = self._follow_model()
        if not self._scaling.confirm():
            self._drop_early()
            self.expect_backward()
        log = self._log.detach() if self._log is not None else None
        if log is None:
            self.follow_wrapper()
            if len(self._hooked) < len(self._parameters.held):
                self._drop_early()
            measured = self._measure(self._parameters.held)
            return lambda: measured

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
        if strays := {held.path for held in unhooked if held and held.parameter.grad is not None}:
            self._strays |= strays  # sparse, or averaged by a communication hook
            self._hook()
            self._name_rows()
            self._drop_early()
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

    def forget(self) -> None:
        """The step was left out."""
        self._drop_early()
        self._arrivals.take([], 0)
        if self._log is not None:
            self._log.detach()

    def _follow_model(self) -> list[Held]:
        """Updates the parameter table, and returns the parameters that are new in this step."""
        self._look()
        outdated = np.array([self._parameters.outdated])
        # brigade's wrapper has compared the ranks' models, but for the parameters that it ignores.
        if self.wrapper is None or self.wrapper.parameters_to_ignore:
            self._peers.reduce([outdated], dist.ReduceOp.MAX)
        if outdated[0]:
            self._parameters.agree()
        if outdated[0] or self._rehooked:
            self._name_rows()
        new, self._new = self._new, set()
        return [held for held in self._parameters.held if held in new] if new else []

    def follow_wrapper(self) -> None:
        """The script may have wrapped the model again."""
        if self._log is None:
            return
        latest = wrapper_of(getattr(self._module, _torch.COMPILED, self._module))
        if latest is not None and latest.process_group is self.wrapper.process_group:
            self._unobserve()
            self._observe(latest)

    def _observe(self, wrapper: Any) -> None:
        self.wrapper, self._listeners = wrapper, wrapper.reducer.on_comm_hook
        self._listeners.append(self._hook)  # the fused pass does not see what a hook averages
        self.expect_backward()

    def _unobserve(self) -> None:
        self._listeners.remove(self._hook)
        self.wrapper.reducer.native.unobserve(self._log)

    def _look(self) -> None:
        before = self._parameters.held
        if self._parameters.look() or self._welcomed:
            self._new |= set(self._parameters.held).difference(before)
            self._hook()

    def _welcome(self, parameter: Tensor) -> None:
        self._welcomed = True
        self._arrivals.add(parameter)

    def _hook(self) -> None:
        module, held = self._module, self._parameters.held
        self._hooked = [each for each in held if self._bypasses_buckets(each)]
        self._arrivals.watch(module, [each.parameter for each in self._hooked])
        self._triggers.watch(module, [each.parameter for each in held if self._needs_trigger(each)])
        self._newcomers.watch(module)
        self._welcomed, self._rehooked = False, True

    def _needs_trigger(self, held: Held) -> bool:
        return self._on_backward is not None and not self._bypasses_buckets(held)

    def _bypasses_buckets(self, held: Held) -> bool:
        wrapper = self.wrapper
        if wrapper is None or _torch.comm_hooks(wrapper) or held.path in self._strays:
            return True
        owner = functools.reduce(getattr, held.path.split(".")[:-1], self._module)
        return held.path in wrapper.parameters_to_ignore or getattr(owner, "sparse", None) is True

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
        if self._reads_early and self._hooked:
            self._look()
            self._drop_early()
            scale = self._scaling.of_backward()
            self._add(self._early_meter, self._hooked, lambda _: scale)
            self._early = _versions(self._hooked)
        if self._on_backward is not None:
            self._on_backward()

    def _drop_early(self) -> None:
        if self._early is not None:
            self._early = None
            self._early_meter.take()

    def _add(self, meter: Meter, parameters: list[Held], scale: Callable[[Tensor], float]) -> None:
        """They fill the meter's rows in order, since the parameter table may lack them."""
        meter.grow(len(parameters))
        # All ranks ask for all gradients, because an adapter may have to communicate for one.
        for factor, alike in itertools.groupby(
            enumerate(parameters), lambda p: scale(p[1].parameter)
        ):
            gradients = ((at, held, self._adapter.gradient(held.parameter)) for at, held in alike)
            meter.add(((at, g) for at, held, g in gradients if held.has_shard), factor)

    def _take(self, meter: Meter, added: Iterable[Held]) -> tuple[Array, Array]:
        """In the parameter table's rows, and without the parameters that have left it."""
        current = set(self._parameters.held)
        places = np.array([(at, h.row) for at, h in enumerate(added) if h in current], int)
        at, rows = places.reshape(-1, 2).T
        table = records.empty_table(len(self._parameters.names))
        types = np.full(len(table), UNSEEN)
        table[rows], types[rows] = (taken[at] for taken in meter.take())
        return table, types

    def _measure_now(self, parameters: list[Held]) -> tuple[Array, Array]:
        self._add(self._meter, parameters, self._scaling.of_step)
        return self._take(self._meter, parameters)

    def _measure(self, parameters: list[Held]) -> Reading:
        early, self._early = self._early, None
        if early is None:
            table, types = self._measure_now(parameters)
        else:
            table, types = self._take(self._early_meter, early)
            if early != _versions(parameters) and not not_finite(table).any():
                edited, edited_types = self._measure_now(parameters)
                if not_finite(edited).any() or (edited_types != types).any():
                    table, types, early = edited, edited_types, None

        seen, bad, agree = self._merge(parameters, table, types, early is not None)
        if not agree:  # so the script averages them itself, after backward
            self._reads_early = False
            table, types = self._measure_now(parameters)
            seen, bad, _ = self._merge(parameters, table, types, False)

        order: list[int] = []
        own, arrived = self._arrivals.take(self._hooked, len(table))
        if bad.any():  # without a backward, the likeliest order
            order = list(dict.fromkeys([*arrived, *(held.row for held in reversed(parameters))]))
        produced = not_finite(own) & bad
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
        )

    def _merge(
        self, parameters: list[Held], table: Array, types: Array, early: bool
    ) -> tuple[Array, Array, bool]:
        """Returns the rows that are not finite here, those anywhere, and whether replicas agree."""
        seen = not_finite(table)
        bad = seen.copy()
        if self._peers.alone:
            return seen, bad, True
        replicas = [held.row for held in parameters if held.everywhere]
        digest = np.array([table[replicas, SQUARES].sum(), seen[replicas].sum()])
        highest, lowest, stale = digest.copy(), -digest, np.array([not early])
        others = [held.row for held in parameters if not held.counts]
        table[others], types[others] = records.empty_table(1), UNSEEN
        self._peers.merge(table, largest=(types, bad, highest, lowest, stale))
        return seen, bad, bool(stale[0]) or np.allclose(highest, -lowest, rtol=1e-5, atol=0)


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


def _versions(parameters: list[Held]) -> dict[Held, tuple[int, int] | None]:
    gradients = ((held, held.parameter.grad) for held in parameters)
    return {
        held: None if grad is None else (id(grad), _torch.version_of(grad))
        for held, grad in gradients
    }
