"""The names and columns of a run's files, which engine/monitor/folder.h writes."""

import re

from brigade import _C

STATS = "stats.csv"
HISTOGRAMS = "histograms.csv"
ALERTS = "alerts.csv"
SCALARS = "scalars.csv"
TIMINGS = "timings.csv"

COLUMNS = {f"{stem}.csv": header.split(",") for stem, header in _C.TABLE_HEADERS.items()}
BIN_CENTRES = [(index - _C.HISTOGRAM_BINS // 2) / 10 for index in range(_C.HISTOGRAM_BINS)]
STEP_LIMIT = _C.STEP_LIMIT


def cell(text: str) -> str:
    return _C.text_cell(text.encode(errors="backslashreplace"))


def text_of(cell: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from taking the text for a formula."""
    return cell[1:] if re.match(r"'(['\s]*[-=+@]|'*[\t\r])", cell) else cell
