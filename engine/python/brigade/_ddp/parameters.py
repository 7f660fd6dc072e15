"""Which of the tensors that a module holds are its parameters, and what the engine must know."""

import re

from torch import Tensor, nn

Named = list[tuple[str, Tensor]]
# The name, the tensor, whether it normalises, and whether its gradient is sparse.
Described = list[tuple[str, Tensor, bool, bool]]

# LayerNorm, _BatchNorm, LlamaRMSNorm, FrozenBatchNorm2d, FusedLayerNormAffine and their like.
_NORMALIZATION = re.compile(r"Norm(\dd|alization)?$|(Layer|RMS|Batch|Group|Instance)Norm")


class ParameterTable:
    """The parameters that a reducer tracks, to compare with what the module holds later."""

    def __init__(self, named: Named) -> None:
        self.named = named
        self._by_name = dict(named)
        self._shapes = {id(tensor): tensor.shape for _, tensor in named}

    def following(self, held: Named) -> "ParameterTable":
        """The table for a module that now holds these.

        A module accepts only a Parameter, so any other tensor was put in behind its back, for a
        while, as torch.func.functional_call does. The parameter of that name is still the model's.
        """
        found: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in held:
            own = isinstance(tensor, nn.Parameter) or id(tensor) in self._shapes
            if (parameter := tensor if own else self._by_name.get(name)) is not None:
                found.setdefault(id(parameter), (name, parameter))
        return ParameterTable(list(found.values()))

    def is_outgrown_by(self, held: Named) -> bool:
        """Whether a trainable parameter was added or resized. One of a known name and shape may be
        only borrowed for a forward."""
        for name, tensor in held:
            known = tensor if id(tensor) in self._shapes else self._by_name.get(name)
            trainable = isinstance(tensor, nn.Parameter) and tensor.requires_grad
            if trainable and (known is None or self._shapes[id(known)] != tensor.shape):
                return True
        return False

    def describe(self, module: nn.Module) -> Described:
        owners: dict[str, list[nn.Module]] = {}
        first_names: dict[int, str] = {}
        for path, layer in module.named_modules():
            for name, tensor in layer.named_parameters(path, recurse=False):
                owners.setdefault(first_names.setdefault(id(tensor), name), []).append(layer)
        described = []
        for name, parameter in self.named:
            layers = owners.get(name, [module])
            described.append(
                (name, parameter, any(map(normalizes, layers)), all(map(_is_sparse, layers)))
            )
        return described


def normalizes(layer: nn.Module) -> bool:
    # TorchScript puts a class of its own in the place of each.
    kinds = [getattr(layer, "original_name", ""), *(kind.__name__ for kind in type(layer).__mro__)]
    return any(_NORMALIZATION.search(str(kind)) for kind in kinds)


def _is_sparse(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse
