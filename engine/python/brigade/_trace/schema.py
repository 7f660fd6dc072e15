"""The types and ranges of what a dump holds, as engine/trace/state.h has them."""

from typing import Any

MOST_RANKS = 1 << 20

_RANK = range(MOST_RANKS)
_INT = range(-(2**31), 2**31)
_SIGNED = range(-(2**63), 2**63)
_COUNT = range(2**64)
_TIME = range(2**63)
_RUNS = "runs"

TASK = {
    "lane": _INT,
    "sequence": _COUNT,
    "operation": str,
    "count": _COUNT,
    "detail": str,
    "bucket": _SIGNED,
    "step": _SIGNED,
    "queued": _TIME,
    "started": _TIME,
    "ended": _TIME,
    "outcome": str,
}
STACKS = {"stacks": str, "occasion": str, "time": _TIME}
_LANE = {
    "id": _INT,
    "key": str,
    "group": str,
    "carrier": str,
    "ranks": _RUNS,
    "pair": bool,
    "closed": bool,
    "queued": _COUNT,
    "started": _COUNT,
    "head": (TASK, None),
    "waited": float,
    "error": str,
    "failed": _TIME,
}
_ROUND = {
    "step": _SIGNED,
    "open": bool,
    "bucket": _SIGNED,
    "lacking": [str],
    "lacking_count": _COUNT,
}
STATE = {
    "rank": _RANK,
    "host": str,
    "pid": _INT,
    "fate": str,
    "time": _TIME,
    "last_words": str,
    "inquiry": str,
    "circles": [str],
    "peers": _RUNS,
    "lanes": [_LANE],
    "rounds": [_ROUND],
    "sightings": [{"rank": _RANK, "pid": _INT, "fate": str}],
}

_TYPE_NAMES = {str: "a string", bool: "true or false", list: "a list", dict: "an object"}


class Damaged(Exception):
    """Its text says where, and how."""


def checked(value: Any, form: Any, name: str) -> Any:
    """The value, without any keys that the form lacks.

    A form is a type, a range of whole numbers, a list or a dict of forms, or `(form, None)` for
    what may be null.
    """
    if isinstance(form, tuple):
        return None if value is None else checked(value, form[0], name)
    if isinstance(form, range):
        value = int(value) if type(value) is float and value.is_integer() else value
        if type(value) is not int or value not in form:
            raise Damaged(f'"{name}" is not a whole number from {form.start} to {form.stop - 1}')
        return value
    if form is float:
        if type(value) not in (int, float) or not abs(value) < 2**63:
            raise Damaged(f'"{name}" is not a number of seconds')
        return value
    if form is _RUNS:
        return _runs(checked(value, [[_INT]], name), name)
    kind: Any = form if isinstance(form, type) else type(form)
    if type(value) is not kind:
        raise Damaged(f'"{name}" is not {_TYPE_NAMES[kind]}')
    if kind is list:
        return [checked(member, form[0], name) for member in value]
    if kind is dict:
        return {key: checked(value.get(key), inner, key) for key, inner in form.items()}
    return value


def size_of(runs: Any) -> int:
    return sum(count for _, count, _ in runs)


def _runs(runs: list[list[int]], name: str) -> list[list[int]]:
    if any(len(run) != 3 for run in runs):
        raise Damaged(f'"{name}" is not a list of [first, count, stride]')
    ends = (end for first, count, stride in runs for end in (first, first + (count - 1) * stride))
    if (
        any(run[1] < 1 for run in runs)
        or size_of(runs) > MOST_RANKS
        or not all(e in _RANK for e in ends)
    ):
        raise Damaged(f'"{name}" is out of range, as a job has at most {MOST_RANKS:,} ranks')
    return runs
