"""brigade averages gradients between the ranks of a data-parallel training job."""

import torch as _torch  # noqa: F401  (it loads the libraries that _C links)

from brigade import _backend
from brigade._C import Error, MismatchError, PeerError, RoundAborted, TimeoutError, UsageError
from brigade._launch import init

__all__ = [
    "Error",
    "MismatchError",
    "PeerError",
    "RoundAborted",
    "TimeoutError",
    "UsageError",
    "init",
]

_backend.register()
