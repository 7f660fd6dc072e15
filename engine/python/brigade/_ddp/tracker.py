"""Keeps the C++ reducer up to date with a module and its forwards."""

import atexit
import contextlib
import functools
import itertools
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
from brigade._patches import Listeners, Patch, weakly

_trackers: "weakref.WeakSet[ModuleTracker]" = weakref.WeakSet()  # of all wrappers
_connections = itertools.count(1)
_numbers: weakref.WeakKeyDictionary[Any, Iterator[int]] = weakref.WeakKeyDictionary()


class ModuleTracker:
    """The wrapper's `reducer`. It also answers the calls that frameworks make on torch's.

    The thread that runs a forward calls it. The C++ reducer, `native`, calls back from autograd's
    threads.
    """

    def __init__(
        self, wrapper: TorchDDP, options: Options, changed: bool, compares_unfrozen: bool
    ) -> None:
        """Checks the options, and makes no call to a peer.

        The model may have `changed` since the options were given, unless it is being wrapped.
        For `compares_unfrozen`, see UnfreezeRule in engine/torch/ddp/model.h.
        """
        # The number of the connection that carries the buffers, or 0. A wrapper that was loaded
        # from a pickle only borrows a connection.
        self._buffer_connection = 0
        self._buffers_connected = False
        self.is_connected = False  # whether `native` has met its peers
        self._wrapper = weakref.ref(wrapper)
        self.module: nn.Module = wrapper.module
        self.group: dist.ProcessGroup = wrapper.process_group
        self.number = 0  # among the wrappers that have connected in that group
        self.options = options
        self.averages = True
        self._ignored = set(wrapper.parameters_to_ignore)
        self._first_node: int | None = None  # of the forward that is running
        self.training_forwards = 0
        # Monitors, which have the methods `on_comm_hook()` and `on_outputs(those of a forward)`.
        self.observers: Listeners[Any] = Listeners()
        # Python cannot collect a cycle that goes through C++, so `native` gets weak references.
        follow_model = weakly(self._follow_model)
        _close_on_errors.hold(follow_model)  # which `native` keeps for as long as it lives
        buffers, static_graph = weakly(self._buffers), weakly(self._static_graph)
        connect = functools.partial(_connect_copy, weakref.ref(self), self.group)
        owner = _C.Owner(follow_model, connect, buffers, static_graph, _group_names, _nccl.abort)
        described = self._describe(self.walk().parameters, changed)
        # An AutogradReducer: see engine/torch/ddp/reducer.h.
        self.native = _C.Reducer(*described, changed, compares_unfrozen, owner)
        self.native.check_replicas_every(options.rounds_between_checks())
        weakref.finalize(self, self.native.disarm).atexit = False
        _trackers.add(self)

    # The wrapper's settings are read when they matter: frameworks go around its forward.

    @property
    def syncs_buffers(self) -> bool:
        """As in torch, never for a model that had no buffers when it was wrapped."""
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
        if not self.is_connected:
            self._engine_group = group_for(self.group)  # held, so that an abort finds it
            self.number = self.number or next(_numbers.setdefault(self.group, itertools.count(1)))
            _group_calls.pass_on_while(self)
            _group_calls.time_waits_while(self)
            self.native.connect(self._engine_group, state or [])
            self.is_connected = True
        if not self._buffers_connected and self.syncs_buffers:
            self.native.connect_buffers(_torch.store_of(self.group))
            self._buffers_connected = True
            self._note_buffers(next(_connections))

    def disconnect(self) -> None:
        """For a group that is about to be made again."""
        self.native.disconnect()
        self.is_connected = self._buffers_connected = False
        self._buffer_connection = 0

    def share_buffers(self, original: "ModuleTracker") -> None:
        """For a copy: it takes rank 0's buffers over the original's connection."""
        if original.group is self.group and self.native.share_buffers(original.native):
            self._buffers_connected = original._buffers_connected
            self._note_buffers(original._buffer_connection)

    def borrow_buffers(self) -> None:
        """For a wrapper from a pickle, which validates over the newest connection in its group.

        Ranks may differ on which wrappers are still alive, so the wrapper opens a connection of
        its own before it trains.
        """
        lenders = [
            each for each in _trackers if each._buffer_connection and each.group is self.group
        ]
        if lenders and self.syncs_buffers:
            self.share_buffers(max(lenders, key=lambda tracker: tracker._buffer_connection))
            self._buffers_connected = False

    def before_forward(self, wants_buffers: bool) -> None:
        """Outside Join. `wants_buffers` says whether stock DDP would broadcast them now."""
        if not (wants_buffers or torch.is_grad_enabled() or self.native.has_run_alone):
            return
        state = self.walk()
        if not self.native.tracks(state):
            self.native.renew_accumulators()
            may_meet = self.averages and self._trains() and self.is_connected
            if may_meet and self.native.has_grown(true_parameters(state)):
                self._follow_model()
                self.native.adopt_model()
        self.take_buffers(state, wants_buffers)

    def take_buffers(self, state: _C.ModuleState, wanted: bool) -> None:
        if not (wanted or self.syncs_buffers):
            return
        if not self._buffers_connected and wanted and self._trains():
            self.connect()  # a wrapper that was loaded from a pickle
        self.native.take_buffers(state, wanted, self._trains())

    def leave(self) -> None:
        """Leaves this rank's buffers to the peers that still run forwards."""
        if self._buffer_connection:
            self._buffer_connection = 0
            # If that fails, a peer that needs them says so.
            with contextlib.suppress(RuntimeError):
                self.native.leave(self.walk())

    __del__ = leave

    def begin_forward(self) -> None:
        self._first_node = _torch.next_node_number()

    def after_forward(self, output: object, synchronizes: bool) -> None:
        """For a forward that recorded gradients."""
        first_node, self._first_node = self._first_node, None
        if first_node is None:  # a subclass has run the module without _pre_forward
            first_node = _torch.next_node_number()
        if self._trains():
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
        for observer in self.observers:
            observer.on_comm_hook()

    def _note_buffers(self, connection: int) -> None:
        self._buffer_connection = connection
        atexit.unregister(_leave_all)
        atexit.register(_leave_all)  # last, so that it runs before the groups end

    def _trains(self) -> bool:
        return torch.is_grad_enabled() and self.module.training

    def _add_forward(self, outputs: list[Tensor], first_node: int | None, syncs: bool) -> None:
        if not self.averages:
            return
        candidates = None if self.native.tracks(state := self.walk()) else true_parameters(state)
        self.native.add_forward(outputs, first_node, syncs, self._trains(), candidates)
        for observer in self.observers:
            observer.on_outputs(outputs)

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


def connected() -> list[ModuleTracker]:
    """The trackers of all wrappers that have met their peers."""
    return [tracker for tracker in _trackers if tracker.is_connected]


def disconnect_all() -> list[ModuleTracker]:
    """Returns the trackers of all wrappers."""
    trackers = list(_trackers)
    for tracker in trackers:
        tracker.disconnect()
    return trackers


def _connect_copy(
    tracker: "weakref.ref[ModuleTracker]", group: dist.ProcessGroup, native: _C.Reducer
) -> None:
    """In a copy's first backward, by when the script may have dropped the copy."""
    if (alive := tracker()) is not None:
        alive.connect()
    else:
        native.connect(group_for(group), [])


def _leave_all() -> None:
    for tracker in list(_trackers):
        tracker.leave()


def _group_names() -> list[str]:
    return [group.group_name for group in _torch.process_groups()]


def _wrap_engine(engine: Any) -> Any:
    """See engine/torch/ddp/closing.h."""

    class Engine(_torch.AutogradEngine):
        run_backward = staticmethod(_C.with_cleanup(engine.run_backward))

    return Engine()


_close_on_errors = Patch(*_torch.AUTOGRAD_ENGINE, _wrap_engine)
