"""Fills page.html with the runs, the scripts and the plotting library."""

import itertools
import os
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np
from plotly.offline import get_plotlyjs

from brigade._monitor.records import HISTOGRAM_KINDS, Array
from brigade._report.charts import MOST_LAYERS, Charts
from brigade._report.findings import findings_of, number
from brigade._report.ranks import time_by_rank
from brigade._report.run import Notice, Run

_MOST_ALERTS = 200  # of each run, in the table
_GRAVEST = {"death": 0, "error": 0, "unfinished": 0, "hang": 1, "nonfinite": 2, "straggler": 3}
# Red is kept for alerts.
_COLOURS = ["#2b7bc4", "#ee8a1c", "#2e9e62", "#9467bd", "#17a9bd", "#a0714f", "#dd6fb5", "#8a9099"]
_DASHES = ["solid", "dash", "dot"]


class Legend(NamedTuple):
    label: str
    colour: str
    dash: str


def render(runs: list[Run]) -> Iterator[str]:
    """The page, in pieces."""
    styles = itertools.cycle(itertools.product(_DASHES, _COLOURS))
    legends = [
        Legend(label, colour, dash)
        for label, (dash, colour) in zip(_labels(runs), styles, strict=False)
    ]
    spans = [run.span() for run in runs]
    ends = [step for span in spans for step in span or ()]
    alerts = [(index, alert) for index, run in enumerate(runs) for alert in _gravest(run.alerts)]
    charts = Charts(runs)
    with np.errstate(all="ignore"):
        times = {index: time_by_rank(run) for index, run in enumerate(runs) if run.timings}
        findings = [
            (index, finding)
            for index, run in enumerate(runs)
            for finding in [*findings_of(run), *(times[index].findings if index in times else [])]
        ]
        sections = {
            "overview": charts.overview(),
            "times": [(index, found, charts.lateness(found)) for index, found in times.items()],
            "layers": charts.layers(),
            "heat_maps": charts.heat_maps(),
        }
    data = {
        "span": [min(ends, default=0), max(ends, default=0)],
        "runs": [
            legend._asdict() | {"alerts": charts.pack.steps(_steps_of(run.alerts))}
            for legend, run in zip(legends, runs, strict=True)
        ],
        "charts": charts.specs,
    }
    return _template().generate(
        runs=runs,
        legends=legends,
        spans=spans,
        alerts=alerts,
        more_alerts=sum(len(run.alerts) for run in runs) - len(alerts),
        findings=sorted(findings, key=lambda pair: not pair[1].trouble),
        lacks_histograms=any(run.figures.keys() & set(HISTOGRAM_KINDS) for run in runs),
        thinned=charts.thinned,
        most_layers=MOST_LAYERS,
        data=data,
        numbers=charts.pack.text(),
        library=get_plotlyjs(),
        source=_source,
        **sections,
    )


def _labels(runs: list[Run]) -> list[str]:
    """The paths without the folder that they are all in."""
    paths = [Path(os.path.abspath(run.source)) for run in runs]
    common = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(common)) for path in paths]


def _gravest(alerts: list[Notice]) -> list[Notice]:
    return sorted(alerts, key=lambda alert: _GRAVEST.get(alert.kind, len(_GRAVEST)))[:_MOST_ALERTS]


def _steps_of(alerts: list[Notice]) -> Array:
    return np.unique([alert.step for alert in alerts])


def _source(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(number=number, whole="{:,}".format, ms="{:,.1f}".format)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.from_string(_source("page.html"))
