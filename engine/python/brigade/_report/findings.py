"""What a run's whole-model figures mean, in sentences."""

import math
from typing import NamedTuple

import numpy as np

from brigade._monitor.records import WHOLE_MODEL, Array
from brigade._report.run import NORM, Run, Series

# A step's change of the weights, over their norm.
USUAL_CHANGE = 1e-3
HIGH_CHANGE = 3e-2

_LEAST_RECORDS = 5
_STRETCH = 20  # records; a sound run's first few steps may be over HIGH_CHANGE


class Finding(NamedTuple):
    text: str
    trouble: bool = False


def findings_of(run: Run) -> list[Finding]:
    findings = []
    if change := _whole_model(run, "delta_ratio"):
        findings.append(_learning_rate(change))
    if noise := _whole_model(run, "noise_scale"):
        findings.append(_noise_scale(noise, len(run.timings)))
    return findings


def number(value: float) -> str:
    if math.isnan(value):
        return "\u2013"
    return f"{value:.3g}".replace("e-0", "e-").replace("e+0", "e")


def longest_stretch(flags: Array) -> slice:
    """The longest slice of flags that are all true. It is empty if no flag is true."""
    starts, stops = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).T
    if not starts.size:
        return slice(0, 0)
    longest = np.argmax(stops - starts)
    return slice(starts[longest], stops[longest])


def _whole_model(run: Run, kind: str) -> Series | None:
    if (series := run.figures.get(kind, {}).get(WHOLE_MODEL)) is None:
        return None
    finite = np.isfinite(series.values[:, NORM])
    enough = finite.sum() >= _LEAST_RECORDS
    return Series(series.steps[finite], series.values[finite, NORM]) if enough else None


def _learning_rate(change: Series) -> Finding:
    steps, values = change
    width = min(max(_STRETCH, len(steps) // 200), len(steps))
    counts = np.cumsum([0, *(values > HIGH_CHANGE)])
    high = longest_stretch(counts[width:] - counts[:-width] > width / 2)  # of windows
    if high.start == high.stop:
        return Finding(
            f"A step changes the weights by {number(np.median(values))} of their norm. "
            f"About {USUAL_CHANGE} is usual."
        )
    rows = np.arange(high.start, high.stop + width - 1)
    rows = rows[values[rows] > HIGH_CHANGE]
    return Finding(
        f"The learning rate looks too high: from step {steps[rows[0]]:,} to {steps[rows[-1]]:,}, "
        f"a step changes the weights by {number(np.median(values[rows]))} of their norm. About "
        f"{USUAL_CHANGE} is usual, and it should not stay over {HIGH_CHANGE}.",
        trouble=True,
    )


def _noise_scale(noise: Series, ranks: int) -> Finding:
    scale = float(np.median(noise.values[-max(len(noise.values) // 10, _LEAST_RECORDS) :]))
    meaning = "a second rank adds little to what a step learns"
    if scale >= 2:
        meaning = f"up to about {float(f'{scale:.2g}'):,.0f} ranks help nearly in proportion"
    return Finding(
        f"The gradient noise scale ends near {number(scale)} times a rank's batch, so {meaning}."
        + f" This run has {ranks:,}." * (ranks > 0)
    )
