"""What the monitor tells: records and alerts, and the tables that records are made from."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, SupportsFloat

import numpy as np
import torch
from numpy.typing import NDArray

from brigade._C import Error

WHOLE_MODEL = "(all)"

MOMENT_KINDS = ("exp_avg", "exp_avg_sq", "update", "ratio", "direction")  # in the kernel's order
HISTOGRAM_KINDS = ("update", "ratio")
ACTIVATION_KINDS = ("activation", "activation_grad")
KINDS = ("grad", "local_grad", "param", *MOMENT_KINDS, *ACTIVATION_KINDS, "delta", "noise_scale")

Array = NDArray[Any]

# The columns of a table, which has a row for each tensor. All but the first two add up.
MIN, MAX, SUM, SQUARES, COUNT, ZEROS, NANS, INFS = range(8)

# Beside a table goes an array of these codes. Where ranks differ, the largest holds.
_DTYPES = sorted({t for t in vars(torch).values() if isinstance(t, torch.dtype)}, key=str)
UNSEEN = 0
TYPE_CODES = {dtype: code for code, dtype in enumerate(_DTYPES, 1)}
MISSING = len(_DTYPES) + 1
UNREADABLE = MISSING + 1  # the tensor exists, in a form that the monitor cannot give figures of
_TYPE_NAMES = {code: str(dtype).removeprefix("torch.") for dtype, code in TYPE_CODES.items()}


class Record(NamedTuple):
    """The figures of one tensor at one step. A field is read as `record.norm` or `record["norm"]`.

    `min`, `max`, `mean` and `norm` cover the finite values. `rank` is None for the whole job.
    """

    step: int
    name: str
    kind: str
    rank: int | None
    min: float
    max: float
    mean: float
    norm: float
    zero_fraction: float
    nans: int
    infs: int
    shape: tuple[int, ...]
    dtype: str

    def __getitem__(self, key: Any) -> Any:
        return self._asdict()[key] if isinstance(key, str) else tuple.__getitem__(self, key)


class Scalar(NamedTuple):
    """A number that the script has logged."""

    step: int
    name: str
    value: SupportsFloat


@dataclasses.dataclass(frozen=True)
class Alert:
    """`kind` is "nonfinite", "spike" or "straggler". `ranks` are those that caused it."""

    step: int
    kind: str
    name: str
    ranks: tuple[int, ...]
    message: str

    def __str__(self) -> str:
        return self.message


class NonFiniteError(Error, FloatingPointError):
    """A gradient has a NaN or an infinity, and the monitor has stopped the update."""


NonFiniteError.__module__ = "brigade"


def empty_table(rows: int) -> Array:
    table = np.zeros((rows, 8))
    table[:, MIN] = math.inf
    table[:, MAX] = -math.inf
    return table


def total_of(table: Array) -> Array:
    """The figures of all the table's tensors together."""
    total = np.empty(8)
    total[SUM:] = table[:, SUM:].sum(0)
    total[MIN] = table[:, MIN].min(initial=math.inf)
    total[MAX] = table[:, MAX].max(initial=-math.inf)
    return total


def not_finite(table: Array) -> Array:
    return table[:, NANS] + table[:, INFS] > 0


def present(types: Array) -> Array:
    return (types != UNSEEN) & (types < MISSING)


@dataclasses.dataclass(eq=False)
class Labels:
    rows: list[tuple[str, tuple[int, ...], str]]  # each record's name, shape and dtype


@dataclasses.dataclass
class Block:
    """The figures of one kind at one step. They become records only when someone reads them."""

    step: int
    kind: str
    rank: int | None
    names: Sequence[str]
    shapes: Sequence[tuple[int, ...]]
    table: Array
    types: Array
    wanted: Array  # for each row, whether it becomes a record
    whole: bool  # whether the table covers the whole model
    histograms: Array | None = None
    total: Array | None = None  # the whole model's figures; by default, those of all rows

    @classmethod
    def of_number(cls, step: int, kind: str, rank: int | None, name: str, value: float) -> "Block":
        table = empty_table(1)
        if math.isfinite(value):
            table[0, : ZEROS + 1] = value, value, value, value * value, 1, value == 0
        else:
            table[0, [COUNT, NANS if math.isnan(value) else INFS]] = 1
        types = np.array([TYPE_CODES[torch.float64]])
        return cls(step, kind, rank, [name], [()], table, types, np.ones(1, bool), False)

    def norm_of_whole(self) -> float | None:
        """The norm in the record of the whole model, if the block has such a record."""
        if self._has_total(there := present(self.types)):
            return math.sqrt(self._total(there)[SQUARES])
        return math.sqrt(self.table[0, SQUARES]) if self.names == [WHOLE_MODEL] else None

    @functools.cached_property
    def labels(self) -> Labels:
        """Equal labels are mostly the same object, so writers can cache what they make of them."""
        there = present(self.types)
        size = int(self._total(there)[COUNT]) if self._has_total(there) else None
        codes = tuple(self.types.tolist())
        return _labels(tuple(self.names), tuple(self.shapes), codes, self.wanted.tobytes(), size)

    @functools.cached_property
    def figures(self) -> Array:
        """A row for each record, with its fields from `min` to `infs`."""
        there = present(self.types)
        table = self.table[there & self.wanted]
        if self._has_total(there):
            table = np.vstack([table, self._total(there)])
        finite = table[:, COUNT] - table[:, NANS] - table[:, INFS]
        figures = table[:, [MIN, MAX, SUM, SQUARES, ZEROS, NANS, INFS]]
        figures[finite <= 0, :2] = math.nan
        with np.errstate(all="ignore"):
            figures[:, 2] /= finite
            figures[:, 3] **= 0.5
            figures[:, 4] /= table[:, COUNT]
        return figures

    def rows(self) -> Iterator[tuple[Any, ...]]:
        """The fields of each record."""
        for (name, *rest), row in zip(self.labels.rows, self.figures.tolist(), strict=True):
            yield self.step, name, self.kind, self.rank, *row[:5], *map(int, row[5:]), *rest

    def bins(self) -> Iterator[tuple[str, list[int]]]:
        if self.histograms is None:
            return
        there = present(self.types)
        counts = self.histograms.astype(np.int64)
        for row in np.flatnonzero(there & self.wanted).tolist():
            yield self.names[row], counts[row].tolist()
        if self._has_total(there):
            yield WHOLE_MODEL, counts[there].sum(0).tolist()

    def _has_total(self, there: Array) -> bool:
        return self.whole and bool(there.any()) and UNREADABLE not in self.types

    def _total(self, there: Array) -> Array:
        if self.total is None:
            self.total = total_of(self.table[there])
        return self.total


@functools.lru_cache(64)
def _labels(
    names: tuple[str, ...],
    shapes: tuple[tuple[int, ...], ...],
    codes: tuple[int, ...],
    wanted: bytes,
    whole_size: int | None,
) -> Labels:
    rows = zip(names, shapes, map(_TYPE_NAMES.get, codes), wanted, strict=True)
    found = [(name, shape, dtype) for name, shape, dtype, chosen in rows if dtype and chosen]
    if whole_size is not None:
        dtypes = {_TYPE_NAMES[code] for code in codes if code in _TYPE_NAMES}
        found.append((WHOLE_MODEL, (whole_size,), dtypes.pop() if len(dtypes) == 1 else "mixed"))
    return Labels(found)
