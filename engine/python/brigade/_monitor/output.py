"""Makes rows of a monitor's records, and hands them to the engine's writer of the folder."""

import functools
import logging
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any

from brigade import _C
from brigade._C import UsageError
from brigade._files import path_of
from brigade._hangs import fatal_error, summary_of
from brigade._monitor.files import cell
from brigade._monitor.peers import Peers
from brigade._monitor.records import Alert, Block, Labels, NonFiniteError, Scalar

log = logging.getLogger("brigade.monitor")

_FLUSH_SECONDS = 120
_THREAD = "brigade-monitor"

# Keeps each open output from the garbage collector, which would otherwise end the output's thread
# before it closes the monitor.
_open: set["Output"] = set()


class Output:
    """Rows are written at once, unless they have to wait for a GPU."""

    def __init__(self, path: Any, tensorboard: bool, peers: Peers) -> None:
        path = os.path.expanduser(path_of("out", path, "a folder"))
        writer = _tensorboard() if tensorboard else None
        self.folder = _C.Folder(os.fsencode(path))
        self._events = writer and writer(self.folder)
        self._peers = peers
        self._handled = id(sys.exc_info()[1])  # a whole run may stand in an except block
        self._thread = futures.ThreadPoolExecutor(1, _THREAD)  # it starts when needed
        self._last_deferred: futures.Future[None] | None = None
        self._defers = True
        _open.add(self)

    def begin(self, taken: int) -> None:
        """Comes before any record: this run goes on after so many steps."""
        self.folder.begin(taken)
        if self._events and taken:
            self._events.resume(taken)
        self._warn()

    def add_records(self, blocks: Sequence[Block], scalars: Sequence[Scalar]) -> None:
        waits = not all(isinstance(scalar.value, float) for scalar in scalars)
        self.in_order(lambda: self._write(blocks, scalars), waits)

    def add_later(self, read: Callable[[], Sequence[Block]]) -> None:
        """`read` waits for a GPU. The rows are written even if the next step hangs."""
        self.in_order(lambda: self._write(read(), ()), True)

    def add_alert(self, alert: Alert) -> None:
        texts = (alert.kind, alert.name, str(list(alert.ranks)), alert.message)
        self.add_rows("alerts", f"{alert.step},{','.join(map(cell, texts))}\n")
        if self._events:
            self._events.write(alerts=[alert])

    def add_error(self) -> None:
        """An alert of the exception that is ending the script, if there is one."""
        error = sys.exc_info()[1]
        if error is None and not threading.main_thread().is_alive():
            error = fatal_error()
        if isinstance(error, SystemExit):  # as torch.multiprocessing ends a rank that has raised
            error = error.__context__
        no_news = isinstance(error, NonFiniteError | StopIteration | GeneratorExit)
        if error is not None and not no_news and id(error) != self._handled:
            rank = self._peers.rank
            words = f"rank {rank} ended the run with {summary_of(error)}"
            self.folder.add_error(words.encode(errors="backslashreplace"), rank)

    def add_rows(self, table: str, rows: str) -> None:
        if rows:
            self.folder.append(table, rows)
            self._warn()

    def in_order(self, write: Callable[[], None], waits: bool) -> None:
        """A write that waits for a GPU runs on a thread, and so do those that come meanwhile."""
        is_idle = self._last_deferred is None or self._last_deferred.done()
        if not self._defers or (is_idle and not waits):
            return write()
        try:
            self._last_deferred = self._thread.submit(write)
            self._last_deferred.add_done_callback(futures.Future.result)  # which logs its error
        except RuntimeError:  # Python is ending, and has waited for the thread
            write()

    def stop_deferring(self) -> None:
        """For closing. The collector may do that while this thread holds all executors' lock."""
        self.flush()
        self._defers = False

    def flush(self) -> None:
        # The garbage collector may close a monitor on that very thread.
        last = None if threading.current_thread().name.startswith(_THREAD) else self._last_deferred
        if last and futures.wait([last], _FLUSH_SECONDS).not_done:
            log.warning("a GPU has not given the last records within %d s.", _FLUSH_SECONDS)
        self.folder.flush()
        self._warn()

    def close(self) -> None:
        self.flush()
        self.folder.close()
        _open.discard(self)

    def _write(self, blocks: Sequence[Block], scalars: Sequence[Scalar]) -> None:
        self.add_rows("stats", "".join(map(_stats_rows, blocks)))
        self.add_rows("histograms", "".join(map(_histogram_rows, blocks)))
        rows = (f"{step},{cell(name)},{float(value):.9g}\n" for step, name, value in scalars)
        self.add_rows("scalars", "".join(rows))
        if self._events:
            self._events.write(blocks, scalars)

    def _warn(self) -> None:
        for warning in self.folder.take_warnings():
            log.warning("%s", os.fsdecode(warning))


def _stats_rows(block: Block) -> str:
    return _stats_form(block.labels, block.kind, block.rank).fill(block.step, block.figures)


@functools.lru_cache(64)
def _stats_form(labels: Labels, kind: str, rank: int | None) -> _C.StatsForm:
    middle = f"{kind},{'' if rank is None else rank}"
    return _C.StatsForm(
        [(f"{cell(n)},{middle}", f"{cell(str(list(s)))},{dtype}") for n, s, dtype in labels.rows]
    )


def _histogram_rows(block: Block) -> str:
    row = f"{block.step},%s,{block.kind}{',%d' * _C.HISTOGRAM_BINS}\n"
    return "".join([row % (cell(name), *counts) for name, counts in block.bins()])


def _tensorboard() -> Any:
    try:
        from brigade._monitor.tensorboard_writer import TensorBoardWriter
    except ImportError as error:
        raise UsageError(
            f"tensorboard=True needs the extra brigade-ddp[tensorboard] ({error}). Run "
            "`pip install tensorboard google-crc32c`."
        ) from None
    return TensorBoardWriter
