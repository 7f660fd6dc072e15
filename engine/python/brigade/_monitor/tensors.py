"""Which tensors hold values that the monitor can read."""

from typing import Any

import torch
from torch import Tensor

from brigade import _torch

FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, and any other tensor as it is."""
    if type(tensor) is Tensor:
        return tensor
    part: Any = getattr(tensor, _torch.LOCAL_TENSOR, tensor)
    return part.wait() if type(part).__name__ == "AsyncCollectiveTensor" else part


def in_memory_order(tensor: Tensor) -> Tensor:
    """A view whose dimensions are sorted by stride. It is contiguous unless the tensor has gaps."""
    if tensor.is_contiguous():
        return tensor
    return tensor.detach().permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def is_readable(tensor: Tensor) -> bool:
    """False for what only stands for values: torch.func's, fake, meta and quantized tensors."""
    tensor = local(tensor)
    own_operators = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not (
        (own_operators and not tensor.is_nested)
        or tensor.is_meta
        or tensor.is_quantized
        or any(test(tensor) for test in _torch.transformed_tensor_tests)
    )


def values_of(tensor: Tensor) -> Tensor | None:
    """This rank's part, dequantized if it has a way of its own to do that. None if unreadable."""
    tensor = local(tensor)
    if is_readable(tensor):
        return tensor
    if not tensor.is_quantized and type(tensor).dequantize is Tensor.dequantize:
        return None
    try:
        values = tensor.dequantize()
    except (TypeError, NotImplementedError):  # a class may mean something else by that name
        return None
    return values if isinstance(values, Tensor) and is_readable(values) else None


def moment_of(moment: Tensor, parameter: Tensor, elements: int) -> Tensor | None:
    """The moment's values, if it has one for each of the `elements` of the parameter's shard.

    Integers and 8-bit floats are codes, whose scale only their optimizer knows.
    """
    values = values_of(moment)
    if values is None or values.dtype.to_real() not in FLOATS:
        return None
    shape = local(parameter).shape
    rearranged = values.dim() == len(shape) > 1 and values.shape != shape
    if values.numel() * (1 + values.is_complex()) != elements * (1 + parameter.is_complex()):
        return None
    return None if rearranged else values.to_dense()
