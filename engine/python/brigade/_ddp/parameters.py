"""Which of the tensors that a module holds are its parameters, and what the engine must know."""

import re

from torch import Tensor, nn

from brigade import _C

Named = list[tuple[str, Tensor]]
# The name, the tensor, whether it normalises, and whether its gradient is sparse.
Described = list[tuple[str, Tensor, bool, bool]]

# LayerNorm, _BatchNorm, LlamaRMSNorm, FrozenBatchNorm2d, FusedLayerNormAffine and their like.
_NORMALIZATION = re.compile(r"Norm(\dd|alization)?$|(Layer|RMS|Batch|Group|Instance)Norm")


def true_parameters(state: _C.ModuleState) -> Named:
    """A module accepts only a Parameter. Any other tensor was put in behind its back, for a while,
    as torch.func.functional_call does."""
    return [(name, tensor) for name, tensor in state.parameters if isinstance(tensor, nn.Parameter)]


def following(tracked: Named, held: Named) -> Named:
    """The parameters of a module that had the `tracked` ones, and now holds these.

    Where it holds a tensor that is no true parameter, the tracked one of that name still counts.
    """
    by_name, known = dict(tracked), {id(tensor) for _, tensor in tracked}
    found: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in held:
        own = isinstance(tensor, nn.Parameter) or id(tensor) in known
        if (parameter := tensor if own else by_name.get(name)) is not None:
            found.setdefault(id(parameter), (name, parameter))
    return list(found.values())


def describe(parameters: Named, module: nn.Module) -> Described:
    owners: dict[str, list[nn.Module]] = {}
    first_names: dict[int, str] = {}
    for path, layer in module.named_modules():
        for name, tensor in layer.named_parameters(path, recurse=False):
            owners.setdefault(first_names.setdefault(id(tensor), name), []).append(layer)
    layers = ((name, parameter, owners.get(name, [module])) for name, parameter in parameters)
    return [(n, p, any(map(normalizes, its)), all(map(_is_sparse, its))) for n, p, its in layers]


def normalizes(layer: nn.Module) -> bool:
    # TorchScript puts a class of its own in the place of each.
    kinds = [getattr(layer, "original_name", ""), *(kind.__name__ for kind in type(layer).__mro__)]
    return any(_NORMALIZATION.search(str(kind)) for kind in kinds)


def _is_sparse(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse
