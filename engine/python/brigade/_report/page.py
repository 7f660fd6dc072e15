"""The report's HTML."""

import math
from html import escape
from importlib import resources

import numpy as np

from brigade._monitor.records import HISTOGRAM_KINDS, KINDS, WHOLE_MODEL
from brigade._report import charts
from brigade._report.charts import Axis, number
from brigade._report.run import MEAN, NORM, NOT_FINITE, ZERO_FRACTION, Notice, Run, Series

_MOST_ALERTS = 200
_MOST_LAYERS = 1000

_MEANINGS = {
    "grad": "the averaged gradient, before clipping",
    "local_grad": "each rank's own gradient",
    "param": "the parameter, after the update",
    "exp_avg": "Adam's first moment",
    "exp_avg_sq": "Adam's second moment",
    "update": "m\u0302 / (\u221av\u0302 + \u03b5)",
    "ratio": "m\u0302 / \u221av\u0302",
    "direction": "the share of elements where gradient and momentum agree in sign",
    "activation": "the module's output",
    "activation_grad": "the gradient of the module's output",
}

_FILTER = """<script>
document.querySelector("input").addEventListener("input", (event) => {
  const wanted = event.target.value.trim().toLowerCase();
  for (const layer of document.querySelectorAll(".layer"))
    layer.hidden = !layer.querySelector(".name").textContent.toLowerCase().includes(wanted);
});
</script>"""


def render(run: Run) -> str:
    every = [
        s for kinds in (run.figures, run.histograms) for k in kinds.values() for s in k.values()
    ]
    first = min((int(series.steps[0]) for series in every), default=0)
    axis = Axis(first, max((int(series.steps[-1]) for series in every), default=0))
    kinds = sorted(run.figures, key=lambda k: KINDS.index(k) if k in KINDS else len(KINDS))
    name = escape(run.folder.absolute().name)
    summary = f"Steps {axis.first:,} to {axis.last:,}, {run.rows:,} records."
    body = [
        f"<h1>{name}</h1><p>{summary if run.rows else 'No step has been recorded yet.'}</p>",
        *(f"<p>{escape(note)}</p>" for note in run.notes),
        _alerts(run.alerts),
    ]
    if run.rows:
        body += [
            _whole_model(run, kinds, axis),
            '<h2>Norms by layer</h2><input type="search" aria-label="Filter layers by name" '
            'placeholder="Filter layers by name"><p>Each line has a scale of its own. Red marks '
            "a step with a NaN or an infinity. Peak is the largest value over the median.</p>",
            *(_layers(run, kind, axis, kind == kinds[0]) for kind in kinds),
            _heat_maps(run, axis),
            _FILTER,
        ]
    style = resources.files(__package__).joinpath("page.css").read_text("utf-8")
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{name}: brigade report</title><style>{style}</style></head>\n<body>"
        + "\n".join(body)
        + "</body></html>\n"
    )


def _alerts(alerts: list[Notice]) -> str:
    if not alerts:
        return '<h2>Alerts</h2><p class="calm">None.</p>'
    shown = sorted(alerts, key=lambda alert: alert.kind != "nonfinite")[:_MOST_ALERTS]
    rows = "".join(
        f'<tr><td class="n">{step:,}</td><td>'
        + ('<b class="red">not finite</b>' if kind == "nonfinite" else f"<b>{escape(kind)}</b>")
        + f"</td><td>{escape(message)}</td></tr>\n"
        for step, kind, message in shown
    )
    rest = len(alerts) - len(shown)
    return (
        f'<h2>Alerts</h2><div class="alerts"><table><tr><th class="n">step</th><th>kind</th>'
        f"<th>what happened</th></tr>{rows}</table></div>"
        + (f"<p>{rest:,} more are in alerts.csv.</p>" if rest else "")
    )


def _figure_of(kind: str) -> tuple[str, int, bool]:
    """What is drawn, its column, and whether on a log scale."""
    return ("mean", MEAN, False) if kind == "direction" else ("norm", NORM, True)


def _title(run: Run, kind: str) -> str:
    words = [_MEANINGS.get(kind, ""), "the largest of the ranks" if kind in run.per_rank else ""]
    return f"<b>{escape(kind)}</b> <span>{'; '.join(filter(None, words))}</span>"


