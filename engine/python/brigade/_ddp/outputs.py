"""Finds the tensors that a forward has made for the script."""

import gc
import types
from collections.abc import Iterable, Iterator

from torch import Tensor, nn

from brigade import _torch

# Through these, everything in the process can be reached.
_OPAQUE = (Tensor, nn.Module, type, types.ModuleType, types.FrameType)
# An output may refer to a whole data set. What the search misses is found at its first gradient:
# see engine/torch/ddp/arming.h.
_MOST_OBJECTS = 1000


def find_outputs(output: object, module: nn.Module, first_node: int) -> list[Tensor]:
    """The tensors in torch's containers, and those in other objects that this forward computed.

    If the forward returned no tensor, the result is those that it left in attributes of modules.
    `first_node` is autograd's sequence number from before the forward.
    """
    if isinstance(output, Tensor):
        return [output]
    found = [*_torch.find_tensors(output), *_computed(_reachable(output), first_node)]
    if not found:
        attributes = (each for part in module.modules() for each in vars(part).values())
        found = list(_computed(attributes, first_node))
    return list({id(tensor): tensor for tensor in found}.values())


def _computed(objects: Iterable[object], first_node: int) -> Iterator[Tensor]:
    for each in objects:
        # isinstance() would ask a proxy for its class, and so run the script's code.
        if issubclass(type(each), Tensor) and isinstance(each, Tensor):
            node = each.grad_fn
            if node is not None and _torch.node_number(node)() >= first_node:
                yield each


def _reachable(root: object) -> Iterator[object]:
    seen: set[int] = set()
    level = [root]
    while level := [each for each in level[: _MOST_OBJECTS - len(seen)] if id(each) not in seen]:
        seen.update(map(id, level))
        yield from level
        level = [part for each in level for part in _parts(each)]


def _parts(holder: object) -> list[object]:
    if type(holder) is types.FunctionType:  # but not its globals
        return [holder.__closure__, holder.__defaults__]
    return [] if issubclass(type(holder), _OPAQUE) else gc.get_referents(holder)
