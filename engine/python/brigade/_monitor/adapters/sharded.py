"""brigade's own optimizers, which measure their moments as they write them."""

import heapq
from collections.abc import Iterator

from torch import Tensor, nn

from brigade._monitor.adapters.base import Moments, moments_in
from brigade._monitor.adapters.pytorch import TorchAdapter
from brigade._optim.base import Figures, Sharded
from brigade._optim.entries import MASTER

_LARGE = 2048  # with at least so many elements, the start of a state is on the first rank


class ShardedAdapter(TorchAdapter):
    """Any rank can read any part of the state, so to the rest of the monitor it is replicated."""

    def master(self, parameter: nn.Parameter) -> Tensor | None:
        if not self.optimizer.master_weights:
            return parameter
        master: Tensor = self.optimizer._states().peek(parameter).get(MASTER, parameter)
        return master.where(master.to(parameter.dtype) == parameter, parameter)

    def moments(self, parameter: nn.Parameter) -> Moments | None:
        if self.optimizer._keys.steps is None:
            return None
        return moments_in(self.optimizer._states().peek(parameter), self._group_of(parameter))

    def steps_taken(self) -> int:
        return int(self.optimizer._states().steps())

    def _states(self, may_wait: bool) -> Iterator[list[Tensor]]:
        """The starts of two parameters' states. A small state may lie on a peer's GPU."""
        state, groups = self.optimizer.state, self.optimizer.param_groups
        stepped = (p for group in reversed(groups) for p in reversed(group["params"]) if p in state)
        chosen = heapq.nlargest(2, stepped, key=lambda p: min(p.numel(), _LARGE))
        if may_wait or all(parameter.is_cpu for parameter in chosen):
            yield [start for p in chosen for start in self.optimizer._state_start(p, 64)]

    def _measure_in_update(self, eps: float) -> None:
        self.optimizer._engine.figures_eps = eps

    def _figures(self, parameter: nn.Parameter) -> tuple[Figures, Tensor] | None:
        engine = self.optimizer._engine
        figures = engine.figures.get(parameter)
        return figures and (figures, engine.states.kept[parameter].template)


def adapter(optimizer: Sharded) -> TorchAdapter:
    """A differentiable step is torch's own."""
    return (TorchAdapter if optimizer.defaults.get("differentiable") else ShardedAdapter)(optimizer)
