"""Charts as inline SVG. Steps are gathered into columns, so a long run makes no larger a page."""

import base64
import dataclasses
import math
import struct
import zlib

import numpy as np

from brigade._monitor.records import Array
from brigade._report.run import NOT_FINITE, Series

# From little to much.
PALETTE = ["#f7fbff", "#c6dbef", "#6baed6", "#2171b5", "#08306b"]


@dataclasses.dataclass(frozen=True)
class Axis:
    """The steps that all charts span."""

    first: int
    last: int

    def places(self, steps: Array, width: float) -> Array:
        if self.last == self.first:
            return np.full(len(steps), width / 2)
        return (steps - self.first) / (self.last - self.first) * width

    def columns(self, steps: Array, count: int) -> Array:
        """The index of the first step in each column that has any."""
        return np.unique(self.places(steps, count).astype(int), return_index=True)[1]

    def ticks(self) -> list[int]:
        span = max(self.last - self.first, 1)
        unit = 10 ** max(math.floor(math.log10(span / 5)), 0)
        gap = next(unit * times for times in (1, 2, 5, 10) if unit * times * 6 >= span)
        return list(range(-(-self.first // gap) * gap, self.last + 1, gap))


def number(value: float) -> str:
    return (
        "\u2013" if math.isnan(value) else f"{value:.3g}".replace("e-0", "e-").replace("e+0", "e")
    )


def sparkline(series: Series, column: int, log: bool, axis: Axis) -> str:
    drawing, *_ = _line(series, column, log, axis, 240, 22)
    return f'<svg class="spark" viewBox="-2 -3 244 28" aria-hidden="true">{drawing}</svg>'


def line_chart(series: Series, column: int, log: bool, axis: Axis, alerts: list[int]) -> str:
    width, height = 440, 130
    drawing, low, high = _line(series, column, log, axis, width, height)
    grid = []
    for share in (0, 0.5, 1) if high > low else (0.5,):
        y, level = height * (1 - share), low + share * (high - low)
        label = number(10**level if log else level)
        grid.append(f'<path class="grid" d="M0 {y}H{width}"/>')
        grid.append(f'<text x="-7" y="{y + 4}" text-anchor="end">{label}</text>')
    marks = np.unique(axis.places(np.array(alerts), width).round())
    grid += [f'<path class="alert" d="M{x:.0f} 0V{height}"/>' for x in marks]
    ticks = _step_labels(axis, width, height + 18)
    return f'<svg viewBox="-62 -10 525 165" role="img">{"".join(grid)}{drawing}{ticks}</svg>'


def heat_map(series: Series, axis: Axis) -> str:
    """Steps run across and values up. The colour is the share of elements, on a log scale."""
    width, height = 240, 93
    count = min(len(series.steps), 120)
    starts = axis.columns(series.steps, count)
    counts = np.add.reduceat(series.values, starts)
    with np.errstate(all="ignore"):
        shares = np.nan_to_num(counts / counts.sum(1, keepdims=True))
        levels = np.clip(1 + np.log10(shares) / 4, 0, 1)
    # Each column of pixels shows the nearest step that was recorded.
    steps = series.steps[starts]
    nearest = np.interp(np.linspace(steps[0], steps[-1], count), steps, np.arange(len(steps)))
    pixels = (levels[nearest.round().astype(int)].T[::-1] * 63).round().astype(np.uint8)
    left, right = axis.places(series.steps[[0, -1]], width) if count > 1 else (0, width)
    labels = "".join(
        f'<text x="-5" y="{height / 2 - value * 30 + 4}" text-anchor="end">{value}</text>'
        for value in (1, 0, -1)
    )
    return (
        f'<svg viewBox="-22 -2 280 113" role="img"><image x="{left:.1f}" '
        f'width="{right - left:.1f}" height="{height}" preserveAspectRatio="none" '
        f'href="data:image/png;base64,{_png(pixels)}"/>'
        f"{labels}{_step_labels(axis, width, height + 14, 2)}</svg>"
    )


def _step_labels(axis: Axis, width: int, y: int, every: int = 1) -> str:
    ticks = axis.ticks()[::every]
    return "".join(
        f'<text x="{x:.0f}" y="{y}" text-anchor="middle">{step}</text>'
        for step, x in zip(ticks, axis.places(np.array(ticks), width), strict=True)
    )


def _line(
    series: Series, column: int, log: bool, axis: Axis, width: int, height: int
) -> tuple[str, float, float]:
    """Each column shows its lowest and its highest value, so no spike is averaged away."""
    bad = np.unique(axis.places(series.steps[series.values[:, NOT_FINITE] > 0], width).round())
    marks = "".join(f"M{x:.0f} 0V{height}" for x in bad)
    drawing = f'<path class="bad" d="{marks}"/>' if marks else ""
    with np.errstate(all="ignore"):
        values = np.log10(series.values[:, column]) if log else series.values[:, column]
    shown = np.isfinite(values)
    if not shown.any():
        return drawing, math.nan, math.nan
    steps, values = series.steps[shown], values[shown]
    low, high = float(values.min()), float(values.max())
    if len(steps) > width:
        starts = axis.columns(steps, width // 2)
        extremes = [np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)]
        steps, values = steps[starts].repeat(2), np.stack(extremes, 1).ravel()
    ys = height * (high - values) / (high - low) if high > low else np.full(len(steps), height / 2)
    points = zip(axis.places(steps, width).tolist(), ys.tolist(), strict=True)
    path = " ".join(f"{x:.4g} {y:.1f}" for x, y in points)
    return f'{drawing}<path class="line" d="M{path}h0"/>', low, high


def _png(pixels: Array) -> str:
    """Of indices below 64 into the palette."""

    def chunk(tag: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + tag + data + struct.pack(">I", zlib.crc32(tag + data))

    stops = np.array([list(bytes.fromhex(colour[1:])) for colour in PALETTE])
    levels = np.linspace(0, len(PALETTE) - 1, 64)
    palette = np.stack([np.interp(levels, range(len(PALETTE)), part) for part in stops.T], 1)
    height, width = pixels.shape
    chunks = [
        chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 3, 0, 0, 0)),
        chunk(b"PLTE", palette.astype(np.uint8).tobytes()),
        chunk(b"IDAT", zlib.compress(np.pad(pixels, ((0, 0), (1, 0))).tobytes())),
        chunk(b"IEND", b""),
    ]
    return base64.b64encode(b"\x89PNG\r\n\x1a\n" + b"".join(chunks)).decode()
