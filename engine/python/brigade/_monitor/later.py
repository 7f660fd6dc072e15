"""Numbers that a GPU has yet to compute. The host waits for one only when it reads it."""

import torch
from torch import Tensor


def runs_behind(tensor: Tensor) -> bool:
    """Whether the host only queues the work on this tensor."""
    return tensor.is_cuda


class Later:
    """The values that a tensor has at this point of its stream."""

    def __init__(self, tensor: Tensor, sleeps: bool = False) -> None:
        """If it `sleeps`, a thread that waits for the values leaves its core to others."""
        self._copy = tensor.detach().to("cpu", non_blocking=True, copy=True)
        self._copied = torch.cuda.Event(blocking=sleeps) if tensor.is_cuda else None
        if self._copied is not None:
            self._copied.record(torch.cuda.current_stream(tensor.device))

    def read(self) -> Tensor:
        if self._copied is not None:
            self._copied.synchronize()
        return self._copy

    def __float__(self) -> float:
        return float(self.read())

    def __bool__(self) -> bool:
        return float(self) != 0