def _whole_model(run: Run, kinds: list[str], axis: Axis) -> str:
    steps = [alert.step for alert in run.alerts if axis.first <= alert.step <= axis.last]
    figures = [
        f"<figure><figcaption>{_title(run, kind)}</figcaption>"
        f"{charts.line_chart(run.figures[kind][WHOLE_MODEL], *_figure_of(kind)[1:], axis, steps)}"
        "</figure>"
        for kind in kinds
        if WHOLE_MODEL in run.figures[kind]
    ]
    if not figures:
        return ""
    return (
        "<h2>The whole model</h2><p>By step. Norms have a log scale, and dashes mark alerts.</p>"
        f'<div class="wide">{"".join(figures)}</div>'
    )


def _layers(run: Run, kind: str, axis: Axis, opened: bool) -> str:
    figure, column, log = _figure_of(kind)
    layers = {name: series for name, series in run.figures[kind].items() if name != WHOLE_MODEL}
    peaks = {name: _peak(series, column) for name, series in layers.items()}
    note = ""
    if len(layers) > _MOST_LAYERS:
        note = f"<p>The {_MOST_LAYERS:,} of {len(layers):,} layers with the highest peaks.</p>"
        odd = sorted(layers, key=lambda n: (layers[n].values[:, NOT_FINITE].any(), peaks[n][1]))
        kept = set(odd[-_MOST_LAYERS:])
        layers = {name: series for name, series in layers.items() if name in kept}
    rows = []
    for name, series in layers.items():
        (largest, peak), last = peaks[name], series.values[-1]
        zeros = "\u2013" if math.isnan(last[ZERO_FRACTION]) else f"{last[ZERO_FRACTION]:.1%}"
        latest = '<b class="red">not finite</b>' if last[NOT_FINITE] else number(last[column])
        rows.append(
            f'<tr class="layer"><td class="name">{escape(name)}</td>'
            f"<td>{charts.sparkline(series, column, log, axis)}</td>"
            f'<td class="n">{latest}</td><td class="n">{number(largest)}</td>'
            f'<td class="n{" red" * (peak >= 10)}">{number(peak or math.nan)}</td>'
            f'<td class="n">{zeros}</td></tr>\n'
        )
    heads = "".join(
        f'<th class="n">{h}</th>' for h in (f"last {figure}", "largest", "peak", "zeros")
    )
    return (
        f'<details{" open" * opened}><summary>{_title(run, kind)}</summary>{note}<div class="rows">'
        f"<table><tr><th>layer</th><th>steps {axis.first:,} to {axis.last:,}</th>{heads}</tr>"
        f"{''.join(rows)}</table></div></details>"
    )


def _peak(series: Series, column: int) -> tuple[float, float]:
    """The largest value, and that over the median of those above zero. 0 stands for none."""
    values = series.values[:, column]
    values = values[np.isfinite(values)]
    positive = values[values > 0]
    largest = float(values.max()) if values.size else math.nan
    return largest, largest / float(np.median(positive)) if positive.size else 0


def _heat_maps(run: Run, axis: Axis) -> str:
    heading = "<h2>Updates</h2>"
    if not run.histograms:
        if run.figures.keys() & set(HISTOGRAM_KINDS):
            return heading + "<p>The heat maps need the run's histograms.csv, beside stats.csv.</p>"
        return heading + '<p>For heat maps, add "update" and "ratio" to the monitor\'s watch.</p>'
    parts = [
        f"{heading}<p>How the elements' values (up) are spread at each step (across). The top and "
        'bottom rows hold all beyond \u00b11.45.<br>Share of elements: 0.01% <i style="background:'
        f'linear-gradient(90deg,{",".join(charts.PALETTE)})"></i> 100%</p>'
    ]
    for kind, layers in run.histograms.items():
        names = sorted(layers, key=lambda name: name != WHOLE_MODEL)
        figures = "".join(
            f'<figure class="layer"><figcaption class="name">{escape(name)}</figcaption>'
            f"{charts.heat_map(layers[name], axis)}</figure>\n"
            for name in names[:_MOST_LAYERS]
        )
        note = f"<p>The first {_MOST_LAYERS:,} of {len(names):,}.</p>" * (len(names) > _MOST_LAYERS)
        parts.append(
            f"<details open><summary>{_title(run, kind)}</summary>{note}"
            f'<div class="small">{figures}</div></details>'
        )
    return "\n".join(parts)
