"""Hands tensors to the C++ kernels."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from brigade import _C
from brigade._monitor.adapters.base import Moments
from brigade._monitor.records import COUNT, MAX, MIN, MISSING, TYPE_CODES, ZEROS, Array
from brigade._monitor.tensors import in_memory_order, local

_KERNEL_TYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3}

# Tensors go to C++ in batches, which bounds the memory of any copies made on the way.
_BATCH_ELEMENTS = 1 << 26


class Meter:
    """A table whose rows add up what is measured into them, and the type of each."""

    def __init__(self, rows: int, eps: float) -> None:
        self._survey = _C.Survey(rows, eps)
        self._eps = eps
        self._types = [0] * rows
        self._unstored: dict[int, int] = {}  # the zeros of sparse tensors

    def add(self, tensors: Iterable[tuple[int, Tensor | None]], scale: float = 1.0) -> None:
        """The values are `scale` times too large. None marks a row as missing."""
        batch = _Batch(lambda items, where: self._survey.add_values(items, scale, where))
        for row, tensor in tensors:
            if tensor is None:
                self._types[row] = MISSING
                continue
            self._types[row] = TYPE_CODES[tensor.dtype]
            tensor = local(tensor)
            if tensor.is_nested:
                tensor = tensor.values()
            elif tensor.layout != torch.strided:
                stored = tensor.detach().to_sparse_coo().coalesce().values()
                self._unstored[row] = self._unstored.get(row, 0) + tensor.numel() - stored.numel()
                tensor = stored
            tensor = in_memory_order(_numbers(tensor)).contiguous()  # the order is no matter
            batch.add((row, tensor.data_ptr(), _KERNEL_TYPES[tensor.dtype], tensor.numel()), tensor)
        batch.send()

    def add_moments(self, states: Iterable[tuple[int, Moments | None, Tensor | None]]) -> None:
        """Each item is a row, its moments, and its gradient or None."""
        batch = _Batch(self._survey.add_states)
        for row, moments, gradient in states:
            if moments is None:
                self._types[row] = MISSING
                continue
            self._types[row] = TYPE_CODES[moments.exp_avg.dtype]
            m, v, g = _side_by_side(moments.exp_avg, moments.exp_avg_sq, gradient)
            of_moments = (m.data_ptr(), v.data_ptr(), _KERNEL_TYPES[m.dtype])
            of_gradient = (0, 0) if g is None else (g.data_ptr(), _KERNEL_TYPES[g.dtype])
            batch.add((row, *of_moments, *of_gradient, m.numel(), *_constants(moments)), m, v, g)
        batch.send()

    def add_figures(self, row: int, figures: _C.MomentStatistics, dtype: torch.dtype) -> None:
        """For moments that have been measured already."""
        self._types[row] = TYPE_CODES[dtype]
        self._survey.add_figures(row, figures)

    def grow(self, rows: int) -> None:
        """Adds empty rows until there are so many."""
        self._survey.grow(rows)
        self._types += [0] * (rows - len(self._types))

    def clear(self, row: int) -> None:
        self._survey.clear(row)
        self._types[row] = 0
        self._unstored.pop(row, None)

    def take(self) -> tuple[Array, Array]:
        """The table and the types. It waits for the GPU, and leaves the meter empty."""
        table = self._survey.take_values()
        while self._unstored:
            row, zeros = self._unstored.popitem()
            if zeros > 0:
                table[row, [MIN, MAX]] = min(table[row, MIN], 0), max(table[row, MAX], 0)
                table[row, [COUNT, ZEROS]] += zeros, zeros * (self._eps > 0)
        return table, self._take_types()

    def take_moments(self) -> tuple[Array, Array, Array]:
        """A table for each of MOMENT_KINDS, histograms for each of HISTOGRAM_KINDS, the types."""
        return *self._survey.take_states(), self._take_types()

    def _take_types(self) -> Array:
        types, self._types = self._types, [0] * len(self._types)
        return np.array(types, np.int64)


class _Batch:
    """Items for one device, and the tensors whose addresses they hold."""

    def __init__(self, measure: Any) -> None:
        self._measure = measure
        self._items: list[tuple[Any, ...]] = []
        self._tensors: list[Any] = []
        self._elements = 0
        self._device = torch.device("cpu")

    def add(self, item: tuple[Any, ...], tensor: Tensor, *others: Tensor | None) -> None:
        if tensor.device != self._device or self._elements > _BATCH_ELEMENTS:
            self.send()
            self._device = tensor.device
        self._items.append(item)
        self._tensors.append((tensor, others))
        self._elements += tensor.numel()

    def send(self) -> None:
        if self._items and self._device.type == "cpu":
            self._measure(self._items, (None, 0, torch.get_num_threads()))
        elif self._items:
            stream = torch.cuda.current_stream(self._device).cuda_stream
            self._measure(self._items, (_gpu(self._device.index), stream, 1))
        self._items, self._tensors, self._elements = [], [], 0


@functools.cache
def _gpu(index: int) -> _C.Device:
    if (gpu := _C.open_gpu(index)) is None:
        raise _C.UsageError(
            f"a tensor is on cuda:{index}, but brigade was built without CUDA. Put the CUDA "
            "Toolkit's nvcc on PATH, and build it again."
        )
    return gpu


def _numbers(tensor: Tensor) -> Tensor:
    """In memory that a kernel may read, in a type that it knows."""
    if tensor.dtype not in _KERNEL_TYPES or tensor.is_neg():
        tensor = tensor.detach().resolve_conj().resolve_neg()
        tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        tensor = tensor if tensor.dtype in _KERNEL_TYPES else tensor.float()
    if not (tensor.is_cpu or tensor.is_cuda):
        raise _C.UsageError(f"the monitor reads CPU and CUDA tensors, not {tensor.device.type}.")
    if tensor.numel() > 0 and tensor.untyped_storage().data_ptr() == 0:
        raise _C.UsageError(
            f"the monitor was given a tensor of shape {list(tensor.shape)} whose memory has been "
            "freed. Register an adapter for the optimizer that frees it."
        )
    return tensor


def _side_by_side(m: Tensor, v: Tensor, g: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """On one device, with their elements in the same order, in types that the kernel takes."""
    m, v = _numbers(local(m)), _numbers(local(v).to(m.device))
    if g is not None:
        g = _numbers(local(g).to_dense().to(m.device))
    given = [m, v] if g is None else [m, v, g]
    if any(tensor.numel() != m.numel() for tensor in given):
        sizes = " and ".join(str(tensor.numel()) for tensor in given)
        raise _C.UsageError(f"one parameter's moments and gradient have {sizes} elements.")
    if m.dtype != v.dtype or (g is not None and g.dtype == torch.float64):
        wide = any(tensor.dtype == torch.float64 for tensor in given)
        given[:2] = (tensor.to(torch.float64 if wide else torch.float32) for tensor in given[:2])
    if not all(tensor.is_contiguous() for tensor in given):
        alike = all((t.shape, t.stride()) == (m.shape, m.stride()) for t in given)
        given = [(in_memory_order(t) if alike else t).contiguous() for t in given]
    return given[0], given[1], None if g is None else given[2]


def _constants(moments: Moments) -> tuple[float, float, float]:
    if not moments.complete:
        return 1, 1, 0
    assert moments.betas is not None and moments.step is not None and moments.eps is not None
    first, second = (1 - beta**moments.step for beta in moments.betas)
    return first, second, moments.eps
