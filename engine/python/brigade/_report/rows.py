"""Sorts a table's rows by key in place, so that the whole is never in memory twice."""

import array
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from brigade._monitor.records import Array

Key = TypeVar("Key", bound=Hashable)


class Rows(Generic[Key]):
    """Keys stay in the order in which they first came, and so do each key's rows."""

    def __init__(self, **fields: Any) -> None:
        self._dtype = np.dtype(list(fields.items()))
        self._data = bytearray()
        self._numbers: dict[Key, int] = {}
        self._keys = array.array("i")  # the number of each row's key

    def add(self, keys: Sequence[Key], **fields: ArrayLike) -> None:
        self._keys.extend([self._numbers.setdefault(key, len(self._numbers)) for key in keys])
        rows = np.empty(len(keys), self._dtype)
        for field, values in fields.items():
            rows[field] = values
        self._data += rows.tobytes()

    def by_key(self) -> Iterator[tuple[Key, Array]]:
        """Each key's rows. Call it once, after the last `add`."""
        keys = np.asarray(self._keys)
        ends = np.cumsum(np.bincount(keys))
        order = np.argsort(keys, kind="stable")
        for words in np.frombuffer(self._data, np.uint32).reshape(-1, self._dtype.itemsize // 4).T:
            words[:] = words[order]
        rows = np.frombuffer(self._data, self._dtype)
        return zip(self._numbers, np.split(rows, ends)[:-1], strict=True)


def last_of_each(*keys: Array, by: Array | None = None) -> Array | slice:
    """Among rows with equal keys, picks the last, or the largest `by`, and sorts them by keys."""
    if (np.diff(keys[0]) > 0).all():
        return slice(None)  # which spares a copy
    order = np.lexsort(keys[::-1] if by is None else (by, *keys[::-1]))
    changes = np.any([key[order][1:] != key[order][:-1] for key in keys], axis=0)
    return order[np.append(changes, True)]
