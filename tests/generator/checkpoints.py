"""What scripts do with an optimizer's state, in more than a line."""

import io
import pickle
from collections.abc import Mapping

import torch


def leaves(held, path=()):
    """Each value in nested dicts and lists, with its path, its container and its key there."""
    pairs = held.items() if isinstance(held, Mapping) else enumerate(held)
    for index, (key, value) in enumerate(list(pairs)):
        longer = *path, index if isinstance(key, torch.Tensor) else key
        if isinstance(value, Mapping | list | tuple) and value:
            yield from leaves(value, longer)
        else:
            yield longer, held, key


def moments(held):
    """The container and the key of each tensor that is no count of steps."""
    return [(box, key) for _, box, key in leaves(held) if key != "step" and _is_tensor(box[key])]


def counts(held):
    return [(box, key) for _, box, key in leaves(held) if key == "step"]


def _is_tensor(value):
    return isinstance(value, torch.Tensor)


def owned(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def saved(value):
    """By way of a file, which torch.load reads with its defaults."""
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def pickled(value):
    return pickle.loads(pickle.dumps(value))


def moved(entry, device):
    """A copy, as frameworks make to offload the state or to bring it back."""
    return {
        key: value.to(device, copy=True) if key != "step" and _is_tensor(value) else value
        for key, value in entry.items()
    }


def set_last(tensor, value):
    """Of one element, which a sample would miss."""
    if tensor.numel():
        tensor[(-1,) * tensor.dim()] = value
