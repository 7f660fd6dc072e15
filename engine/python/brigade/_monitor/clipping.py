"""Tells of each call of torch's `clip_grad_norm_` and its like, before it changes a gradient."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from brigade import _torch
from brigade._patches import Body, Patch

_listeners: "weakref.WeakSet[BeforeClipping]" = weakref.WeakSet()


class BeforeClipping:
    def __init__(self, function: Callable[[], None]) -> None:
        self.function = function
        self._releases: list[Callable[[], object]] = []

    def listen(self, wanted: bool) -> None:
        """torch is changed only while some monitor wants that."""
        if wanted and not self._releases:
            _listeners.add(self)
            self._releases = [patch.hold(self) for patch in _patches]
        while self._releases and not wanted:
            _listeners.discard(self)
            self._releases.pop()()


def _telling(clip: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            for listener in list(_listeners):
                listener.function()
        return clip(*args, **kwargs)

    return call


_patches = [Patch(Body(clip), "runs", _telling) for clip in _torch.CLIPPERS]
