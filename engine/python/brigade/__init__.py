"""brigade averages gradients between the ranks of a data-parallel training job."""

import importlib as _importlib

from brigade import _version_check

__version__ = _version_check.require()  # it imports torch, which loads the libraries that _C links

from brigade import _backend, _hangs, monitor, optim
from brigade._C import Error, MismatchError, PeerError, RoundAborted, TimeoutError, UsageError
from brigade._ddp.patch import patch
from brigade._ddp.plan import Plan
from brigade._ddp.wrapper import DistributedDataParallel
from brigade._launch import init
from brigade._logging import get_logger
from brigade._monitor.monitor import Monitor
from brigade._monitor.records import NonFiniteError
from brigade._profile import record_profile

__all__ = [
    "DistributedDataParallel",
    "Error",
    "MismatchError",
    "Monitor",
    "NonFiniteError",
    "PeerError",
    "Plan",
    "RoundAborted",
    "TimeoutError",
    "UsageError",
    "get_logger",
    "init",
    "monitor",
    "optim",
    "patch",
    "record_profile",
]

_backend.register()
_hangs.register()


def __getattr__(name: str) -> object:
    """Imports a framework's integration on first use, so that none is a dependency."""
    if name in ("huggingface", "lightning"):
        return _importlib.import_module(f"brigade.{name}")
    raise AttributeError(f"module 'brigade' has no attribute '{name}'")
