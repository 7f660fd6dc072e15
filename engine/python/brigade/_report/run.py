"""A monitor's folder, read into arrays."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from brigade._C import UsageError
from brigade._monitor import files
from brigade._monitor.records import WHOLE_MODEL, Array
from brigade._report.sheet import Sheet


class Series(NamedTuple):
    """One name's rows of one kind, by step."""

    steps: Array
    values: Array


class Notice(NamedTuple):
    step: int
    kind: str
    message: str


@dataclasses.dataclass
class Run:
    folder: Path
    rows: int
    # By kind and name. The values are norm, mean, zero_fraction, and the count of values that are
    # not finite. Of several ranks' rows, they are the one's with the largest norm.
    figures: dict[str, dict[str, Series]]
    per_rank: set[str]  # those kinds
    histograms: dict[str, dict[str, Series]]
    alerts: list[Notice]
    notes: list[str]


NORM, MEAN, ZERO_FRACTION, NOT_FINITE = range(4)


def read_run(path: Path) -> Run:
    """`path` is the folder, or a table of figures under any name."""
    path.stat()
    folder = path if path.is_dir() else path.parent
    files.read_run(folder)
    whole = path.is_dir() or path.name == files.STATS

    def parts(name: str) -> list[Path]:
        return [part for part in files.parts_of(folder, name) if whole and part.is_file()]

    tables = parts(files.STATS) if whole else [path]
    if not tables:
        raise UsageError(f"{folder} has no {files.STATS}. Name the folder that is a monitor's out.")
    run = Run(folder, 0, {}, set(), {}, [], [])
    _read_figures(run, tables)
    _read_histograms(run, _not_empty(parts(files.HISTOGRAMS)))
    _read_alerts(run, _not_empty(parts(files.ALERTS)))
    return run


def _not_empty(paths: list[Path]) -> list[Path]:
    return [path for path in paths if path.stat().st_size > 0]


class _Keys:
    """Numbers the pairs of kind and name, in the order in which they first come."""

    def __init__(self) -> None:
        self.pairs: dict[tuple[str, str], int] = {}
        self._cells: dict[tuple[str, str], int] = {}

    def of(self, kinds: Sequence[str], names: Sequence[str]) -> list[int]:
        cells = list(zip(kinds, names, strict=True))
        for kind, name in dict.fromkeys(cells).keys() if cells else ():
            pair = kind.strip().lower(), files.text_of(name.strip())
            self._cells[kind, name] = self.pairs.setdefault(pair, len(self.pairs))
        return [self._cells[cell] for cell in cells]

    def split(self, keys: Array, steps: Array, values: Array) -> dict[str, dict[str, Series]]:
        """The rows are sorted by key."""
        bounds = np.searchsorted(keys, np.arange(len(self.pairs) + 1))
        series: dict[str, dict[str, Series]] = {}
        for (kind, name), key in self.pairs.items():
            rows = slice(bounds[key], bounds[key + 1])
            series.setdefault(kind, {})[name] = Series(steps[rows], values[rows])
        return series


def _last_of_each(*keys: Array, by: Array) -> Array:
    """The indices of the row with the largest `by` among those with equal keys, sorted by keys."""
    order = np.lexsort((by, *reversed(keys)))
    changes = np.any([key[order][1:] != key[order][:-1] for key in keys], axis=0)
    return order[np.append(changes, True)]


def _chunks(run: Run, paths: list[Path], *columns: Sequence[str]) -> Iterator[tuple]:
    for path in paths:
        sheet = Sheet(path, *columns)
        for lines, cells in sheet.chunks():
            yield sheet, lines, cells
        run.notes += sheet.notes


def _read_figures(run: Run, paths: list[Path]) -> None:
    keys, labels, figures = _Keys(), [], []
    columns = ["step", "name", "kind", "norm"], ["rank", "mean", "zero_fraction", "nans", "infs"]
    for sheet, lines, cells in _chunks(run, paths, *columns):
        step, name, kind, norm, rank, mean, zeros, nans, infs = cells
        sheet.learn_decimal_mark(mean, norm, zeros)
        steps, ranks = (
            sheet.wholes("step", lines, step, None),
            sheet.wholes("rank", lines, rank, -1),
        )
        labels.append(np.array([keys.of(kind, name), steps, ranks]))
        numbers = {"norm": norm, "mean": mean, "zero_fraction": zeros}
        bad = np.add(sheet.wholes("nans", lines, nans, 0), sheet.wholes("infs", lines, infs, 0))
        figures.append(np.array([*(sheet.numbers(c, lines, n) for c, n in numbers.items()), bad]))
    if not labels:
        return
    key, step, rank = np.concatenate(labels, axis=1)
    values = np.concatenate(figures, axis=1).T
    run.rows = len(key)
    kinds = [kind for kind, _ in keys.pairs]
    run.per_rank = {kinds[index] for index in np.unique(key[rank >= 0])}

    # An element that has never had a gradient has the ratio 0 / 0, which is no fault.
    values[np.array([kind == "ratio" for kind in kinds])[key], NOT_FINITE] = 0

    # A run that went back to a checkpoint has recorded some steps twice.
    rows = _last_of_each(key, step, rank, by=np.arange(len(key)))
    worst = np.where(values[rows, NOT_FINITE] > 0, np.inf, values[rows, NORM])
    rows = rows[_last_of_each(key[rows], step[rows], by=worst)]
    run.figures = keys.split(key[rows], step[rows], values[rows])


def _read_histograms(run: Run, paths: list[Path]) -> None:
    keys, labels, counts = _Keys(), [], []
    columns = files.COLUMNS[files.HISTOGRAMS]
    for sheet, lines, (step, name, kind, *bins) in _chunks(run, paths, columns):
        labels.append(np.array([keys.of(kind, name), sheet.wholes("step", lines, step, None)]))
        counts.append(np.array([sheet.wholes("count", lines, b, 0) for b in bins], np.float32))
    if labels:
        key, step = np.concatenate(labels, axis=1)
        rows = _last_of_each(key, step, by=np.arange(len(key)))
        run.histograms = keys.split(key[rows], step[rows], np.concatenate(counts, axis=1).T[rows])


def _read_alerts(run: Run, paths: list[Path]) -> None:
    for sheet, lines, (step, kind, message) in _chunks(run, paths, ["step", "kind", "message"]):
        for at, what, text in zip(
            sheet.wholes("step", lines, step, None), kind, message, strict=True
        ):
            words = files.text_of(text).removeprefix(f"step {at}: ")
            run.alerts.append(Notice(at, what.strip().lower(), words))
    if not any(alert.kind == "nonfinite" for alert in run.alerts):  # the table came alone
        firsts: dict[int, list[str]] = {}
        for name, series in run.figures.get("grad", {}).items():
            if (steps := series.steps[series.values[:, NOT_FINITE] > 0]).size:
                firsts.setdefault(int(steps[0]), []).append(name)
        for step, names in firsts.items():
            *others, last = [name for name in names if name != WHOLE_MODEL] or ["the model"]
            more = f", and so {'have' if others[1:] else 'has'} {len(others)} more" * bool(others)
            words = f"the gradient of {last} has a NaN or an infinity{more}."
            run.alerts.append(Notice(step, "nonfinite", words))
    run.alerts.sort(key=lambda alert: alert.step)
