"""Reads users' files, within the limits that docs/reference.md states."""

import io
import json
import os
import re
from pathlib import Path
from typing import Any, TextIO

from brigade._C import UsageError

MOST_DEPTH = 32

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
_HOLE = bytes(4)  # a crash leaves zeros where the disk had not yet written
# The other surrogates stand for bytes that are not UTF-8.
_NO_NAME = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")


class Unreadable(ValueError):
    """The message says why, as in "it is not text"."""


class PastLimit(Unreadable):
    """The message says which limit, as in "it is larger than 1 MiB"."""


def path_of(option: str, value: object, what: str) -> str:
    path = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(path, str) or not path or _NO_NAME.search(path):
        raise UsageError(f"{option} must be the path of {what}, not {value!r:.80}.")
    return path


def printable(text: str) -> str:
    """With escapes for what is not UTF-8, as in a name that was made of a path."""
    return text.encode(errors="backslashreplace").decode()


def read_bytes(path: Path, most_mib: int) -> bytes:
    """A pipe or a device has no size, so it is read up to the limit."""
    most = most_mib << 20
    data = bytearray()
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        while max(size, len(data)) <= most:
            if not (piece := file.read(1 << 20)):
                return bytes(data)
            data += piece
    raise PastLimit(f"it is larger than {most_mib} MiB")


def as_text(data: bytes) -> TextIO:
    """A whole file that brigade wrote, or that an editor or a spreadsheet saved again."""
    import chardet  # a job that only trains never needs it

    data = data.replace(_HOLE, b"")
    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)
    if found["encoding"] is None:
        raise Unreadable("it is not text")
    return io.TextIOWrapper(io.BytesIO(data), found["encoding"], errors="replace", newline="")


def parse_json(text: str) -> Any:
    """Raises a ValueError for what is not JSON, and PastLimit for what is nested too deep."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise PastLimit(f"it is nested over {MOST_DEPTH} deep") from None
    level = [value]
    for _ in range(MOST_DEPTH + 1):
        nests = [v.values() if type(v) is dict else v for v in level if type(v) in (dict, list)]
        if not nests:
            return value
        level = [member for nest in nests for member in nest]
    raise PastLimit(f"it is nested over {MOST_DEPTH} deep")
