"""A monitor's folder, read into arrays."""

import dataclasses
import fcntl
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from brigade._C import HISTOGRAM_BINS, UsageError, check_folder, table_parts
from brigade._monitor import files
from brigade._monitor.records import WHOLE_MODEL, Array
from brigade._report.rows import Rows, last_of_each
from brigade._report.sheet import Sheet

NORM, MEAN, ZERO_FRACTION, NOT_FINITE = range(4)

TIMES = ("step_ms", "before_ms", "backward_ms", "communication_ms", "waiting_ms")
STEP, BEFORE, BACKWARD, COMMUNICATION, WAITING = range(5)


class Series(NamedTuple):
    """One name's rows of one kind, by step."""

    steps: Array
    values: Array


class Notice(NamedTuple):
    step: int
    kind: str
    message: str
    ranks: str = ""


@dataclasses.dataclass
class Run:
    folder: Path
    source: Path  # the folder, or the table if that came alone
    rows: int = 0
    # By kind and name. The values are norm, mean, zero_fraction, and the count of values that are
    # not finite. Of several ranks' rows, they are the one's with the largest norm.
    figures: dict[str, dict[str, Series]] = dataclasses.field(default_factory=dict)
    per_rank: set[str] = dataclasses.field(default_factory=set)  # the kinds that have rows by rank
    histograms: dict[str, dict[str, Series]] = dataclasses.field(default_factory=dict)
    # By name. The values are the mean of a step's finite values, and the count of the others.
    scalars: dict[str, Series] = dataclasses.field(default_factory=dict)
    timings: dict[int, Series] = dataclasses.field(default_factory=dict)  # TIMES, by rank
    hosts: dict[int, str] = dataclasses.field(default_factory=dict)
    alerts: list[Notice] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    def span(self) -> tuple[int, int] | None:
        """The first and the last step that any table has."""
        groups = [*self.figures.values(), *self.histograms.values(), self.scalars]
        every = [*(series for group in groups for series in group.values()), *self.timings.values()]
        ends = [int(series.steps[end]) for series in every for end in (0, -1)]
        ends += [alert.step for alert in self.alerts]
        return (min(ends), max(ends)) if ends else None


def read_run(path: Path) -> Run:
    """`path` is the folder, or a table of figures under any name."""
    path.stat()
    folder = path if path.is_dir() else path.parent
    version = check_folder(os.fsencode(folder))
    whole = path.is_dir() or path.name == files.STATS
    run = Run(folder, folder if whole else path)

    def parts(name: str) -> list[Path]:
        if not whole:
            return []
        stem, usual = Path(name).stem, folder / name
        found = [folder / os.fsdecode(part) for part in table_parts(os.fsencode(folder), stem)]
        if not found and usual.is_file() and usual.stat().st_size:
            run.notes.append(f"{name} lacks a monitor's columns, so it is left out.")
        return found

    # Reading a table that is no monitor's gives the error that says what it lacks.
    tables = parts(files.STATS) or [folder / files.STATS if whole else path]
    if not tables[0].exists():
        raise UsageError(f"{folder} has no {files.STATS}. Name the folder that is a monitor's out.")
    with np.errstate(all="ignore"):
        _read_figures(run, tables)
        _read_histograms(run, parts(files.HISTOGRAMS))
        _read_scalars(run, parts(files.SCALARS))
        _read_timings(run, parts(files.TIMINGS))
    _read_alerts(run, parts(files.ALERTS))
    if whole and version >= 3:
        _note_kill(run)
    return run


def _note_kill(run: Run) -> None:
    """The lock's file names the writer until that ends well. A kill only frees the lock."""
    try:
        with (run.folder / ".lock").open(errors="replace") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            holder = lock.readline(200).strip()
    except OSError:  # the run is going on, or nothing can tell
        return
    last = (run.span() or (0, 0))[1]
    explained = any(a.step == last and a.kind in ("death", "error") for a in run.alerts)
    if holder.startswith("process ") and not explained:
        words = (
            f"the monitor's {holder} ended without closing it: it was killed by a signal, or it "
            "crashed. A copy of a run that is still going on looks the same."
        )
        run.alerts.append(Notice(last, "unfinished", words))


def _chunks(run: Run, paths: list[Path], *columns: Sequence[str]) -> Iterator[tuple]:
    for path in paths:
        sheet = Sheet(path, *columns)
        for lines, cells in sheet.chunks():
            yield sheet, lines, cells
        run.notes += sheet.notes


def _texts(cells: Sequence[str]) -> list[str]:
    texts = {cell: files.text_of(cell.strip()) for cell in set(cells)}
    return [texts[cell] for cell in cells]


def _pairs(kinds: Sequence[str], names: Sequence[str]) -> list[tuple[str, str]]:
    return list(zip(map(str.lower, _texts(kinds)), _texts(names), strict=True))


