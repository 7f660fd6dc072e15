"""`--monitor`: a monitor for each model that a script wraps, for as long as it is wrapped."""

import contextlib
import dataclasses
import os
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn

from brigade import _torch
from brigade._ddp.wrapper import DistributedDataParallel
from brigade._monitor.any_optimizer import AnyOptimizer
from brigade._monitor.callback import MonitorOwner
from brigade._patches import weakly
from brigade._run.outcome import events, note

_OWNER = "monitor"  # the attribute by which a wrapper's reducer keeps its monitor alive


@dataclasses.dataclass
class _Model:
    """A model in one process group, or in the one that follows when that has been destroyed."""

    folder: Path
    group: str = ""
    steps: int = 0  # how many the model's earlier monitors have counted
    wrappers: "weakref.WeakSet[Any]" = dataclasses.field(default_factory=weakref.WeakSet)


class Monitors:
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._is_rank = False
        self._is_child = False  # of a rank
        self._forget()
        os.register_at_fork(after_in_child=self._after_fork)

    def before_group(self) -> None:
        """Finds out whether this process, which is starting a group, is the child of a rank."""
        # A parent that is a rank of this very group, as under Lightning, has noted nothing yet.
        noted = events()
        self._is_child |= any(f"rank:{pid}" in noted for pid in _ancestors())

    def after_group(self) -> None:
        """A process that has started a group is a rank, and its folder is not its children's."""
        self._is_rank = True
        note(f"rank:{os.getpid()}")  # type: ignore[arg-type]

    def watch(self, wrapper: DistributedDataParallel) -> None:
        """Collective, in the wrapper's group.

        Each wrapper gets a new monitor, as the old one may have been freed on only some ranks.
        """
        model = self._model_of(wrapper)
        for earlier in model.wrappers:
            if (owner := vars(earlier.reducer).pop(_OWNER, None)) is not None:
                owner.stop()
        counts: list[Any] = [None] * wrapper.process_group.size()
        dist.all_gather_object(counts, model.steps, wrapper.process_group)
        model.steps, model.group = max(counts), wrapper.process_group.group_name
        owner = _Owner(model, wrapper)
        model.wrappers.add(wrapper)
        for each in model.wrappers:
            vars(each.reducer)[_OWNER] = owner
        weakref.finalize(wrapper, _let_go, weakref.ref(wrapper.reducer)).atexit = False

    def _model_of(self, wrapper: DistributedDataParallel) -> _Model:
        known = self._models.setdefault(wrapper.module, [])
        others = {g.group_name for g in _torch.process_groups() if g is not wrapper.process_group}
        for model in known:
            if model.group not in others:
                return model
        self._count += 1
        folder, first = self._folder, dist.get_global_rank(wrapper.process_group, 0)
        if self._is_child or (first == dist.get_rank() and not _is_first_writer(first)):
            folder /= f"child-{os.getpid()}"
        if first:
            folder /= f"rank-{first}"
        if self._count > 1:
            folder /= f"model-{self._count}"
        known.append(_Model(folder))
        return known[-1]

    def _after_fork(self) -> None:
        self._is_child |= self._is_rank
        self._forget()

    def _forget(self) -> None:
        self._models = weakref.WeakKeyDictionary[nn.Module, list[_Model]]()
        self._count = 0


def _ancestors() -> Iterator[int]:
    pid = os.getppid()
    with contextlib.suppress(OSError):
        while pid > 1:
            yield pid
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])


def _is_first_writer(rank: int) -> bool:
    """Whether this is the first living process with that rank. A search may start several."""
    note(f"writer:{rank}:{time.monotonic_ns()}:{os.getpid()}")  # type: ignore[arg-type]
    notes = (event.split(":") for event in events() if event.startswith(f"writer:{rank}:"))
    pids = (pid for _, pid in sorted((int(when), int(pid)) for *_, when, pid in notes))
    return next((pid for pid in pids if Path(f"/proc/{pid}").exists()), os.getpid()) == os.getpid()


def _let_go(reference: "weakref.ref[Any]") -> None:
    """The monitor refers to the reducer, so only the collector would free the two otherwise."""
    if (reducer := reference()) is not None:
        vars(reducer).pop(_OWNER, None)


class _Owner(MonitorOwner):
    def __init__(self, model: _Model, wrapper: DistributedDataParallel) -> None:
        super().__init__(out=model.folder, steps_taken=model.steps or None)
        self._model = model
        self._start(wrapper, AnyOptimizer(wrapper.module, weakly(self._on_step)), None)

    def __del__(self) -> None:
        self.stop()

    def stop(self) -> None:
        if (monitor := self.monitor) is not None:
            self.monitor = None
            monitor._recorder.let_go()
            self._model.steps = monitor._recorder.steps.taken or self._model.steps

    def _on_step(self, optimizer: Any) -> None:
        note("monitored")
        self._log_learning_rate(optimizer)
