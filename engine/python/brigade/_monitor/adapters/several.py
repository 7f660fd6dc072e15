"""Several optimizers, each with its own parameters, as one."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from brigade._monitor.adapters.base import Adapter, Moments, Shard
from brigade._monitor.adapters.step_hooks import Undo


class Delegating(Adapter):
    """Passes each question to the adapter of the optimizer that updates the parameter."""

    def __init__(self, optimizer: Any, children: list[Adapter]) -> None:
        super().__init__(optimizer)
        self._children = children
        self._keeps_gradients = all(child._keeps_gradients for child in children)

    def shard(self, parameter: Any) -> Shard:
        return self._owner(parameter).shard(parameter)

    def name(self, name: str, parameter: Any) -> str:
        return self._owner(parameter).name(name, parameter)

    def gradient(self, parameter: Any) -> Tensor | None:
        return self._owner(parameter).gradient(parameter)

    def master(self, parameter: Any) -> Tensor | None:
        return self._owner(parameter).master(parameter)

    def moments(self, parameter: Any) -> Moments | None:
        return self._owner(parameter).moments(parameter)

    def loss_scale(self) -> float:
        return self._children[0].loss_scale()

    def handles_overflow(self) -> bool:
        return self._children[0].handles_overflow()

    def steps_taken(self) -> int:
        return max(child.steps_taken() for child in self._children)

    def _states(self, may_wait: bool) -> Iterator[Iterable[Any]]:
        for child in self._children:
            yield from child._states(may_wait)

    def _is_unused(self) -> bool:
        return any(child._is_unused() for child in self._children)

    def _unlike_adam(self) -> str | None:
        return next(filter(None, (child._unlike_adam() for child in self._children)), None)

    def _count_groups(self) -> int:
        return sum(child._count_groups() for child in self._children)

    def _owner(self, parameter: Any) -> Adapter:
        raise NotImplementedError


class ListAdapter(Delegating):
    """A step begins with the first optimizer's, and ends with the last one's.

    If the script leaves one out, the step ends when the next begins: with an optimizer that has had
    its turn, or after another backward.
    """

    def __init__(self, children: list[Adapter]) -> None:
        super().__init__([child.optimizer for child in children], children)
        self._final_after_backward = all(child._final_after_backward for child in children)
        self._keeps_gradients = False  # a script may clear one's before the next one's step
        self.has_new_gradients: Callable[[], bool] = lambda: False
        self.on_update: Callable[[], None] = lambda: None  # after each optimizer's step
        self._owners: dict[int, Adapter] = {}
        self._sizes: list[int] = []
        self._updated: dict[Adapter, Any] | None = None  # None between steps
        self._skips: object = False

    def attach(self, before: Callable[[], Any], after: Callable[[bool], None]) -> Undo:
        self._after = after

        def attach_one(child: Adapter) -> Undo:
            def enter() -> object:
                if self._updated is None or child in self._updated or self.has_new_gradients():
                    self._end_step()
                    self._skips, self._updated = before(), {}
                return self._skips

            def leave(updated: Any) -> None:
                if self._updated is not None:
                    self._updated[child] = updated
                    self.on_update()
                    if len(self._updated) == len(self._children):
                        self._end_step()

            return child.attach(enter, leave)

        undos = [attach_one(child) for child in self._children]

        def undo() -> None:
            for each in undos:
                each()

        return undo

    def _end_step(self) -> bool:
        updated, self._updated = self._updated, None
        if updated is not None:
            self._after(any(updated.values()))
        return updated is not None

    def _can_skip(self) -> bool:
        return all(child._can_skip() for child in self._children)

    def _optimizer_of(self, parameter: Tensor) -> Any:
        return self._owner(parameter).optimizer

    def _measure_in_update(self, eps: float) -> None:
        for child in self._children:
            child._measure_in_update(eps)

    def _figures(self, parameter: Any) -> tuple[Any, Tensor] | None:
        return self._owner(parameter)._figures(parameter)

    def _owner(self, parameter: Any) -> Adapter:
        if id(parameter) not in self._owners:
            lists = [(c, g["params"]) for c in self._children for g in c.optimizer.param_groups]
            if (sizes := [len(members) for _, members in lists]) != self._sizes:
                self._sizes = sizes
                self._owners = {id(p): child for child, members in lists[::-1] for p in members}
        return self._owners.get(id(parameter), self._children[0])