def _read_figures(run: Run, paths: list[Path]) -> None:
    table: Rows[tuple[str, str]] = Rows(step=np.int64, rank=np.int64, values=(float, 4))
    columns = ["step", "name", "kind", "norm"], ["rank", "mean", "zero_fraction", "nans", "infs"]
    for sheet, lines, cells in _chunks(run, paths, *columns):
        step, name, kind, norm, rank, mean, zeros, nans, infs = cells
        sheet.learn_decimal_mark(mean, norm, zeros)
        steps, ranks = (
            sheet.wholes("step", lines, step, None),
            sheet.wholes("rank", lines, rank, -1),
        )
        numbers = {"norm": norm, "mean": mean, "zero_fraction": zeros}
        bad = np.add(sheet.wholes("nans", lines, nans, 0), sheet.wholes("infs", lines, infs, 0))
        values = np.array([*(sheet.numbers(c, lines, n) for c, n in numbers.items()), bad])
        table.add(_pairs(kind, name), step=steps, rank=ranks, values=values.T)
    for (kind, name), rows in table.by_key():
        run.rows += len(rows)
        if rows["rank"].max() >= 0:
            run.per_rank.add(kind)
        # A run that went back to a checkpoint may have recorded some steps twice.
        rows = rows[last_of_each(rows["step"], rows["rank"])]
        values = rows["values"]
        if kind == "ratio":  # An element that has never had a gradient gives 0 / 0: no fault.
            values[:, NOT_FINITE] = 0
        size = np.where(values[:, NOT_FINITE] > 0, np.inf, values[:, NORM])
        worst = last_of_each(rows["step"], by=size)
        run.figures.setdefault(kind, {})[name] = Series(rows["step"][worst], values[worst])


def _read_histograms(run: Run, paths: list[Path]) -> None:
    table: Rows[tuple[str, str]] = Rows(step=np.int64, counts=(np.float32, HISTOGRAM_BINS))
    columns = files.COLUMNS[files.HISTOGRAMS]
    for sheet, lines, (step, name, kind, *bins) in _chunks(run, paths, columns):
        steps = sheet.wholes("step", lines, step, None)
        counts = np.array([sheet.wholes("count", lines, cells, 0) for cells in bins])
        table.add(_pairs(kind, name), step=steps, counts=counts.T)
    for (kind, name), rows in table.by_key():
        last = last_of_each(rows["step"])
        run.histograms.setdefault(kind, {})[name] = Series(rows["step"][last], rows["counts"][last])


def _read_scalars(run: Run, paths: list[Path]) -> None:
    table: Rows[str] = Rows(step=np.int64, value=float)
    for sheet, lines, (step, name, value) in _chunks(run, paths, files.COLUMNS[files.SCALARS]):
        sheet.learn_decimal_mark(value)
        steps = sheet.wholes("step", lines, step, None)
        table.add(_texts(name), step=steps, value=sheet.numbers("value", lines, value))
    for name, rows in table.by_key():
        steps, places = np.unique(rows["step"], return_inverse=True)
        finite = np.isfinite(rows["value"])
        sums, good, bad = (
            np.bincount(places, weights)
            for weights in (np.where(finite, rows["value"], 0), finite, ~finite)
        )
        run.scalars[name] = Series(steps, np.stack([sums / good, bad], axis=1))


def _read_timings(run: Run, paths: list[Path]) -> None:
    table: Rows[int] = Rows(step=np.int64, times=(np.float32, len(TIMES)))
    for sheet, lines, cells in _chunks(run, paths, ["step", "rank", *TIMES], ["host"]):
        step, rank, *times, host = cells
        sheet.learn_decimal_mark(*times)
        steps = sheet.wholes("step", lines, step, None)
        ranks = sheet.wholes("rank", lines, rank, None)
        values = [sheet.times(c, lines, cells) for c, cells in zip(TIMES, times, strict=True)]
        table.add(ranks, step=steps, times=np.transpose(values))
        run.hosts.update(zip(ranks, _texts(host), strict=True))
    for rank, rows in table.by_key():
        last = last_of_each(rows["step"])
        run.timings[rank] = Series(rows["step"][last], rows["times"][last])


def _read_alerts(run: Run, paths: list[Path]) -> None:
    for sheet, lines, cells in _chunks(run, paths, ["step", "kind", "message"], ["ranks"]):
        steps = sheet.wholes("step", lines, cells[0], None)
        for step, kind, message, ranks in zip(steps, *map(_texts, cells[1:]), strict=True):
            words = message.removeprefix(f"step {step}: ")
            run.alerts.append(Notice(step, kind.lower(), words, ranks.strip("[]")))
    if not any(alert.kind == "nonfinite" for alert in run.alerts):  # the table came alone
        firsts: dict[int, list[str]] = {}
        for name, series in run.figures.get("grad", {}).items():
            if (bad := series.steps[series.values[:, NOT_FINITE] > 0]).size:
                firsts.setdefault(int(bad[0]), []).append(name)
        for step, names in firsts.items():
            *others, last = [name for name in names if name != WHOLE_MODEL] or ["the model"]
            more = f", and so {'have' if others[1:] else 'has'} {len(others)} more" * bool(others)
            words = f"the gradient of {last} has a NaN or an infinity{more}."
            run.alerts.append(Notice(step, "nonfinite", words))
    run.alerts.sort(key=lambda alert: alert.step)
