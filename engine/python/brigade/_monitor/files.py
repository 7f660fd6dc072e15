"""The formats of a run's files, and a way to append that survives a full disk and a kill."""

import contextlib
import csv
import errno
import json
import logging
import os
import re
from pathlib import Path
from typing import BinaryIO, NamedTuple

from brigade import _files
from brigade._C import HISTOGRAM_BINS, UsageError
from brigade._monitor.records import Record

log = logging.getLogger("brigade.monitor")

# Of all the files. It is kept in RUN, so that the tables are plain CSV. Without RUN it is 1.
VERSION = 2

RUN = "run.json"
STATS = "stats.csv"
HISTOGRAMS = "histograms.csv"
ALERTS = "alerts.csv"
SCALARS = "scalars.csv"
TIMINGS = "timings.csv"

BIN_CENTRES = [(index - HISTOGRAM_BINS // 2) / 10 for index in range(HISTOGRAM_BINS)]
COLUMNS = {
    STATS: list(Record._fields),
    HISTOGRAMS: ["step", "name", "kind", *(f"bin_{index}" for index in range(HISTOGRAM_BINS))],
    ALERTS: ["step", "kind", "name", "ranks", "message"],
    SCALARS: ["step", "name", "value"],
    TIMINGS: [
        *("step", "rank", "host"),
        *("step_ms", "before_ms", "backward_ms", "communication_ms", "waiting_ms"),
    ],
}

STEP_LIMIT = 10**18
_MOST_RUN_MIB = 1
_TAIL_BYTES = 1 << 16
_FORMULA = re.compile(r"['\s]*[-=+@]|'*[\t\r]")


class Run(NamedTuple):
    """How far a run has come."""

    step: int = 0
    optimizer_steps: int = 0  # with a list of optimizers, the largest of their own counts


def cell(text: str) -> str:
    """A spreadsheet takes what follows an apostrophe for text, and never for a formula."""
    text = "'" + text if _FORMULA.match(text) else text
    return '"' + text.replace('"', '""') + '"' if re.search(r'[",;\t\r\n]', text) else text


def text_of(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def parts_of(folder: Path, name: str) -> list[Path]:
    """The files that were set aside, oldest first, and then the one that is appended to."""
    stem = Path(name).stem
    found = (re.fullmatch(rf"{stem}-(\d+)\.csv", entry) for entry in os.listdir(folder))
    aside = sorted((int(match[1]), match[0]) for match in found if match)
    return [*(folder / entry for _, entry in aside), folder / name]


def read_run(folder: Path) -> Run:
    """Checks the version, and returns how far the run is known to have come.

    A crash of the host can leave the file damaged, and the tables have their own steps.
    """
    if not (path := folder / RUN).is_file():
        return Run()
    try:
        run = _files.parse_json(_files.read_bytes(path, _MOST_RUN_MIB).decode("utf-8-sig"))
        version = int(run["version"])
        found = (
            Run(int(run["step"]), int(run.get("optimizer_steps", 0)))
            if version <= VERSION
            else Run()
        )
        if not all(0 <= number < STEP_LIMIT for number in found):
            raise ValueError(found)
    except _files.PastLimit as error:
        raise UsageError(f"{path} is not a monitor's: {error}. Delete it.") from None
    except (OSError, ValueError, TypeError, KeyError, OverflowError):
        log.warning("%s has no version and step that can be read, so it is ignored.", path)
        return Run()
    if version > VERSION:
        raise UsageError(
            f"{folder} is in format {version!s:.20}, and this brigade knows formats up to "
            f"{VERSION}. Upgrade brigade."
        )
    return found


def write_run(folder: Path, run: Run) -> None:
    entries = {"version": VERSION, **run._asdict()}
    if not run.optimizer_steps:
        del entries["optimizer_steps"]
    draft = folder / f".{RUN}.{os.getpid()}"
    try:
        draft.write_text(json.dumps(entries) + "\n")
        draft.replace(folder / RUN)
    finally:
        draft.unlink(missing_ok=True)


def prepare(path: Path) -> int:
    """Makes an earlier run's table fit to append to, and returns the step of its last row."""
    if not path.is_file() or path.stat().st_size == 0:
        return 0
    with path.open("r+b") as file:
        if _header(path).startswith(file.readline(_TAIL_BYTES).replace(b"\r\n", b"\n")):
            return _mend_end(file, len(COLUMNS[path.name]))
    parts = parts_of(path.parent, path.name)
    number = int(parts[-2].stem.rpartition("-")[2]) + 1 if len(parts) > 1 else 1
    aside = path.rename(path.with_stem(f"{path.stem}-{number}"))
    log.warning("%s was saved in another layout, so it is now %s.", path, aside.name)
    return 0


def has_no_rows(path: Path) -> bool:
    return path.name in COLUMNS and path.stat().st_size <= len(_header(path))


def append_rows(path: Path, lines: str) -> None:
    append(path, _header(path), lines.encode(errors="backslashreplace"))


def append(path: Path, header: bytes, data: bytes) -> None:
    """Adds all of `data`, or nothing. The header goes into a file that is empty or was deleted."""
    file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    try:
        size = os.fstat(file).st_size
        rest = memoryview(data if size else header + data)
        try:
            while rest:
                rest = rest[os.write(file, rest) :]
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(file, size)
            raise
    finally:
        os.close(file)


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _header(path: Path) -> bytes:
    return (",".join(COLUMNS[path.name]) + "\n").encode()


def _mend_end(file: BinaryIO, columns: int) -> int:
    """A kill may have cut the last row short. One that only lacks its line break stays."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - _TAIL_BYTES, 0))
    *lines, rest = file.read().split(b"\n")
    if rest:
        fields = next(csv.reader([re.sub("[\0\r]", "", rest.decode(errors="replace"))]), [])
        if lines and len(fields) == columns and fields[-1] and rest.count(b'"') % 2 == 0:
            file.write(b"\n")
            lines.append(rest)
        else:
            file.truncate(size - len(rest))
    firsts = (line.partition(b",")[0] for line in reversed(lines))
    return next((int(first) for first in firsts if re.fullmatch(rb"\d{1,18}", first)), 0)
