"""A tensor as a script saw it, and whether two such readings agree."""

from typing import NamedTuple

import torch

# Of a reading's largest value, or of 1. Ranks' gradients are about that large before they cancel.
_TOLERANCES = {
    torch.float64: 1e-11,
    torch.complex128: 1e-11,
    torch.float32: 1e-5,
    torch.float16: 4 * 2**-10,
    torch.bfloat16: 4 * 2**-7,
    torch.int64: 0,
}


class Reading(NamedTuple):
    dtype: torch.dtype
    shape: tuple
    strides: tuple | None  # of a dense tensor
    rows: list | None  # of a sparse one
    values: list

    def bits(self):
        return self.rows, self.values

    def tensor(self):
        values = torch.tensor(self.values, dtype=self.dtype)
        if self.rows is None:
            return values.view(self.shape)
        rows = torch.tensor([self.rows], dtype=torch.int64)
        values = values.view(-1, *self.shape[1:])
        return torch.sparse_coo_tensor(rows, values, self.shape, check_invariants=False).coalesce()


def read(tensor):
    """Anything else stays as it is."""
    if not isinstance(tensor, torch.Tensor):
        return tensor
    tensor = tensor.detach()
    dtype, shape = tensor.dtype, tuple(tensor.shape)
    if not tensor.is_sparse:
        return Reading(dtype, shape, tensor.stride(), None, tensor.flatten().tolist())
    tensor = tensor.coalesce()
    rows, values = tensor.indices()[0].tolist(), tensor.values().flatten().tolist()
    return Reading(dtype, shape, None, rows, values)


def agree(ours, right, wire=None):
    """`wire` is a type that the values may have been rounded to on their way."""
    if ours == right:
        return True
    if not isinstance(ours, Reading) or not isinstance(right, Reading) or ours[:-1] != right[:-1]:
        return False
    tolerance = max(_TOLERANCES[right.dtype], _TOLERANCES.get(wire, 0))
    limit = tolerance * max([1, *map(abs, right.values)])
    return all(abs(a - b) <= limit for a, b in zip(ours.values, right.values, strict=True))
