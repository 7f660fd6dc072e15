"""Lets those of torch's DDP tests run on CPUs that use a GPU only as a place for their tensors."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.testing._internal import common_distributed


class _OnCpu(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.cuda:
            return args[0]
        if func in (torch.Tensor.to, torch._C._nn._parse_to):
            args = ["cpu" if type(each) in (int, str, torch.device) else each for each in args]
        kwargs = {**kwargs, "device": "cpu"} if "device" in (kwargs or {}) else kwargs
        return func(*args, **kwargs or {})


def install() -> None:
    """For the whole process. Call it after choosing the wrapper, and before importing the tests."""
    wrapper: Any = torch.nn.parallel.DistributedDataParallel
    construct = wrapper.__init__

    @functools.wraps(construct)
    def without_devices(*args: Any, **options: Any) -> None:
        construct(*args, **{**options, "device_ids": None, "output_device": None})

    wrapper.__init__ = without_devices
    for owner, name, stand_in in [
        (common_distributed, "skip_if_lt_x_gpu", lambda *_, **__: lambda test: test),
        (torch.cuda, "current_device", lambda: 0),
        (torch.cuda, "set_device", lambda _: None),
        (torch.cuda, "synchronize", lambda device=None: None),
        (torch.cuda.device, "__enter__", lambda _: None),
        (torch.cuda.device, "__exit__", lambda *_: None),
    ]:
        setattr(owner, name, stand_in)
    _OnCpu().__enter__()
