"""Picks the adapter for an optimizer."""

from collections.abc import Callable, Sequence
from typing import Any

from brigade._C import UsageError
from brigade._monitor.adapters import deepspeed, megatron, pytorch, sharded
from brigade._monitor.adapters.base import Adapter, lineage
from brigade._optim.base import Sharded

Factory = Callable[[Any], Adapter]

# Other packages' classes go by name, so that none has to be imported.
_factories: dict[type | str, Factory] = {
    Sharded: sharded.adapter,
    "torch.ZeroRedundancyOptimizer": pytorch.ZeroRedundancyAdapter,
    "deepspeed.BF16_Optimizer": deepspeed.BF16Adapter,
    "deepspeed.DeepSpeedZeroOptimizer": deepspeed.Zero1And2Adapter,
    "deepspeed.DeepSpeedZeroOptimizer_Stage3": deepspeed.Zero3Adapter,
    "deepspeed.FP16_Optimizer": deepspeed.Zero0Adapter,
    "deepspeed.FP16_UnfusedOptimizer": deepspeed.Zero0Adapter,
    "megatron.FP32Optimizer": megatron.FP32Adapter,
    "megatron.Float16OptimizerWithFloat16Params": megatron.Float16Adapter,
    "megatron.DistributedOptimizer": megatron.distributed_adapter,
    "megatron.ChainedOptimizer": lambda optimizer: megatron.ChainedAdapter(
        optimizer,
        [adapter_for(child) for child in optimizer.chained_optimizers],
    ),
}
_PLAIN_WRAPPERS = {"AcceleratedOptimizer", "LightningOptimizer", "_FabricOptimizer"}


def register_adapter(optimizer_class: type, adapter: Factory) -> None:
    """Has monitors call `adapter(optimizer)` for this class of optimizer and its subclasses."""
    if not isinstance(optimizer_class, type):
        raise UsageError(f"register_adapter takes an optimizer's class, not {optimizer_class!r}.")
    if not callable(adapter):
        raise UsageError(f"register_adapter takes a subclass of Adapter, not {adapter!r}.")
    _factories[optimizer_class] = adapter


def adapter_for(optimizer: Any) -> Adapter:
    """The most derived class that has an adapter decides. Unknown wrappers are unwrapped."""
    for layer in (layers := unwrapped(optimizer)):
        if (factory := _factory_for(layer)) is not None:
            if not isinstance(adapter := factory(layer), Adapter):
                raise UsageError(f"{factory!r} gave {adapter!r}, which is not an Adapter.")
            return adapter
    if optimizer is not None and not callable(getattr(layers[-1], "step", None)):
        if isinstance(optimizer, set | dict):
            raise UsageError(
                f"give several optimizers as a list, not a {type(optimizer).__name__}."
            )
        raise UsageError(f"the optimizer must have a step method, and {optimizer!r:.80} has none.")
    return pytorch.TorchAdapter(layers[-1])


def adapters_for(optimizers: Sequence[Any]) -> list[Adapter]:
    if not optimizers:
        raise UsageError(
            "the list of optimizers is empty. Leave it out to monitor the model alone."
        )
    adapters = [adapter_for(optimizer) for optimizer in optimizers]
    if len({id(adapter.optimizer) for adapter in adapters}) < len(adapters):
        raise UsageError("the list of optimizers has one of them twice.")
    for given, adapter in zip(optimizers, adapters, strict=True):
        if given is None or (len(adapters) > 1 and not isinstance(adapter, pytorch.TorchAdapter)):
            raise UsageError(f"a list takes optimizers that step as torch's do, not {given!r:.80}.")
        if len(adapters) > 1 and not hasattr(adapter.optimizer, "param_groups"):
            raise UsageError(f"an optimizer in a list needs param_groups, unlike {given!r:.80}.")
    return adapters


def unwrapped(optimizer: Any) -> list[Any]:
    """The optimizer, what it wraps, and so on down to one that is known or wraps nothing."""
    layers = [optimizer]
    while _factory_for(layers[-1]) is None:
        inner = getattr(layers[-1], "optimizer", None)
        if inner is None or any(inner is layer for layer in layers):
            break
        layers.append(inner)
    return layers


def unknown_wrapper(optimizers: Sequence[Any]) -> str | None:
    """The name of a wrapper around an optimizer, unless it is known to change no weight itself."""
    wrappers = (layer for optimizer in optimizers for layer in unwrapped(optimizer)[:-1])
    names = ([kind.__name__ for kind in type(wrapper).__mro__] for wrapper in wrappers)
    return next((own[0] for own in names if _PLAIN_WRAPPERS.isdisjoint(own)), None)


def _factory_for(optimizer: Any) -> Factory | None:
    for kind, name in zip(type(optimizer).__mro__, lineage(optimizer), strict=True):
        if (factory := _factories.get(kind) or _factories.get(name)) is not None:
            return factory
    return None
