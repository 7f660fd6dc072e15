"""Thins long series, and packs the page's arrays into one compressed text."""

import base64
import zlib

import numpy as np

from brigade._monitor.records import Array

Slice = tuple[int, int]  # where an array starts and stops among the packed numbers


def columns_of(steps: Array, count: int) -> Array:
    """For each of the ascending steps, which of `count` equally wide columns it is in."""
    if len(steps) <= count:
        return np.arange(len(steps))
    return (steps - steps[0]) // ((steps[-1] - steps[0]) // count + 1)


def starts_of(columns: Array) -> Array:
    """The index of the first row in each column that has any."""
    return np.flatnonzero(np.diff(columns, prepend=-1))


def extremes(steps: Array, values: Array, most: int) -> Array:
    """The indices of the ends, and of each column's lowest and highest value: no spike is lost."""
    if len(steps) <= most:
        return np.arange(len(steps))
    columns = columns_of(steps, most // 2 - 1)
    order, starts = np.lexsort((values, columns)), starts_of(columns)
    return np.unique([*order[starts], *order[starts - 1], 0, len(steps) - 1])


def share_of(budget: int, lengths: list[int], least: int) -> int:
    """The most that each series may keep. What short ones leave over goes to the long ones."""
    for done, length in enumerate(sorted(lengths)):
        if length > (share := budget // (len(lengths) - done)):
            return max(share, least)
        budget -= length
    return max([least, *lengths])


class Pack:
    """Numbers as doubles, in a form that compresses well. `unpack` in charts.js reads it."""

    def __init__(self) -> None:
        self._arrays = [np.empty(0)]
        self._size = 0

    def steps(self, steps: Array) -> Slice:
        """Stored as differences."""
        return self._add(np.diff(steps, prepend=0))

    def values(self, values: Array) -> Slice:
        """Rounded to about five digits."""
        fractions, exponents = np.frexp(values)
        return self._add(np.ldexp(np.round(fractions * 2**17), exponents - 17))

    def text(self) -> str:
        """All the first bytes come first, then all the second ones, and so on."""
        planes = np.concatenate(self._arrays, dtype="<f8").view(np.uint8).reshape(-1, 8).T
        return base64.b64encode(zlib.compress(planes.tobytes())).decode()

    def _add(self, array: Array) -> Slice:
        self._arrays.append(array.ravel())
        self._size += array.size
        return self._size - array.size, self._size
