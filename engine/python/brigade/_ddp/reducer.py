"""Keeps the C++ reducer up to date with a module."""

import functools
import re
from collections.abc import Callable, Collection
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch._C import _ImperativeEngine
from torch.autograd import Variable

from brigade import _C
from brigade._ddp.company import Lookout
from brigade._ddp.options import Options
from brigade._group import group_for

Named = list[tuple[str, Tensor]]

# LayerNorm, _BatchNorm, LlamaRMSNorm, FrozenBatchNorm2d, FusedLayerNormAffine and their like.
_NORMALIZATION = re.compile(r"Norm(\dd|alization)?$|(Layer|RMS|Batch|Group|Instance)Norm")


class Reducer:
    """The wrapper's `reducer`. It also answers the calls that frameworks make on torch's."""

    def __init__(
        self,
        module: nn.Module,
        group: dist.ProcessGroup,
        options: Options,
        ignored: Collection[str],
    ) -> None:
        """Checks the options, and makes no call to a peer."""
        self.module = module
        self.group = group
        self.options = options
        self.ignored = ignored
        self.sync_buffers = True
        self.static_graph = False
        self.connected = False
        self.native = _C.Reducer(*self._describe())
        self.native.check_replicas_every(options.rounds_between_checks())
        _close_rounds_when_backward_raises()

    def connect(self, state: Named) -> None:
        """Collective. Overwrites the tensors of `state` with rank 0's."""
        self.native.connect(group_for(self.group), state, Lookout(self))
        self.connected = True

    def state(self, buffers: bool) -> Named:
        """The parameters, and the buffers if asked, in the order of their names."""
        named = [*self.module.named_parameters(), *(self.module.named_buffers() if buffers else ())]
        return sorted(((n, t) for n, t in named if n not in self.ignored), key=lambda n: n[0])

    def prepare_for_backward(self, outputs: list[Tensor]) -> None:
        """Arms the reducer: the next backward averages."""
        buffers = self._refresh()
        self.native.arm(outputs, buffers)

    def serve(self) -> None:
        """Takes part in the peers' next round, with no gradients."""
        self.native.serve(self._refresh())

    def set_comm_hook(self, hook: Callable[[Any, dist.GradBucket], Any], state: object) -> None:
        self.native.set_comm_hook(lambda bucket: hook(state, bucket))

    def _refresh(self) -> Named:
        """Follows any change to the parameters, and returns the buffers to broadcast."""
        parameters, buffers = self._walk()
        # torch.func.functional_call puts other tensors in for the length of one forward.
        if not self.native.tracks(parameters) and all(p.is_leaf for p in parameters):
            self.native.track(*self._describe())
        if not self.connected:
            self.connect([])
        return buffers if self.sync_buffers else []

    def _walk(self) -> tuple[list[Tensor], Named]:
        """What named_parameters() and named_buffers() give, in one pass and half the time."""
        parameters: dict[int, tuple[str, Tensor]] = {}
        buffers: dict[int, tuple[str, Tensor]] = {}
        for path, layer in self.module.named_modules():
            for found, members in ((parameters, layer._parameters), (buffers, layer._buffers)):
                for name, tensor in members.items():
                    if tensor is not None and id(tensor) not in found:
                        found[id(tensor)] = (f"{path}.{name}" if path else name, tensor)
        return (
            [tensor for name, tensor in parameters.values() if name not in self.ignored],
            sorted((n for n in buffers.values() if n[0] not in self.ignored), key=lambda n: n[0]),
        )

    def _describe(self) -> tuple[list[tuple[str, Tensor, bool, bool]], _C.Options]:
        owners: dict[Tensor, list[nn.Module]] = {}
        for layer in self.module.modules():
            for parameter in layer.parameters(recurse=False):
                owners.setdefault(parameter, []).append(layer)
        described: list[tuple[str, Tensor, bool, bool]] = [
            (name, p, any(map(_normalizes, owners[p])), all(map(_is_sparse, owners[p])))
            for name, p in self.module.named_parameters()
            if name not in self.ignored
        ]
        return described, self.options.for_engine(self.module, [name for name, *_ in described])

    def _rebuild_buckets(self) -> bool:
        """Never needed: the plan is remade as the first round closes."""
        return False

    def _delay_all_reduce(self) -> None:
        """Never needed: every round is complete when its backward ends."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"brigade's reducer has no {name}, which is private to torch's own.")


@functools.cache
def _close_rounds_when_backward_raises() -> None:
    """Wraps autograd's engine, where torch and the frameworks that call it directly look it up."""

    class Engine(_ImperativeEngine):
        run_backward = staticmethod(_C.with_cleanup(Variable._execution_engine.run_backward))

    Variable._execution_engine = Engine()


def _normalizes(layer: nn.Module) -> bool:
    return any(_NORMALIZATION.search(kind.__name__) for kind in type(layer).__mro__)


def _is_sparse(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse
