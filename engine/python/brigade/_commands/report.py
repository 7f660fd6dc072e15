"""Draw what a monitor recorded on one HTML page.

The page needs no other file and no network. Alerts come first, then norms over time, and then
heat maps of Adam's updates. The run may still be going on.
"""

import argparse
import sys
from pathlib import Path

from brigade._C import UsageError
from brigade._report.page import render
from brigade._report.run import read_run

EXAMPLE = """
brigade report runs/a
brigade report runs/a/stats.csv --output a.html
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", type=Path, metavar="DIR", help="the monitor's `out`, or a stats.csv"
    )
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="the default is report.html in DIR"
    )


def run(arguments: argparse.Namespace) -> None:
    recorded = read_run(arguments.path)
    output = arguments.output or recorded.folder
    output = output / "report.html" if output.is_dir() else output
    if output.suffix.lower() == ".csv" or (output.exists() and output.samefile(arguments.path)):
        raise UsageError(f"the page would take the place of {output}. Name an .html file.")
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(render(recorded), "utf-8", "backslashreplace")
    for note in recorded.notes:
        print(f"brigade report: {note}", file=sys.stderr)
    print(output)
