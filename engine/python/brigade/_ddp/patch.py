"""brigade.patch."""

import abc
import inspect
from typing import Any

import torch
from torch.nn.parallel.distributed import DistributedDataParallel as TorchDDP

from brigade._C import UsageError
from brigade._ddp.wrapper import DistributedDataParallel


def patch(**options: Any) -> None:
    """Makes `torch.nn.parallel.DistributedDataParallel` build brigade's, with these options.

    It is for frameworks that wrap the model themselves, such as Accelerate and Hugging Face's
    Trainer. The options are those of `brigade.DistributedDataParallel`, and take precedence over
    the framework's. A later call replaces an earlier one.
    """
    known = {*_keywords(TorchDDP), *_keywords(DistributedDataParallel)}
    if unknown := sorted(options.keys() - known):
        raise UsageError(f"{unknown[0]} is not an option. Use any of: {', '.join(sorted(known))}.")

    class StandIn(abc.ABCMeta):
        def __instancecheck__(cls, instance: object) -> bool:
            """Frameworks unwrap whatever is an instance of this name, whoever wrapped it."""
            if cls is Patched:
                return isinstance(instance, TorchDDP)
            return super().__instancecheck__(instance)

    class Patched(DistributedDataParallel, metaclass=StandIn):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, **options})
            if type(self) is Patched:  # a local class cannot be pickled
                self.__class__ = DistributedDataParallel  # type: ignore[assignment]

    torch.nn.parallel.DistributedDataParallel = Patched  # type: ignore[misc]


def _keywords(kind: type[TorchDDP]) -> set[str]:
    parameters = inspect.signature(kind.__init__).parameters.values()
    return {p.name for p in parameters if p.default is not inspect.Parameter.empty}
