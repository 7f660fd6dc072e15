"""Finds the figures of the gradients, as backward left them, and where a NaN came from.

brigade's wrapper takes them in its fused pass. For any other model hooks measure each rank's own
gradients as they arrive, and the averaged ones are measured when they are final.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor, nn

from brigade import _C
from brigade._monitor import records
from brigade._monitor.adapters.base import Adapter
from brigade._monitor.hooks import EndOfBackward, ModuleHook, hook_parameter
from brigade._monitor.meter import Meter
from brigade._monitor.peers import Peers
from brigade._monitor.records import MISSING, SQUARES, TYPE_CODES, UNSEEN, Array, not_finite
from brigade._monitor.roster import Held, Roster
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
    seen: tuple[int, int] | None = None


class Gradients:
    def __init__(
        self,
        module: nn.Module,
        wrapper: Any,
        roster: Roster,
        adapter: Adapter,
        peers: Peers,
        scaling: Scaling,
        eps: float,
        on_backward: Callable[[], None] | None,
    ) -> None:
        """`wrapper` is brigade's, or None. `on_backward` is called as each backward ends."""
        self._roster = roster
        self._adapter = adapter
        self._peers = peers
        self._scaling = scaling
        self._eps = eps
        self._on_backward = on_backward
        self._averaged = Meter(len(roster.names), eps)
        self._own = Meter(len(roster.names), eps)
        self._end = EndOfBackward(self._after_backward)
        self._handles: list[Any] = []
        self._held = {held.row: held for held in roster.held}
        self._hooked: dict[int, Held] = {}
        self._arrivals: dict[int, None] = {}

        # A script may clip between backward and the step, which hides spikes and spreads NaNs.
        self._reads_early = adapter._final_after_backward
        self._early: list[tuple[int, int] | None] | None = None  # the gradients that were read
        self._early_meter = Meter(len(roster.names), eps)

        self._wrapper = wrapper
        self._log = None
        unfused = roster.held
        if wrapper is not None:
            paths = [f".{row}" for row in range(len(roster.names))]  # as no parameter is named
            self._types = np.full(len(paths), UNSEEN)
            for held in roster.held:
                paths[held.row], self._types[held.row] = held.path, TYPE_CODES[held.parameter.dtype]
            self._log = _C.RoundLog(paths)
            self.expect_backward()
            if not wrapper._comm_hooks:
                unfused = [h for h in roster.held if _bypasses_buckets(wrapper, module, h)]
        self._hook(unfused)
        self._hook_gathered_copies(module)
        for held in roster.held if on_backward is not None else ():
            if held.row not in self._hooked:
                self._handles += hook_parameter(held.parameter, None, self._end.expect)

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        if self._log is not None:
            self._wrapper.reducer.native.unobserve(self._log)

    def expect_backward(self) -> None:
        """Tells the fused pass what counts as zero at the present loss scale."""
        if self._log is not None:
            self._wrapper.reducer.native.observe(self._log, self._eps * self._scaling.of_backward())

    def read(self) -> Reading:
        """Collective, unless the fused pass has taken everything. Starts the next step afresh."""
        if not self._scaling.confirm():
            self._drop_early()
            self.expect_backward()
        taken = self._log.take(self._scaling.of_backward()) if self._log is not None else None
        if taken is None:
            if len(self._hooked) < len(self._roster.held):
                self._drop_early()
            return self._measure(self._roster.held)

        assert self._log is not None
        table, local, absent, late = taken
        types = self._types.copy()
        types[absent] = MISSING
        local_types = types.copy()
        local_types[late] = MISSING
        reading = Reading(table, types, not_finite(table), local, local_types, self._log.origin())
        unhooked = (self._held.get(row) for row in absent if row not in self._hooked)
        if strays := [held for held in unhooked if held and held.parameter.grad is not None]:
            self._hook(strays)  # sparse, or averaged by a communication hook
            self._drop_early()
        if self._hooked:
            rest = self._measure(list(self._hooked.values()))
            rows = rest.types != UNSEEN
            table[rows], types[rows] = rest.table[rows], rest.types[rows]
            reading.bad |= rest.bad
            reading.produced = reading.produced or rest.produced
            reading.seen = rest.seen
        return reading

    def forget(self) -> None:
        """The step was left out."""
        self._drop_early()
        self._own.take()
        self._arrivals.clear()
        if self._log is not None:
            self._log.take(1)

    def _hook(self, parameters: list[Held]) -> None:
        for held in parameters:
            self._hooked[held.row] = held
            if not hasattr(held.parameter, "placements"):
                self._hook_tensor(held, held.parameter)

    def _hook_gathered_copies(self, module: nn.Module) -> None:
        """Under FSDP2, autograd knows only the whole copies that stand in during a forward."""
        shards = {
            id(h.parameter): h for h in self._hooked.values() if hasattr(h.parameter, "placements")
        }
        unhooked = set(shards)

        def hook(places: list[tuple[dict[str, Any], str, Held]], *_: Any) -> None:
            for members, key, held in places if unhooked else ():
                if members[key] is not held.parameter and id(held.parameter) in unhooked:
                    unhooked.remove(id(held.parameter))
                    self._hook_tensor(held, members[key])

        for unit in module.modules() if shards else ():
            if hasattr(unit, "_get_fsdp_state"):
                places = [
                    (layer._parameters, key, shards[id(parameter)])
                    for layer in unit.modules()
                    for key, parameter in layer._parameters.items()
                    if id(parameter) in shards
                ]
                function = ModuleHook(functools.partial(hook, places))
                self._handles.append(unit.register_forward_pre_hook(function))
        for held in shards.values():  # a DTensor without FSDP2 is the one that autograd knows
            self._handles += hook_parameter(held.parameter, None, self._end.expect)

    def _hook_tensor(self, held: Held, tensor: Any) -> None:
        row = held.row
        others = len(self._peers.ranks) > 1

        def arrives(gradient: Tensor | None) -> None:
            if self._adapter._final_after_backward and held.parameter.grad is None:
                self._own.clear(row)  # the script has cleared the gradients, perhaps without a step
            # Megatron's fused layers add to main_grad themselves, and give autograd junk.
            if gradient is not None and not getattr(tensor, "grad_added_to_main_grad", False):
                self._own.add([(row, gradient)])

        def accumulated(_: Tensor) -> None:
            self._arrivals.setdefault(row)
            self._end.expect()
            later_hooks = others and next(reversed(tensor._backward_hooks.values())) is not arrives
            if later_hooks and tensor.grad is not None:
                self._own.add([(row, tensor.grad)])

        self._handles += hook_parameter(tensor, arrives if others else None, accumulated)

    def _after_backward(self) -> None:
        if self._reads_early and self._hooked:
            self._drop_early()
            hooked = list(self._hooked.values())
            self._add(self._early_meter, hooked, self._scaling.of_backward())
            self._early = _versions(hooked)
        if self._on_backward is not None:
            self._on_backward()

    def _drop_early(self) -> None:
        if self._early is not None:
            self._early = None
            self._early_meter.take()

    def _add(self, meter: Meter, parameters: list[Held], scale: float) -> None:
        # All ranks ask for all gradients, because an adapter may have to communicate for one.
        gradients = ((held, self._adapter.gradient(held.parameter)) for held in parameters)
        meter.add(((held.row, gradient) for held, gradient in gradients if held.has_shard), scale)

    def _measure_now(self, parameters: list[Held]) -> tuple[Array, Array]:
        self._add(self._averaged, parameters, self._scaling.of_step())
        return self._averaged.take()

    def _measure(self, parameters: list[Held]) -> Reading:
        early, self._early = self._early, None
        if early is None:
            table, types = self._measure_now(parameters)
        else:
            table, types = self._early_meter.take()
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
        own, _ = self._own.take()
        if bad.any():  # without a backward, the likeliest order
            order = list({**self._arrivals, **{held.row: None for held in reversed(parameters)}})
        self._arrivals.clear()
        produced = not_finite(own) & bad
        replicated = {held.row for held in parameters if held.everywhere} if order else ()
        return Reading(
            table,
            types,
            bad,
            local=own,
            local_types=np.where(types == UNSEEN, UNSEEN, MISSING),
            produced=next(((at, row) for at, row in enumerate(order) if produced[row]), None),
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


def _bypasses_buckets(wrapper: Any, module: nn.Module, held: Held) -> bool:
    owner = module.get_submodule(held.path.rpartition(".")[0])
    return held.path in wrapper.parameters_to_ignore or getattr(owner, "sparse", None) is True


def _versions(parameters: list[Held]) -> list[tuple[int, int] | None]:
    gradients = (held.parameter.grad for held in parameters)
    return [None if grad is None else (id(grad), grad._version) for grad in gradients]
