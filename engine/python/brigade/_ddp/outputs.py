"""Finds the tensors that a forward returned."""

import gc
import types

from torch import Tensor, nn
from torch.nn.parallel.distributed import _find_tensors

# Through these, everything in the process can be reached.
_OPAQUE = (Tensor, nn.Module, type, types.ModuleType, types.FunctionType, types.FrameType)
# An output may refer to a whole data set. What the search misses is found at its first gradient:
# see engine/torch/ddp/arming.h.
_MOST_OBJECTS = 1000


def find_outputs(output: object, first_node: int) -> list[Tensor]:
    """Those in torch's containers, and those in any other object that this forward computed.

    `first_node` is autograd's sequence number from before the forward.
    """
    if isinstance(output, Tensor):
        return [output]
    found = {id(tensor): tensor for tensor in _find_tensors(output)}
    seen: set[int] = set()
    level = [output]
    while level := [each for each in level[: _MOST_OBJECTS - len(seen)] if id(each) not in seen]:
        seen.update(map(id, level))
        for each in level:
            node = each.grad_fn if issubclass(type(each), Tensor) else None  # type: ignore[attr-defined]
            if node is not None and node._sequence_nr() >= first_node:
                found[id(each)] = each
        level = gc.get_referents(*(each for each in level if not issubclass(type(each), _OPAQUE)))
    return list(found.values())
