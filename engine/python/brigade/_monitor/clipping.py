"""Tells of each call of torch's `clip_grad_norm_` and its like, before it changes a gradient."""

from typing import Any

import torch

from brigade import _torch
from brigade._patches import Listeners, Patch

_listeners: Listeners[Any] = Listeners()


def listen(listener: Any, wanted: bool) -> None:
    """Starts or ends the calls of `listener.before_clipping()`."""
    _listeners.add(listener, _patches) if wanted else _listeners.discard(listener)


def _telling(clip: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            for listener in _listeners:
                listener.before_clipping()
        return clip(*args, **kwargs)

    return call


_patches = [Patch(*clipper, _telling) for clipper in _torch.CLIPPERS]
