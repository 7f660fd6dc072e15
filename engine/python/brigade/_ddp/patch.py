"""brigade.patch.

torch's class stays where it is, so that no name for it and no subclass goes stale. Its constructor
turns each new instance into one of brigade's class.
"""

import functools
import inspect
import warnings
from typing import Any

from torch.nn.parallel.distributed import DistributedDataParallel as TorchDDP

from brigade._C import UsageError
from brigade._ddp.options import CUTS
from brigade._ddp.wrapper import DistributedDataParallel, unsupported
from brigade._patches import Patch, by_name

_options: dict[str, Any] = {}


def patch(**options: Any) -> None:
    """Makes `torch.nn.parallel.DistributedDataParallel` build brigade's, with these options.

    It is for code that wraps the model itself, such as Accelerate and Hugging Face's Trainer,
    whenever that was imported. The options are those of `brigade.DistributedDataParallel`, and take
    precedence over the code's own. A later call replaces an earlier one.
    """
    known = {*_keywords(TorchDDP), *_keywords(DistributedDataParallel)}
    if unknown := sorted(options.keys() - known):
        raise UsageError(f"{unknown[0]} is not an option. Use any of: {', '.join(sorted(known))}.")
    _options.clear()
    _options.update(options)
    for one in _patches:
        one.hold(TorchDDP)


def overridden(args: Any, kwargs: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """A wrapper's arguments by name, with `options` in place of those that they contradict."""
    given = by_name(functools.partial(TorchDDP.__init__, None), args, kwargs)  # type: ignore[arg-type]
    cuts = CUTS if any(options.get(name) is not None for name in CUTS) else ()
    return {name: value for name, value in given.items() if name not in cuts} | options


def _constructing_ours(construct: Any) -> Any:
    @functools.wraps(construct)
    def call(self: TorchDDP, *args: Any, **kwargs: Any) -> None:
        if isinstance(self, DistributedDataParallel):
            return construct(self, *args, **kwargs)
        arguments = overridden(args, kwargs, _options)
        if found := unsupported(arguments):
            warnings.warn(
                f"brigade does not support {found[0]}, so this model gets torch's own wrapper, and "
                "none of brigade's options.",
                stacklevel=2,
            )
            return construct(self, *args, **kwargs)
        vars(self)["_is_patched"] = True
        DistributedDataParallel.__init__(_made_ours(self), **arguments)

    return call


def _restoring_ours(restore: Any) -> Any:
    @functools.wraps(restore)
    def call(self: TorchDDP, state: dict[str, Any]) -> None:
        if isinstance(self, DistributedDataParallel) or "_brigade" not in state:
            return restore(self, state)
        DistributedDataParallel.__setstate__(_made_ours(self), state)

    return call


_patches = [
    Patch(TorchDDP, "__init__", _constructing_ours),
    Patch(TorchDDP, "__setstate__", _restoring_ours),
]


def _made_ours(wrapper: Any) -> Any:
    wrapper.__class__ = _in_place_of(wrapper.__class__)
    return wrapper


@functools.cache
def _in_place_of(theirs: Any) -> Any:
    """The two classes are equal, for scripts that unwrap a model if `type(model) in (DP, DDP)`."""
    ours = DistributedDataParallel if theirs is TorchDDP else _rebased(theirs)
    meta: Any = type(theirs)

    def equals(kind: type, other: object) -> Any:
        return (kind is theirs and other is ours) or meta.__eq__(kind, other)

    # The hashes still differ, so caches of classes tell them apart.
    theirs.__class__ = type(meta.__name__, (meta,), {"__eq__": equals, "__hash__": meta.__hash__})
    return ours


def _rebased(subclass: Any) -> Any:
    """A subclass of torch's class, with brigade's between the two. Pickles name the original."""

    def reduce(self: Any, _: int) -> tuple[Any, ...]:
        return object.__new__, (subclass,), self.__getstate__()

    names = {"__module__": subclass.__module__, "__qualname__": subclass.__qualname__}
    bases = subclass, DistributedDataParallel
    return type(subclass)(subclass.__name__, bases, {**names, "__reduce_ex__": reduce})


def _keywords(kind: type[TorchDDP]) -> set[str]:
    parameters = inspect.signature(kind.__init__).parameters.values()
    return {p.name for p in parameters if p.default is not inspect.Parameter.empty}
