"""Time by rank: where a step's time goes, and which ranks are late, in what, and when."""

import dataclasses
from typing import NamedTuple

import numpy as np

from brigade._monitor.records import Array
from brigade._report.arrays import columns_of, starts_of
from brigade._report.findings import Finding, longest_stretch
from brigade._report.run import BACKWARD, BEFORE, STEP, TIMES, Run, Series

PHASES = {BEFORE: "before backward", BACKWARD: "in backward"}

_MOST_RANKS = 32
_MOST_COLUMNS = 400
_MOST_FINDINGS = 3
# A rank is called late if it is so by this share of the step, for this many columns in a row.
_LATE = 0.1
_LEAST_COLUMNS = 3


class Delay(NamedTuple):
    phase: str
    ms: float
    share: float
    first: int
    last: int

    def __str__(self) -> str:
        return (
            f"{self.phase} by {self.ms:,.1f} ms, {self.share:.0%} of the step, "
            f"in steps {self.first:,} to {self.last:,}"
        )


class Rank(NamedTuple):
    rank: int
    host: str
    means: Array  # of TIMES
    delays: list[Delay]


@dataclasses.dataclass
class TimeByRank:
    count: int
    ranks: list[Rank]  # all, or else the latest
    edges: Array  # column i has the steps after edges[i], up to edges[i + 1]
    late: dict[str, Array]  # by phase, the share of the step for each of `ranks` and each column
    findings: list[Finding]


def time_by_rank(run: Run) -> TimeByRank:
    numbers = sorted(run.timings)
    every = [run.timings[rank] for rank in numbers]
    edges = _edges(every, first=(run.span() or (1, 1))[0])
    # By rank, column and time. A peak shows a short delay too, which a mean would not.
    peaks, means = np.stack([_in_columns(series, edges) for series in every], axis=1)
    late_peaks, late_means = peaks - _usual(peaks), means - _usual(means)
    shares = np.clip(late_peaks / peaks[..., [STEP]], 0, 1)[..., list(PHASES)]

    ranks = [
        Rank(rank, run.hosts[rank], _mean(series, edges[0]), _delays(late, mean[:, STEP], edges))
        for rank, series, late, mean in zip(numbers, every, late_means, means, strict=True)
    ]
    lost = [sum(d.ms * (d.last - d.first + 1) for d in rank.delays) for rank in ranks]
    latest = np.lexsort((np.nansum(shares**2, axis=(1, 2)), lost))[::-1]
    shown = np.sort(latest[:_MOST_RANKS])
    return TimeByRank(
        len(ranks),
        [ranks[index] for index in shown],
        edges,
        {phase: shares[shown, :, index] for index, phase in enumerate(PHASES.values())},
        _findings([ranks[index] for index in latest]),
    )


def _edges(every: list[Series], first: int) -> Array:
    steps = np.unique(np.concatenate([series.steps for series in every]))
    ends = np.roll(steps[starts_of(columns_of(steps, _MOST_COLUMNS)) - 1], -1)
    return np.append(first - 1, ends)


def _mean(series: Series, before: int) -> Array:
    """A row stands for the steps since the previous one."""
    return np.average(series.values, axis=0, weights=np.diff(series.steps, prepend=before))


def _in_columns(series: Series, edges: Array) -> Array:
    """Each column's peaks and its means, or NaN where the rank has no row."""
    columns = np.searchsorted(edges, series.steps) - 1
    starts = starts_of(columns)
    weights = np.diff(series.steps, prepend=edges[0])[:, None]
    table = np.full((2, len(edges) - 1, len(TIMES)), np.nan, np.float32)
    table[:, columns[starts]] = (
        np.maximum.reduceat(series.values, starts),
        np.add.reduceat(series.values * weights, starts) / np.add.reduceat(weights, starts),
    )
    return table


def _usual(times: Array) -> Array:
    """The median of the ranks. Of two ranks it is the faster one's time."""
    return np.nanquantile(times, 0.5, axis=0, method="lower")


def _delays(late: Array, step: Array, edges: Array) -> list[Delay]:
    """In each phase, the rank's longest stretch of being late."""
    delays = []
    for time, phase in PHASES.items():
        stretch = longest_stretch(late[:, time] > _LATE * step)
        if stretch.stop - stretch.start >= _LEAST_COLUMNS:
            ms, whole = np.median(late[stretch, time]), np.median(step[stretch])
            first, last = int(edges[stretch.start]) + 1, int(edges[stretch.stop])
            delays.append(Delay(phase, float(ms), float(ms / whole), first, last))
    return delays


def _findings(ranks: list[Rank]) -> list[Finding]:
    late = [rank for rank in ranks if rank.delays]
    findings = [
        Finding(
            f"Rank {rank}{f' on {host}' * bool(host)} is late {', and '.join(map(str, delays))}.",
            trouble=True,
        )
        for rank, host, _, delays in late[:_MOST_FINDINGS]
    ]
    if rest := late[_MOST_FINDINGS:]:
        numbers = ", ".join(map(str, sorted(rank.rank for rank in rest[:_MOST_RANKS])))
        more = f" and {len(rest) - _MOST_RANKS:,} more" * (len(rest) > _MOST_RANKS)
        findings.append(Finding(f"Other late ranks: {numbers}{more}.", trouble=True))
    return findings
