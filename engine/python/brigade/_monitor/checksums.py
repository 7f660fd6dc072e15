"""Checksums of samples of tensors, by which a resumed run recognises its checkpoint."""

import hashlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from brigade._monitor import later
from brigade._monitor.tensors import FLOATS, in_memory_order, is_readable, local

_SAMPLED = 128  # elements of a tensor, or up to twice as many


class Checksums:
    """A checksum for each tensor that has values, as they are at this point of its stream.

    A checksum is the same on any device. Only `read` waits for a GPU.
    """

    def __init__(self, tensors: Iterable[Any]) -> None:
        self._copies: list[tuple[later.Later, list[int]]] = []  # a device's samples, and sizes
        self.waits = False
        by_device: dict[torch.device, list[Tensor]] = {}
        for sample in map(_sample, tensors):
            if sample is not None:
                by_device.setdefault(sample.device, []).append(sample)
        for samples in by_device.values():
            values = torch.cat(samples)
            self.waits |= later.runs_behind(values)
            sizes = [sample.numel() for sample in samples]
            self._copies.append((later.Later(values, sleeps=True), sizes))

    def read(self) -> list[str]:
        checksums = []
        for copy, sizes in self._copies:
            rest = copy.read().double().numpy()
            for size in sizes:
                checksums.append(hashlib.blake2b(rest[:size].data, digest_size=6).hexdigest())
                rest = rest[size:]
        return sorted(checksums)


def _sample(tensor: Any) -> Tensor | None:
    """Evenly spread elements, in the order of memory."""
    if not isinstance(tensor, Tensor) or not is_readable(tensor):
        return None
    values = local(tensor).detach()
    if values.layout != torch.strided or values.dtype.to_real() not in FLOATS or values.is_nested:
        return None
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    values = in_memory_order(values)
    # A framework that shards or offloads a tensor may free its memory and keep its shape.
    if not (values.numel() and values.is_contiguous() and values.untyped_storage().nbytes()):
        return None
    stride = values.numel() // _SAMPLED | 1
    return values.as_strided([-(-values.numel() // stride)], [stride])
