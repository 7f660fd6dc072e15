"""Tells the monitor of an optimizer's steps."""

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from brigade import _torch
from brigade._monitor import later
from brigade._monitor.weak import SharedHooks

Undo = Callable[[], None]


def surround(
    owner: Any, method: str, before: Callable[[], None], after: Callable[[Any], None]
) -> Undo:
    """Has a method of one object call `before()` and `after(its result)`."""
    original = getattr(owner, method)
    was_own = method in vars(owner)
    active = True

    @functools.wraps(getattr(original, "__func__", original))
    def wrapper(_: Any, *args: Any, **kwargs: Any) -> Any:
        if active:
            before()
        result = original(*args, **kwargs)
        if active:
            after(result)
        return result

    def undo() -> None:
        nonlocal active
        active = False  # someone else may have wrapped the method since
        if vars(owner).get(method) is bound:
            setattr(owner, method, original) if was_own else delattr(owner, method)

    # A learning-rate scheduler expects a bound method.
    setattr(owner, method, bound := types.MethodType(wrapper, owner))
    return undo


class StepHooks:
    """torch's step hooks. A `step` that calls that of a base class runs the hooks twice.

    If `before` returns True the step is skipped: it finds no gradients, and so has nothing to do.
    """

    def __init__(
        self,
        optimizer: Any,
        before: Callable[[], Any],
        after: Callable[[Any], None],
        when_removed: Callable[[], None] = lambda: None,
    ) -> None:
        self._before = before
        self._after = after
        self._when_removed = when_removed
        self._handles = [
            optimizer.register_step_pre_hook(self._enter),
            optimizer.register_step_post_hook(self._leave),
        ]
        self.depth = 0
        self._hidden: dict[Tensor, Tensor] | None = None

    @staticmethod
    def put_last(optimizer: Any) -> None:
        """Moves all of the optimizer's StepHooks behind the script's own hooks."""
        hooks = _torch.step_pre_hooks(optimizer)
        for key, hook in list(hooks.items()):
            if isinstance(getattr(hook, "__self__", None), StepHooks):
                hooks.move_to_end(key)

    @property
    def skips(self) -> bool:
        return self._hidden is not None

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._when_removed()

    @_torch.not_compiled
    def _enter(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A step that raised has left the depth too high, and only the stack can tell.
        self.depth = min(self.depth + 1, _steps_under_way(optimizer)) if self.depth else 1
        if self.depth > 1:
            return self._on_reentry(optimizer, closure_in(args, kwargs) is not None)
        self._hidden = None
        return self._on_entry(optimizer, args, kwargs)

    def _on_entry(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (closure := closure_in(args, kwargs)) is None:
            return self._begin(optimizer)
        calls = 0

        def watched() -> Any:
            nonlocal calls
            loss = closure()
            self._on_closure(optimizer, calls := calls + 1)
            return loss

        if len(args) > 1 and args[1] is closure:
            return (args[0], watched, *args[2:]), kwargs
        return args, {**kwargs, "closure": watched}

    def _on_closure(self, optimizer: Any, calls: int) -> None:
        """With a closure, the gradients come inside the step. Its first call is monitored."""
        if calls == 1 or self.skips:
            self._begin(optimizer)

    def _on_reentry(self, optimizer: Any, has_closure: bool) -> None:
        """The step has called the `step` of a base class."""

    def _begin(self, optimizer: Any) -> None:
        if self.skips or self._before():
            self._hide(optimizer)

    def _hide(self, optimizer: Any) -> None:
        found = {p: p.grad for p in members(optimizer) if p.grad is not None}
        self._hidden = (self._hidden or {}) | found
        for parameter in found:
            parameter.grad = None

    @_torch.not_compiled
    def _leave(self, optimizer: Any, *_: Any) -> None:
        self.depth -= 1
        if self.depth == 0 and self._hidden is not None:
            for parameter, gradient in self._hidden.items():
                parameter.grad = gradient
            self._hidden = None
            self._after(False)
        elif self.depth == 0:
            # A fused optimizer under GradScaler is called after an overflow too, and does nothing.
            found: Any = getattr(optimizer, "found_inf", False)
            behind = isinstance(found, Tensor) and later.runs_behind(found)
            self._after(later.Later(found == 0) if behind else not found)


class EveryStep:
    """Calls `notice(optimizer, args, kwargs)` as any of torch's optimizers begins a step.

    That is before the optimizer's own hooks run. Hooks that `notice` returns last for that step.
    """

    def __init__(self, notice: Callable[..., StepHooks | None]) -> None:
        self._notice = notice
        self._hooks: dict[int, StepHooks] = {}  # by the id of the optimizer
        _all_steps.add(self)

    def any_skips(self) -> bool:
        """Whether its hooks are skipping a step that this thread is in."""
        skipping = {key for key, hooks in self._hooks.items() if hooks.skips}
        return bool(skipping) and not skipping.isdisjoint(map(id, _torch.stepping_optimizers()))

    def close(self) -> None:
        _all_steps.remove(self)
        for hooks in self._hooks.values():
            hooks.remove()

    def _enter(self, optimizer: Any, *arguments: Any) -> None:
        if id(optimizer) in self._hooks:
            if _steps_under_way(optimizer) > 1:
                return
            self._hooks.pop(id(optimizer)).remove()  # its last step raised
        if (hooks := self._notice(optimizer, *arguments)) is not None:
            self._hooks[id(optimizer)] = hooks

    def _leave(self, optimizer: Any) -> None:
        if (hooks := self._hooks.get(id(optimizer))) is not None and hooks.depth == 0:
            self._hooks.pop(id(optimizer)).remove()


@_torch.not_compiled
def _enter_any(optimizer: Any, *arguments: Any) -> None:
    for listener in list(_all_steps.listeners):
        listener._enter(optimizer, *arguments)


@_torch.not_compiled
def _leave_any(optimizer: Any, *_: Any) -> None:
    for listener in list(_all_steps.listeners):
        listener._leave(optimizer)


_all_steps: SharedHooks = SharedHooks(
    lambda: [
        register_optimizer_step_pre_hook(_enter_any),
        register_optimizer_step_post_hook(_leave_any),
    ]
)


def closure_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The closure among a step's arguments, the first of which is the optimizer."""
    return args[1] if len(args) > 1 and callable(args[1]) else kwargs.get("closure")


def members(optimizer: Any) -> Iterator[Tensor]:
    return (tensor for group in optimizer.param_groups for tensor in group["params"])


def trains(optimizer: Any, model: nn.Module) -> bool:
    return not set(map(id, members(optimizer))).isdisjoint(map(id, model.parameters()))


def _steps_under_way(optimizer: Any) -> int:
    return max(1, sum(one is optimizer for one in _torch.stepping_optimizers()))
