"""Finds the user's own module, and the user's own names, inside whatever wraps the module."""

import re
from typing import Any

from torch import nn
from torch.nn.parallel.distributed import DistributedDataParallel as TorchDDP

from brigade import _torch
from brigade._C import UsageError
from brigade._ddp import wrapper as ddp
from brigade._monitor.adapters.base import lineage

_WRAPPERS = {"deepspeed.DeepSpeedEngine", "megatron._BaseDataParallel", "megatron.Float16Module"}
_WRAPPER_PARTS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)(\.|$)")


def find_wrappers(model: Any) -> tuple[nn.Module, Any, Any]:
    """The user's own module, its DistributedDataParallel, and its DeepSpeed engine."""
    chunks = model if isinstance(model, list | tuple) and model else [model]
    if strange := [chunk for chunk in chunks if not isinstance(chunk, nn.Module)]:
        raise UsageError(f"the model must be a torch.nn.Module, not {type(strange[0]).__name__}.")
    if len(chunks) > 1:
        return nn.ModuleList(_wrapping_chain(chunk)[-1] for chunk in chunks), None, None
    chain = _wrapping_chain(chunks[0])
    wrapper = next((layer for layer in chain if isinstance(layer, TorchDDP)), None)
    engine = next((layer for layer in chain if "deepspeed.DeepSpeedEngine" in lineage(layer)), None)
    wrapper = wrapper or ddp.wrapper_of(chain[-1])
    # The wrapper's reducer knows the parameters by their names in the module that it was given.
    return chain[-1] if wrapper is None else wrapper.module, wrapper, engine


def plain(path: str) -> str:
    """The name that a path had before torch.compile or a checkpoint wrapped a part of the model."""
    return _WRAPPER_PARTS.sub("", path).removesuffix(".")


def _wrapping_chain(model: nn.Module) -> list[nn.Module]:
    """The model, what that wraps, and so on down to the user's own module."""
    if _torch.COMPILED in _torch.children(model):
        return [model, *_wrapping_chain(model.get_submodule(_torch.COMPILED))]
    if isinstance(model, TorchDDP | nn.DataParallel) or _WRAPPERS.intersection(lineage(model)):
        return [model, *_wrapping_chain(model.get_submodule("module"))]
    return [model]
