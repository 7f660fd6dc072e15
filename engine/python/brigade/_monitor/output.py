"""Writes a run's files, off the training thread."""

import contextlib
import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from brigade import _C
from brigade._C import UsageError
from brigade._files import path_of
from brigade._monitor import files
from brigade._monitor.files import Run
from brigade._monitor.folder import Claim, set_aside, supersede
from brigade._monitor.peers import Peers
from brigade._monitor.records import Alert, Block, Labels, Scalar

log = logging.getLogger("brigade.monitor")

# Records wait this many seconds for others, since a batch costs far less than its steps one by one.
_GATHER = 0.5
# A disk that cannot keep up must not fill the memory, nor hold training for ever.
_MOST_WAITING_ROWS = 2_000_000
_FLUSH_SECONDS = 120
_RETRY_SECONDS = 30  # between tries to move records aside, each of which reads them all

Item = Block | Alert | Scalar | str  # the last: lines of timings


class Output:
    def __init__(self, folder: Any, tensorboard: bool) -> None:
        self._folder = Path(os.path.expanduser(path_of("out", folder, "a folder"))).absolute()
        self._tensorboard = _tensorboard() if tensorboard else None
        self._lock = threading.Lock()
        self._waiting: list[Item] = []
        self._rows = 0
        # It lives only while there is something to write, and Python waits for it at exit.
        self._thread: threading.Thread | None = None
        self._hurry = threading.Event()
        self._warned = False
        self._prepared: set[str] = set()
        self._cell = functools.lru_cache(1 << 16)(files.cell)

        self._begins_after: int | None = None  # until the thread has heard of that
        self._unmet: int | None = None  # the same, until it has made the folder ready
        self._next_try = 0.0
        self._claim = Claim(self._folder, self.flush)

        self.run = Run()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._claim.hold()
            self.run = files.read_run(self._folder)
            self.run = max(self.run, Run(self._prepare(files.STATS)))
            files.append_rows(self._folder / files.STATS, "")
            files.write_run(self._folder, self.run)
        except OSError as error:
            if not files.is_full(error):
                cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
                raise UsageError(f"out: cannot write to {error.filename}: {cause}.") from None
            self._failed(error)
        self._written_run = self.run

    def begin(self, taken: int) -> None:
        """Comes before any record: this run goes on after so many steps."""
        with self._lock:
            self._begins_after = taken
            if taken != self.run.step:
                self.run = Run(taken, self.run.optimizer_steps * taken // max(self.run.step, 1))
            self._start()

    def add_records(self, blocks: Sequence[Block], scalars: Sequence[Scalar]) -> None:
        self._queue([*blocks, *scalars], sum(len(block.names) for block in blocks) + len(scalars))

    def add_timings(self, lines: str) -> None:
        self._queue([lines], lines.count("\n"))

    def _queue(self, items: list[Item], rows: int) -> None:
        if self._rows and self._rows + rows > _MOST_WAITING_ROWS:
            return self._failed("the disk cannot keep up")
        with self._lock:
            self._waiting += items
            self._rows += rows
            self._start()

    def add_alert(self, alert: Alert) -> None:
        with self._lock:
            self._waiting.append(alert)
            self._hurry.set()
            self._start()

    def reached(self, run: Run) -> None:
        with self._lock:
            self.run = run
            self._start()

    def flush(self) -> None:
        with self._lock:
            if (thread := self._thread) is None:
                return
            self._hurry.set()
        thread.join(_FLUSH_SECONDS)
        if thread.is_alive():
            log.warning("%s has not taken its records within %d s.", self._folder, _FLUSH_SECONDS)

    def close(self) -> None:
        self.flush()
        if self._thread is None:
            self._claim.release()

    @contextlib.contextmanager
    def at_exit(self) -> Iterator[None]:
        """Writes what is added meanwhile on this thread, since Python may start no more."""
        self.flush()
        with self._lock:
            if idle := self._thread is None:
                self._thread = threading.current_thread()
        yield
        self._hurry.set()
        if idle:
            self._run()

    def _start(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="brigade-monitor", daemon=False)
            self._thread.start()

    def _run(self) -> None:
        self._hurry.wait(_GATHER)
        while True:
            with self._lock:
                items, self._waiting, self._rows = self._waiting, [], 0
                begins_after, self._begins_after = self._begins_after, None
                if not items and self.run == self._written_run and begins_after is None:
                    self._thread = None
                    self._hurry.clear()
                    return
                self._written_run = self.run
            if begins_after is not None:
                self._unmet = begins_after
            self._write(items)
            with self._lock:
                behind = bool(self._waiting) or self.run != self._written_run
            if behind:
                self._hurry.wait(_GATHER)

    def _write(self, items: list[Item]) -> None:
        try:
            self._claim.hold()
            self._make_way()
        except Exception as error:
            return self._failed(error)
        alerts = [item for item in items if isinstance(item, Alert)]
        blocks = [item for item in items if isinstance(item, Block)]
        scalars = [item for item in items if isinstance(item, Scalar)]
        board = self._tensorboard
        jobs: list[Callable[[], object]] = [
            lambda: self._add(files.ALERTS, "".join(map(_alert_line, alerts))),
            lambda: self._add(files.STATS, "".join(map(_stats_lines, blocks))),
            lambda: self._add(files.HISTOGRAMS, "".join(map(self._histogram_lines, blocks))),
            lambda: self._add(files.SCALARS, "".join(map(self._scalar_line, scalars))),
            lambda: self._add(files.TIMINGS, "".join(i for i in items if isinstance(i, str))),
            lambda: board and board.write(self._folder, blocks, scalars, alerts),
            lambda: files.write_run(self._folder, self._written_run),
        ]
        for job in jobs:
            try:
                job()
            except Exception as error:  # nothing that goes wrong here may end the training
                self._failed(error)

    def _make_way(self) -> None:
        """Moves aside what the folder has of the steps that this run is about to take."""
        if (taken := self._unmet) is None:
            return
        if time.monotonic() < self._next_try:
            raise UsageError("its earlier records could not be moved aside")
        self._next_try = time.monotonic() + _RETRY_SECONDS
        supersede(self._folder, taken) if taken else set_aside(self._folder)
        self._prepared.clear()
        files.append_rows(self._folder / files.STATS, "")
        if self._tensorboard is not None and taken:
            self._tensorboard.resume(self._folder, taken)
        self._unmet = None

    def _failed(self, cause: object) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                "cannot write to %s: %s. Training goes on, and this monitor's records are lost "
                "for as long as this lasts. This is said once.",
                *(self._folder, getattr(cause, "strerror", None) or cause),
            )

    def _histogram_lines(self, block: Block) -> str:
        line = f"{block.step},%s,{block.kind}{',%d' * len(files.BIN_CENTRES)}\n"
        return "".join([line % (self._cell(name), *counts) for name, counts in block.bins()])

    def _scalar_line(self, scalar: Scalar) -> str:
        return f"{scalar.step},{self._cell(scalar.name)},{float(scalar.value):.9g}\n"

    def _add(self, name: str, lines: str) -> None:
        if lines:
            if name not in self._prepared:
                self._prepare(name)
            files.append_rows(self._folder / name, lines)

    def _prepare(self, name: str) -> int:
        step = files.prepare(self._folder / name)
        self._prepared.add(name)
        return step


