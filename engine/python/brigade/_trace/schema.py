"""Checks what a dump holds against the forms that engine/trace/state.cpp derives from its structs.

A form is the name of a type, a dict of forms for an object, `[form]` for a list, or `[form, None]`
for a value that may be null.
"""

import json
from typing import Any

from brigade import _C

DUMP = json.loads(_C.dump_schema())
MOST_RANKS = 1 << 20

_RANGES = {
    "rank": range(MOST_RANKS),
    "int32": range(-(2**31), 2**31),
    "int64": range(-(2**63), 2**63),
    "uint64": range(2**64),
    "time": range(2**63),
}
_TYPE_NAMES = {str: "a string", bool: "true or false", list: "a list", dict: "an object"}


class Damaged(Exception):
    """Its text says where, and how."""


def checked(value: Any, form: Any, name: str) -> Any:
    """The value, without any keys that the form lacks. An error calls the value by `name`."""
    if isinstance(form, list) and form[-1] is None:
        return None if value is None else checked(value, form[0], name)
    if isinstance(form, str) and (whole := _RANGES.get(form)):
        value = int(value) if type(value) is float and value.is_integer() else value
        if type(value) is not int or value not in whole:
            raise Damaged(f'"{name}" is not a whole number from {whole.start} to {whole.stop - 1}')
        return value
    if form == "seconds":
        if type(value) not in (int, float) or not abs(value) < 2**63:
            raise Damaged(f'"{name}" is not a number of seconds')
        return value
    if form == "runs":
        return _runs(checked(value, [["int32"]], name), name)
    kind: Any = bool if form == "boolean" else type(form)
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
        or not all(e in _RANGES["rank"] for e in ends)
    ):
        raise Damaged(f'"{name}" is out of range, as a job has at most {MOST_RANKS:,} ranks')
    return runs
