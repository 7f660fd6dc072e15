"""Tells the monitor of an optimizer's steps."""

import functools
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor

from brigade import _torch
from brigade._monitor import later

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
        active = False  # someone else may have wrapped it since
        if vars(owner).get(method) is bound:
            setattr(owner, method, original) if was_own else delattr(owner, method)

    # A learning-rate scheduler expects a bound method.
    setattr(owner, method, bound := types.MethodType(wrapper, owner))
    return undo


class StepHooks:
    """torch's step hooks. A step that calls its base class's runs them twice.

    If `before` returns True the step is skipped: it finds no gradients, and so has nothing to do.
    """

    def __init__(
        self, optimizer: Any, before: Callable[[], Any], after: Callable[[Any], None]
    ) -> None:
        self._before = before
        self._after = after
        self._handles = [
            optimizer.register_step_pre_hook(self._enter),
            optimizer.register_step_post_hook(self._leave),
        ]
        self._depth = 0
        self._hidden: dict[Tensor, Tensor | None] | None = None

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    @_torch.not_compiled
    def _enter(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A step that raised has left the depth too high, and only the stack can tell.
        self._depth = min(self._depth + 1, _steps_under_way(optimizer)) if self._depth else 1
        if self._depth > 1:
            return None
        positional = len(args) > 1 and callable(args[1])
        closure = args[1] if positional else kwargs.get("closure")
        if closure is None:
            return self._begin(optimizer)

        # With a closure, the gradients come inside the step. Its first call's are those monitored.
        calls = 0

        def watched() -> Any:
            nonlocal calls
            loss = closure()
            if (calls := calls + 1) == 1:
                self._begin(optimizer)
            return loss

        if positional:
            return (args[0], watched, *args[2:]), kwargs
        return args, {**kwargs, "closure": watched}

    def _begin(self, optimizer: Any) -> None:
        self._hidden = None
        if self._before():
            self._hidden = {p: p.grad for group in optimizer.param_groups for p in group["params"]}
            for parameter in self._hidden:
                parameter.grad = None

    @_torch.not_compiled
    def _leave(self, optimizer: Any, *_: Any) -> None:
        self._depth -= 1
        if self._depth == 0 and self._hidden is not None:
            for parameter, gradient in self._hidden.items():
                parameter.grad = gradient
            self._hidden = None
            self._after(False)
        elif self._depth == 0:
            # A fused optimizer under GradScaler is called after an overflow too, and does nothing.
            found: Any = getattr(optimizer, "found_inf", False)
            behind = isinstance(found, Tensor) and later.runs_behind(found)
            self._after(later.Later(found == 0) if behind else not found)


def _steps_under_way(optimizer: Any) -> int:
    return max(1, sum(one is optimizer for one in _torch.stepping_optimizers()))
