"""Keeps runs apart: one job writes a folder at a time, and nothing of an earlier run is lost."""

import contextlib
import errno
import fcntl
import itertools
import logging
import os
import re
import socket
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from brigade._C import UsageError
from brigade._monitor import files

log = logging.getLogger("brigade.monitor")

_LOCK = ".lock"
_LOCK_SECONDS = 3  # a job that has just been killed may take a moment to end
_NO_LOCKS = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP
_NOT_TABLES = re.compile(r"events\.out\.tfevents\..*\.brigade\.\d+|report\.html")

_claims: "weakref.WeakValueDictionary[Path, Claim]" = weakref.WeakValueDictionary()


class Claim:
    """The right to write a folder. It ends with the process, and forked children do not share it.

    A later claim of the same process takes it over, as when a notebook's cell is run again.
    """

    def __init__(self, folder: Path, finish: Callable[[], None]) -> None:
        """`finish` is called before that happens."""
        self._folder = folder
        self._finish = weakref.WeakMethod(finish)
        self._file: BinaryIO | None = None
        self._lost = False
        if (earlier := _claims.get(folder.resolve())) is not None:
            earlier._give_up()
        _claims[folder.resolve()] = self

    def hold(self) -> None:
        """Call it before each write, since the folder may have been deleted and made again."""
        if self._lost:
            raise UsageError(
                "a later monitor of this process has taken the folder over. Close the earlier one, "
                "or leave --monitor out if it is brigade run's"
            )
        path = self._folder / _LOCK
        if self._file and path.exists() and os.path.samefile(path, self._file.fileno()):
            return
        self.release()
        self._folder.mkdir(parents=True, exist_ok=True)
        file = open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0)  # noqa: SIM115
        try:
            _lock(file, self._folder)
        except BaseException:
            file.close()
            raise
        self._file = file

    def release(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None

    def _give_up(self) -> None:
        if finish := self._finish():
            finish()
        self._lost = True
        self.release()


def _release_all() -> None:
    for claim in _claims.values():
        claim.release()


os.register_at_fork(after_in_child=_release_all)  # or a loader's worker could outlive its rank


def _lock(file: BinaryIO, folder: Path) -> None:
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            if time.monotonic() > deadline:
                holder = file.read(200).decode(errors="replace").strip() or "unknown"
                raise UsageError(
                    f"another job ({holder}) is writing to {folder}. Give each job its own out."
                ) from None
            time.sleep(0.1)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            log.warning("%s has no file locks, so nothing keeps a second job out of it.", folder)
            break
    try:
        file.truncate(0)
        file.write(f"process {os.getpid()} on {socket.gethostname()}\n".encode())
    except OSError as error:
        if not files.is_full(error):
            raise


def set_aside(folder: Path) -> None:
    """Moves a run into a subfolder, unless it has recorded nothing."""
    parts = (part for name in files.COLUMNS for part in files.parts_of(folder, name))
    tables = [part for part in parts if part.is_file()]
    if all(map(files.has_no_rows, tables)):
        return
    others = [folder / name for name in os.listdir(folder) if _NOT_TABLES.fullmatch(name)]
    others += [path for path in folder.glob("superseded-*") if path.is_dir()]
    aside = _new_folder(folder, "previous")
    for path in [*tables, *others, *folder.glob(files.RUN)]:
        path.rename(aside / path.name)
    log.warning("this run starts at step 1, so the one that was in %s is now in %s.", folder, aside)


def supersede(folder: Path, taken: int) -> None:
    """Moves the rows of steps beyond `taken` into a subfolder."""
    aside = None
    for path in (folder / name for name in files.COLUMNS):
        files.prepare(path)
        if not path.is_file():
            continue
        with path.open("r+b") as table:
            header = table.readline()
            rows = itertools.takewhile(lambda row: not row[1], _rows(table, taken))
            if (end := len(header) + sum(len(row) for row, _ in rows)) < path.stat().st_size:
                aside = aside or _new_folder(folder, "superseded")
                _move_rows(table, end, taken, header, aside / path.name)
    if aside is not None:
        log.warning(
            "this run goes on after step %d, so what %s had of later steps is now in %s.",
            *(taken, folder, aside),
        )


def _move_rows(table: BinaryIO, start: int, taken: int, header: bytes, aside: Path) -> None:
    """The table is cut only once its later rows are safe."""
    table.seek(start)
    kept = bytearray()  # in a folder of format 1, a resume has left the steps out of order
    try:
        with aside.open("wb") as later:
            later.write(header)
            for row, is_later in _rows(table, taken):
                later.write(row) if is_later else kept.extend(row)
            later.flush()
            os.fsync(later.fileno())
    except OSError:
        aside.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            aside.parent.rmdir()
        raise
    table.seek(start)
    table.write(kept)
    table.truncate()


def _rows(table: BinaryIO, taken: int) -> Iterator[tuple[bytes, bool]]:
    """Each row, and whether it is of a later step. A quoted cell may hold line breaks."""
    lines: list[bytes] = []
    quoted = False
    for line in table:
        lines.append(line)
        if not (quoted := quoted != (line.count(b'"') % 2 == 1)):
            step = lines[0].partition(b",")[0]
            yield b"".join(lines), step.isdigit() and len(step) < 20 and int(step) > taken
            lines.clear()
    yield b"".join(lines), False


def _new_folder(folder: Path, stem: str) -> Path:
    paths = (folder / f"{stem}-{number}" for number in itertools.count(1))
    path = next(path for path in paths if not os.path.lexists(path))
    path.mkdir()
    return path
