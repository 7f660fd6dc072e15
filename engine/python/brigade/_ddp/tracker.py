"""Keeps the C++ reducer up to date with a module and its forwards."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as TorchDDP

from brigade import _C, _group_calls, _nccl, _torch
from brigade._ddp.options import Options
from brigade._ddp.outputs import find_outputs
from brigade._ddp.parameters import Described, Named, describe, following, true_parameters
from brigade._group import group_for
from brigade._patches import Patch

_connected: "weakref.WeakSet[ModuleTracker]" = weakref.WeakSet()


class ModuleTracker:
    """The wrapper's `reducer`. It also answers the calls that frameworks make on torch's.

    The thread that runs a forward calls it. The C++ reducer, `native`, calls back from autograd's.
    """

    def __init__(self, wrapper: TorchDDP, options: Options, changed: bool) -> None:
        """Checks the options, and makes no call to a peer.

        The model may have `changed` since the options were given, unless it is being wrapped.
        """
        self._wrapper = weakref.ref(wrapper)
        self.module: nn.Module = wrapper.module
        self.group: dist.ProcessGroup = wrapper.process_group
        self.options = options
        self.averages = True
        self._ignored = set(wrapper.parameters_to_ignore)
        self._buffers_connected = False
        # Of a copy that has not met its peers: a buffer's values when it was made, and rank 0's.
        self._inherited: dict[str, tuple[Tensor, Tensor]] = {}
        self._first_node: int | None = None  # of the forward that is running
        # Whether the next training forward has a message: stock DDP would send the buffers at some
        # forward since the last one.
        self.buffers_due = True
        self.training_forwards = 0
        self.on_comm_hook: list[Callable[[], None]] = []
        follow_model = _weakly(self._follow_model)
        _close_on_errors.hold(follow_model)  # which `native` keeps for as long as it lives
        buffers, static_graph = _weakly(self._buffers), _weakly(self._static_graph)
        owner = _C.Owner(follow_model, buffers, static_graph, _group_names, _nccl.abort)
        self.native = _C.Reducer(*self._describe(self.walk().parameters, changed), changed, owner)
        self.native.check_replicas_every(options.rounds_between_checks())
        weakref.finalize(self, self.native.disarm).atexit = False

    # The wrapper's settings are read when they matter: frameworks go around its forward.

    @property
    def syncs_buffers(self) -> bool:
        """As in torch, never for a model that had none when it was wrapped."""
        wrapper = self._wrapper()
        return wrapper is not None and bool(wrapper.broadcast_buffers and wrapper.modules_buffers)

    @property
    def joining(self) -> bool:
        return (wrapper := self._wrapper()) is not None and bool(wrapper._joining())  # type: ignore[operator]

    def walk(self) -> _C.ModuleState:
        if (wrapper := self._wrapper()) is not None:
            self.module = wrapper.module
        return _C.ModuleState(self.module, self._ignored)

    def state(self, buffers: bool) -> Named:
        """The parameters, and the buffers if asked, in the order of their names."""
        state = self.walk()
        return sorted([*state.parameters, *(state.buffers if buffers else ())], key=lambda n: n[0])

    def connect(self, state: Named | None = None) -> None:
        """Collective, the first time. Overwrites the tensors of `state` with rank 0's."""
        if self not in _connected:
            group = group_for(self.group)
            group.follow(_group_calls.controls_of(self.group))
            _group_calls.pass_on_while(self)
            self.native.connect(group, state or [])
            _connected.add(self)
        if not self._buffers_connected and self.syncs_buffers:
            self.native.connect_buffers(_torch.store_of(self.group), self.walk())
            self._buffers_connected, self._inherited = True, {}

    def before_forward(self, wants_buffers: bool) -> None:
        """Outside Join. `wants_buffers` says whether stock DDP would broadcast them now."""
        if not wants_buffers and not torch.is_grad_enabled():
            return
        state = self.walk()
        if not self.native.tracks(state):
            self.native.renew_accumulators()
            if self.averages and self._trains() and self.native.has_grown(true_parameters(state)):
                self.connect()
                self._follow_model()
                self.native.adopt_model()
        self.take_buffers(state, wants_buffers)

    def take_buffers(self, state: _C.ModuleState, wanted: bool) -> None:
        # A rank that has validated alone no longer wants them, and its peers do. So a validation
        # leaves the message due, which also makes up for what it has missed.
        self.buffers_due |= wanted
        if not self._trains():
            if wanted and self._inherited:
                for _, buffer, values in self._still_inherited(state):
                    _C.overwrite(buffer, values)
            elif wanted:
                self.native.take_copied_buffers(state)
        elif wanted or (self.buffers_due and self.syncs_buffers):
            self.connect()
            self.native.take_fresh_buffers(state, wanted)

    def inherit_buffers(self, original: "ModuleTracker") -> None:
        """For a copy: it validates with the values of rank 0 that the original would take."""
        state = original.walk()
        owed = dict(original.native.owed_buffers(state))
        owed.update((name, values) for name, _, values in original._still_inherited(state))
        self._inherited = {
            name: (buffer.clone(), owed[name]) for name, buffer in state.buffers if name in owed
        }

    def begin_forward(self) -> None:
        self._first_node = _torch.next_node_number()

    def after_forward(self, output: object, synchronizes: bool) -> None:
        """For a forward that recorded gradients."""
        first_node, self._first_node = self._first_node, None
        if first_node is None:  # a subclass has run the module without _pre_forward
            first_node = _torch.next_node_number()
        if self._trains():
            self.buffers_due = synchronizes
            self.training_forwards += 1
        matters = synchronizes or self.native.follows_no_sync
        outputs = find_outputs(output, self.module, first_node) if matters else []
        self._add_forward(outputs, first_node, synchronizes)

    def prepare_for_backward(self, outputs: list[Tensor]) -> None:
        """Arms the reducer: the next backward averages."""
        self._add_forward(outputs, None, True)

    def shadow_round(self) -> None:
        """Takes part in the peers' next round, with no gradients."""
        self._follow_model()
        self.native.shadow_round()

    def set_comm_hook(self, hook: Callable[[Any, dist.GradBucket], Any], state: object) -> None:
        self.native.set_comm_hook(lambda bucket: hook(state, bucket))
        for listener in self.on_comm_hook:
            listener()

    def _still_inherited(self, state: _C.ModuleState) -> Iterator[tuple[str, Tensor, Tensor]]:
        """The buffers that have not changed since the copy was made, with rank 0's values."""
        for name, buffer in state.buffers:
            if name in self._inherited:
                own, values = self._inherited[name]
                if buffer.equal(own.to(buffer.device)):
                    yield name, buffer, values

    def _trains(self) -> bool:
        return torch.is_grad_enabled() and self.module.training

    def _add_forward(self, outputs: list[Tensor], first_node: int | None, syncs: bool) -> None:
        if not self.averages:
            return
        if syncs and self not in _connected:
            self.connect()
        candidates = None if self.native.tracks(state := self.walk()) else true_parameters(state)
        self.native.add_forward(outputs, first_node, syncs, self._trains(), candidates)

    def _follow_model(self) -> None:
        if not self.native.tracks(state := self.walk()):
            parameters = following(self.native.parameters(), state.parameters)
            self.native.track(*self._describe(parameters, changed=True))

    def _buffers(self) -> _C.ModuleState | None:
        return self.walk() if self.syncs_buffers else None

    def _static_graph(self) -> bool:
        return (wrapper := self._wrapper()) is not None and bool(wrapper.static_graph)

    def _describe(self, parameters: Named, changed: bool) -> tuple[Described, _C.Options]:
        if any(parameter.is_cuda for _, parameter in parameters):
            _C.prepare_for_gpus(torch.cuda.get_allocator_backend() == "native")
        options = self.options.for_engine(self.module, [name for name, _ in parameters], changed)
        return describe(parameters, self.module), options

    def _rebuild_buckets(self) -> bool:
        """Never needed: the plan is remade as the first round closes."""
        return False

    def _delay_all_reduce(self) -> None:
        """Never needed: every round is complete when its backward ends."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"brigade's reducer has no {name}, which is private to torch's own.")


def connected() -> list[tuple[_C.Reducer, bool]]:
    """The reducers that have met their peers, and whether each is under Join."""
    return [(tracker.native, tracker.joining) for tracker in _connected]


def _group_names() -> list[str]:
    return [group.group_name for group in _torch.process_groups()]


def _weakly(method: Callable[[], Any]) -> Callable[[], Any]:
    """For C++ to hold, as Python cannot collect a cycle through that. Once dead, it gives None."""
    reference = weakref.WeakMethod(method)
    return lambda: alive() if (alive := reference()) is not None else None


def _wrap_engine(engine: Any) -> Any:
    """See engine/torch/ddp/caller.h."""

    class Engine(_torch.AutogradEngine):
        run_backward = staticmethod(_C.with_cleanup(engine.run_backward))

    return Engine()


_close_on_errors = Patch(*_torch.AUTOGRAD_ENGINE, _wrap_engine)
