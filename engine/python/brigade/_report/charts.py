"""Chooses what is drawn. Its numbers are thinned to a budget, so a page's size has a bound."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from brigade._C import HISTOGRAM_BINS
from brigade._monitor.files import BIN_CENTRES
from brigade._monitor.records import WHOLE_MODEL, Array
from brigade._report.arrays import Pack, columns_of, extremes, share_of, starts_of
from brigade._report.findings import HIGH_CHANGE, USUAL_CHANGE
from brigade._report.ranks import TimeByRank
from brigade._report.run import MEAN, NORM, NOT_FINITE, ZERO_FRACTION, Run, Series

MOST_LAYERS = 1000  # of each kind

# For all the runs together.
_OVERVIEW_POINTS = 400_000
_LAYER_POINTS = 400_000
_HEAT_MAP_COLUMNS = 1_500_000 // HISTOGRAM_BINS

# In the page's order.
_MEANINGS = {
    "grad": "the averaged gradient, unclipped",
    "delta_ratio": "a step's change over the weights' norm",
    "noise_scale": "in units of one rank's batch",
    "local_grad": "each rank's own gradient",
    "delta": "the change in a step",
    "param": "the parameter, after the update",
    "exp_avg": "Adam's first moment",
    "exp_avg_sq": "Adam's second moment",
    "update": "m\u0302 / (\u221av\u0302 + \u03b5)",
    "ratio": "m\u0302 / \u221av\u0302",
    "direction": "the share of elements where gradient and momentum agree in sign",
    "activation": "the module's output",
    "activation_grad": "the gradient of the module's output",
    "grad_edited": "1 where grad was read after the script had edited it",
}
_FIGURES = {
    "direction": "mean",
    "delta_ratio": "ratio",
    "noise_scale": "value",
    "grad_edited": "value",
}
_GUIDES = {"delta_ratio": {"usual": USUAL_CHANGE, "high": HIGH_CHANGE}}


class Curve(NamedTuple):
    run: int
    steps: Array
    values: Array  # all finite
    bad: Array  # the steps with a NaN or an infinity


class Figure(NamedTuple):
    name: str
    meaning: str
    chart: int
    log: bool = False
    run: int = 0


class Summary(NamedTuple):
    """One layer in one run, from all the records and not from the thinned ones."""

    run: int
    last: float
    largest: float
    step: int | None  # of the largest
    peak: float  # the largest over the median of those above zero
    zeros: float
    bad: bool  # whether any step had a NaN or an infinity
    ends_badly: bool


class Layer(NamedTuple):
    name: str
    chart: int
    summaries: list[Summary]
    oddness: float


@dataclasses.dataclass
class Kind:
    name: str
    meaning: str
    count: int  # of layers, before MOST_LAYERS
    members: list[Any]  # layers or figures
    figure: str = ""


class Charts:
    """Each chart gets a number, by which the page's script finds it in `specs`."""

    def __init__(self, runs: list[Run]) -> None:
        self.specs: list[dict[str, Any]] = []
        self.pack = Pack()
        self.thinned = False
        self._runs = runs

    def overview(self) -> list[Figure]:
        """The loss, the whole model's norms, and the other scalars."""
        scalars = [
            ("", name, [_curve(run, series, 0) for run, series in found])
            for name, found in _by_name(run.scalars for run in self._runs).items()
        ]
        norms = [
            (kind, kind, [_curve(run, series, _column(kind)) for run, series in found])
            for kind, layers in self._kinds("figures").items()
            if (found := layers.get(WHOLE_MODEL))
        ]
        losses = [chart for chart in scalars if "loss" in chart[1].lower()]
        losses.sort(key=lambda chart: -max(len(curve.steps) for curve in chart[2]))
        others = [chart for chart in scalars if "loss" not in chart[1].lower()]
        charts = [*losses[:1], *norms[:2], *losses[1:], *others, *norms[2:]]
        most = _most_points(_OVERVIEW_POINTS, (curves for *_, curves in charts))
        figures = []
        for kind, name, curves in charts:
            log = _is_norm(kind, curves) if kind else _has_outliers(curves)
            meaning = self._meaning(kind)
            if kind and kind not in _FIGURES:
                meaning = f"the norm of {meaning or 'the whole model'}"
            chart = self._lines(curves, most, log=log, guides=_GUIDES.get(kind, {}))
            figures.append(Figure(name, meaning, chart, log))
        return figures

    def layers(self) -> list[Kind]:
        kinds = self._kinds("figures")
        for layers in kinds.values():
            layers.pop(WHOLE_MODEL, None)
        chosen = {kind: _oddest(kind, layers) for kind, layers in kinds.items() if layers}
        every = (kinds[kind][name] for kind, names in chosen.items() for name in names)
        most = _most_points(_LAYER_POINTS, ([series for _, series in found] for found in every))
        tables = []
        for kind, names in chosen.items():
            members = []
            for name, summaries in names.items():
                curves = [_curve(run, series, _column(kind)) for run, series in kinds[kind][name]]
                chart = self._lines(curves, most, log=_is_norm(kind, curves), guides={})
                members.append(Layer(name, chart, summaries, _oddness(summaries)))
            figure = _FIGURES.get(kind, "norm")
            tables.append(Kind(kind, self._meaning(kind), len(kinds[kind]), members, figure))
        return tables

    def heat_maps(self) -> list[Kind]:
        kinds = self._kinds("histograms")
        chosen = {
            kind: [
                (name, run, series)
                for name in sorted(layers, key=lambda name: name != WHOLE_MODEL)[:MOST_LAYERS]
                for run, series in layers[name]
            ]
            for kind, layers in kinds.items()
        }
        lengths = [min(len(series.steps), 300) for maps in chosen.values() for *_, series in maps]
        most = share_of(_HEAT_MAP_COLUMNS, lengths, least=12)
        return [
            Kind(
                kind,
                self._meaning(kind),
                len(kinds[kind]),
                [Figure(name, "", self._shares(s, most), run=run) for name, run, s in maps],
            )
            for kind, maps in chosen.items()
        ]

    def lateness(self, times: TimeByRank) -> list[Figure]:
        ranks = [rank.rank for rank in times.ranks]
        return [
            Figure(phase, "", self._cells("late", times.edges, ranks, np.round(shares * 100)))
            for phase, shares in times.late.items()
        ]

    def _kinds(self, table: str) -> dict[str, dict[str, list[tuple[int, Series]]]]:
        """By kind and name, the runs that have it."""
        tables = [getattr(run, table) for run in self._runs]
        kinds = dict.fromkeys([*_MEANINGS, *(kind for found in tables for kind in found)])
        every = {kind: _by_name(found.get(kind, {}) for found in tables) for kind in kinds}
        return {kind: layers for kind, layers in every.items() if layers}

    def _meaning(self, kind: str) -> str:
        per_rank = any(kind in run.per_rank for run in self._runs)
        words = [_MEANINGS.get(kind, ""), "the largest of the ranks" * per_rank]
        return "; ".join(filter(None, words))

    def _add(self, **spec: Any) -> int:
        self.specs.append(spec)
        return len(self.specs) - 1

    def _lines(self, curves: list[Curve], most: int, **options: Any) -> int:
        packed = []
        for run, steps, values, bad in curves:
            kept = extremes(steps, values, most)
            self.thinned |= len(kept) < len(steps)
            marks = bad[starts_of(columns_of(bad, most // 2))]
            packed.append(
                {
                    "run": run,
                    "steps": self.pack.steps(steps[kept]),
                    "values": self.pack.values(values[kept]),
                    "bad": self.pack.steps(marks),
                }
            )
        return self._add(type="lines", curves=packed, **options)

    def _shares(self, series: Series, most: int) -> int:
        """A cell has the logarithm of its bin's largest share in the column's steps."""
        steps, counts = series
        starts = starts_of(columns_of(steps, most))
        shares = np.maximum.reduceat(np.nan_to_num(counts / counts.sum(1, keepdims=True)), starts)
        levels = np.round(np.log10(np.maximum(shares, 1e-4)) * 16) / 16
        edges = np.append(steps[starts] - 1, steps[-1])
        return self._cells("shares", edges, BIN_CENTRES, levels.T)

    def _cells(self, scale: str, edges: Array, rows: list[Any], cells: Array) -> int:
        packed = {"edges": self.pack.steps(edges), "cells": self.pack.values(cells)}
        return self._add(type=scale, rows=rows, **packed)


def _by_name(tables: Iterable[dict[str, Series]]) -> dict[str, list[tuple[int, Series]]]:
    found: dict[str, list[tuple[int, Series]]] = {}
    for run, table in enumerate(tables):
        for name, series in table.items():
            found.setdefault(name, []).append((run, series))
    return found


def _column(kind: str) -> int:
    return MEAN if kind == "direction" else NORM


def _curve(run: int, series: Series, column: int) -> Curve:
    """The last column of figures and of scalars counts the values that are not finite."""
    steps, values = series
    bad = values[:, -1] > 0
    # A tensor with no finite value has a norm of 0, which would pass for a dip.
    known = np.isfinite(values[:, column]) & ~(bad & (values[:, column] == 0))
    return Curve(run, steps[known], values[known, column], steps[bad])


def _most_points(budget: int, charts: Iterable[Iterable[Curve | Series]]) -> int:
    lengths = [len(curve.steps) for curves in charts for curve in curves]
    return share_of(budget, lengths, least=40)


def _is_norm(kind: str, curves: list[Curve]) -> bool:
    return kind != "direction" and any((curve.values > 0).any() for curve in curves)


def _has_outliers(curves: list[Curve]) -> bool:
    """Whether the largest values would flatten the rest on a linear scale."""
    values = np.concatenate([curve.values for curve in curves])
    return bool(values.size and values.min() > 0 and values.max() > 10 * np.median(values))


def _summary(run: int, series: Series, column: int) -> Summary:
    _, steps, values, bad = _curve(run, series, column)
    latest, positive = series.values[-1], values[values > 0]
    largest = values.max() if values.size else math.nan
    return Summary(
        run,
        latest[column],
        largest,
        int(steps[values.argmax()]) if values.size else None,
        largest / np.median(positive) if positive.size else math.nan,
        latest[ZERO_FRACTION],
        bool(bad.size),
        bool(latest[NOT_FINITE]),
    )


def _oddness(summaries: list[Summary]) -> float:
    return max(math.inf if summary.bad else np.nan_to_num(summary.peak) for summary in summaries)


def _oddest(kind: str, layers: dict[str, list[tuple[int, Series]]]) -> dict[str, list[Summary]]:
    """The summaries of up to MOST_LAYERS layers, in the model's order."""
    every = {
        name: [_summary(run, series, _column(kind)) for run, series in found]
        for name, found in layers.items()
    }
    kept = set(sorted(every, key=lambda name: -_oddness(every[name]))[:MOST_LAYERS])
    return {name: summaries for name, summaries in every.items() if name in kept}