def open_output(folder: Any, tensorboard: bool, peers: Peers) -> tuple[Output | None, Run]:
    """Collective. Also says how far its run has come. One rank writes. If it cannot, all raise."""
    output = None
    outcome: Run | UsageError = Run()
    if peers.leads and folder is not None:
        try:
            output = Output(folder, tensorboard)
            outcome = output.run
        except UsageError as error:
            outcome = error
    outcome = next(iter(peers.gather(outcome).values()))
    if isinstance(outcome, UsageError):
        raise outcome
    return output, outcome


def _stats_lines(block: Block) -> str:
    form = _stats_form(block.labels, block.kind, block.rank)
    return form.fill(block.step, block.figures)


@functools.lru_cache(64)
def _stats_form(labels: Labels, kind: str, rank: int | None) -> _C.StatsForm:
    middle = f"{kind},{'' if rank is None else rank}"
    texts = (
        (f"{files.cell(name)},{middle}", f"{files.cell(str(list(shape)))},{dtype}")
        for name, shape, dtype in labels.rows
    )
    return _C.StatsForm([(a.encode(errors="backslashreplace"), b) for a, b in texts])


def _alert_line(alert: Alert) -> str:
    texts = (alert.kind, alert.name, str(list(alert.ranks)), alert.message)
    return f"{alert.step},{','.join(map(files.cell, texts))}\n"


def _tensorboard() -> Any:
    try:
        from brigade._monitor.tensorboard_writer import TensorBoardWriter
    except ImportError as error:
        raise UsageError(
            f"tensorboard=True needs `pip install tensorboard google-crc32c`: {error}."
        ) from None
    return TensorBoardWriter()
