"""Numbers that a GPU has yet to compute. The host waits for one only when it reads it."""

import torch
from torch import Tensor


def runs_behind(tensor: Tensor) -> bool:
    """Whether the host only queues the work on it."""
    return tensor.is_cuda


class Later:
    """The value that a tensor of one element has at this point of its stream."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.detach().to("cpu", non_blocking=True, copy=True)
        stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None
        self._copied = stream and stream.record_event()

    def __float__(self) -> float:
        if self._copied is not None:
            self._copied.synchronize()
        return float(self._copy)

    def __bool__(self) -> bool:
        return float(self) != 0
