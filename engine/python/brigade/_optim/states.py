"""An optimizer's `state`, whose tensors are cut among the ranks of a host.

An entry is either whole, a plain dict with tensors as torch's optimizer has, or a `Cut`. A script
only ever gets whole ones, and their values take precedence over the engine's. After a step an entry
is cut again, unless the script still holds it or any of its memory: then it is brought up to date.
"""

import contextlib
import multiprocessing.util
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import ItemsView, Iterator, ValuesView
from typing import Any

from torch import Tensor

from brigade import _C, _torch
from brigade._optim.entries import Entry, Kept, Keys, Snapshot, copy_of, is_dense, references


class Cut(Entry):
    """An entry whose tensors are in the engine. It has only keys of the script's own."""


class States(defaultdict[Any, Any]):
    """Any thread may use it, and so may a signal handler that interrupts any of its lines."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.names = Keys()
        self.master_weights = False
        # A dictionary that the script has assigned to `optimizer.state`. It holds the entries then.
        self.given: dict[Any, Any] | None = None
        self.kept: dict[Tensor, Kept] = {}
        self.stepped: list[Tensor] = []  # the engine adds each parameter that it has updated
        self._snapshots: dict[Tensor, Snapshot] = {}
        self._gives_snapshots = False
        self._on_gpus: list[Tensor] = []  # the last two parameters on a GPU that were looked up
        self._lock = threading.RLock()
        _all[id(self)] = self
        # Unlike atexit, this also runs as a process of mp.spawn ends.
        multiprocessing.util.Finalize(self, _leave_copies, (id(self),), exitpriority=0)

    def __getitem__(self, key: Any) -> Any:
        with self._lock:
            self._catch_up()
            self._take_edits(key)
            self._gather(key)
            # A GPU may lack the room for the whole state. A loop over the state still holds the
            # last entry as it asks for the next.
            if isinstance(key, Tensor) and key.is_cuda and key not in set(self._on_gpus):
                if len(self._on_gpus) == 2:
                    self._let_go(self._on_gpus.pop(0))
                self._on_gpus.append(key)
            return super().__getitem__(key)

    def __iter__(self) -> Iterator[Any]:
        """With this overridden, dict() and its like no longer go around __getitem__."""
        return super().__iter__()

    def __repr__(self) -> str:
        return repr(self.copy())

    def __reduce__(self) -> tuple[Any, ...]:
        return self.copy().__reduce__()

    def copy(self) -> Any:
        return defaultdict(self.default_factory, self)

    def items(self) -> Any:
        with self._lock:
            return self.snapshot().items() if self._gives_snapshots else ItemsView(self)

    def values(self) -> Any:
        return ValuesView(self)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else super().setdefault(key, default)

    def pop(self, key: Any, *default: Any) -> Any:
        with self._lock:
            self.get(key)
            return super().pop(key, *default)

    def popitem(self) -> tuple[Any, Any]:
        key = next(reversed(self), None)
        return key, self.pop(key)

    @contextlib.contextmanager
    def giving_snapshots(self) -> Iterator[None]:
        """Meanwhile items(), which torch's state_dict() calls, gives those of snapshot()."""
        with self._lock:
            before, self._gives_snapshots = self._gives_snapshots, True
            try:
                yield
            finally:
                self._gives_snapshots = before

    def snapshot(self, edits_count: bool = True) -> dict[Any, Any]:
        """Copies on the host, which later steps leave alone."""
        with self._lock:
            self._catch_up()
            found = dict(dict.items(self._entries))
            for key in filter(self._has_entry, found):
                found[key] = self.peek(key, "cpu")
                if edits_count:
                    self._snapshots[key] = Snapshot(self._raw(key), found[key], self.names)
            return found

    def peek(self, parameter: Tensor, device: str | None = None) -> Entry:
        """A copy of an entry that nothing keeps."""
        with self._lock:
            self._catch_up()
            self._take_edits(parameter)
            entry, place = self._raw(parameter) or {}, device or parameter.device
            if isinstance(self._raw(parameter), Cut):
                return self.kept[parameter].read(place) | entry
            return copy_of(entry, self.names, place)

    def steps(self) -> float:
        """The most steps that any parameter has taken."""
        with self._lock:
            self._catch_up()
            counts = (
                self.kept[p].native.steps if isinstance(entry, Cut) else entry.get(counter, 0)
                for p, entry in dict.items(self._entries)
                if (counter := self.names.steps) and self._has_entry(p)
            )
            return max(map(float, counts), default=0)

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        with self._lock:
            self._catch_up()
            for parameter in list(self._snapshots):
                self._take_edits(parameter)
            try:
                yield
            finally:
                self._catch_up()

    def for_engine(self, parameter: Tensor) -> _C.OptimizerState:
        """The engine's state, made equal to the entry. An entry that does not fit raises."""
        kept, form = self.kept.get(parameter), Kept.form_of(parameter, self.master_weights)
        if kept is None or kept.form != form:
            self._gather(parameter)
            kept = self.kept[parameter] = Kept(parameter, self.names, self.master_weights)
        if not isinstance(entry := self._raw(parameter), Cut):
            kept.load(entry or {})
        return kept.native

    def idle(self, stepping: set[Tensor]) -> list[_C.OptimizerState]:
        """The engine's states for all other parameters."""
        for parameter in self.kept.keys() - stepping:
            if parameter in self._entries:
                self._let_go(parameter)
            elif not self.kept[parameter].is_empty():
                del self.kept[parameter]
        return [self.kept[parameter].native for parameter in self.kept.keys() - stepping]

    def load(self, parameter: Tensor, values: Entry) -> None:
        """Makes `values` the entry. Steps leave its tensors alone, and GPUs get only shares."""
        with self._lock:
            self._replace(parameter, dict(values))
            if not self._cut_if_it_fits(parameter):
                self._replace(parameter, copy_of(values, self.names, parameter.device))

    @property
    def _entries(self) -> dict[Any, Any]:
        return self if self.given is None else self.given

    def _raw(self, key: Any) -> Any:
        return dict.get(self._entries, key)

    def _has_entry(self, key: Any) -> bool:
        return isinstance(key, Tensor) and isinstance(self._raw(key), dict)

    def _snapshot_of(self, key: Any) -> Snapshot | None:
        snapshot = self._snapshots.get(key)
        return snapshot if snapshot and snapshot.of is self._raw(key) else None

    def _replace(self, parameter: Tensor, entry: Entry) -> None:
        """Puts another form of the same entry, whole or cut, in its place."""
        if snapshot := self._snapshot_of(parameter):
            snapshot.of = entry
        self._entries[parameter] = entry

    def _gather(self, key: Any) -> None:
        if isinstance(self._raw(key), Cut):
            self._replace(key, self.kept[key].read(key.device) | self._raw(key))

    def _cut(self, parameter: Tensor) -> None:
        entry = self._raw(parameter) or {}
        self._replace(parameter, Cut({k: v for k, v in entry.items() if k not in self.names.all}))

    def _cut_if_it_fits(self, parameter: Tensor) -> bool:
        """The script may yet mend an entry that does not fit, so only a step raises."""
        with contextlib.suppress(_C.UsageError):
            self.for_engine(parameter)
            self._cut(parameter)
        return isinstance(self._raw(parameter), Cut)

    def _let_go(self, parameter: Tensor) -> None:
        if type(self._raw(parameter)) is dict and not self._is_held(parameter):
            self._cut_if_it_fits(parameter)

    def _is_held(self, parameter: Tensor) -> bool:
        """Whether the script can reach a whole entry, or its memory, other than through `self`."""
        ours = 1 + bool(self._snapshot_of(parameter))
        if self.given is not None or references(self, parameter) > ours:
            return True
        entry = self._raw(parameter)
        return any(
            references(entry, name) > 1 or _torch.users_of_storage(entry[name]) > 1
            for name in self.names.all
            if is_dense(entry.get(name))
        )

    def _take_edits(self, key: Any) -> None:
        """torch's state_dict() is no copy, so scripts edit the state by editing that."""
        if (snapshot := self._snapshot_of(key)) is None or not snapshot.has_changed():
            return
        if isinstance(snapshot.of, Cut):
            snapshot.apply_to(entry := self.kept[key].read("cpu") | snapshot.of, "cpu")
            self.load(key, entry)
        else:
            snapshot.apply_to(snapshot.of, key.device)

    def _catch_up(self) -> None:
        """Updates the entries from the last step. A signal handler may re-enter at any line."""
        if not self.stepped:
            return
        self._snapshots.clear()
        for parameter in self.stepped:
            kind = type(self._raw(parameter))
            if kind is Cut or (kind is type(None) and self.kept[parameter].is_empty()):
                continue
            if self.given is not None or (parameter in self and self._is_held(parameter)):
                self._entries[parameter] = self.kept[parameter].renew(
                    self._raw(parameter), parameter.device
                )
            else:
                self._cut(parameter)
        self.stepped.clear()


_all: "weakref.WeakValueDictionary[int, States]" = weakref.WeakValueDictionary()
_locked_for_fork = threading.local()


def _leave_copies(identity: int) -> None:
    """A peer may save the state after this rank has gone, and its GPU's memory with it."""
    if (states := _all.get(identity)) is not None:
        for kept in states.kept.values():
            kept.native.leave_copy()


def _wait_for_steps() -> None:
    """So that a child which another thread forks has a whole step, and no lock that stays held."""
    _locked_for_fork.locks = contextlib.ExitStack()
    for states in list(_all.values()):
        _locked_for_fork.locks.enter_context(states._lock)


def _unlock() -> None:
    _locked_for_fork.locks.close()


os.register_at_fork(before=_wait_for_steps, after_in_parent=_unlock, after_in_child=_unlock)
