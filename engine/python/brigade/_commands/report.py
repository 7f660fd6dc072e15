"""Draw what a monitor recorded on one HTML page.

The page needs no other file and no network. Alerts come first, then the loss and the norms, time by
rank, and each layer. Several runs are overlaid. A run may still be going on.
"""

import argparse
import itertools
import sys
from pathlib import Path

from brigade._C import UsageError
from brigade._report.run import read_run

EXAMPLE = """
brigade report runs/a
brigade report runs/a runs/b --output both.html
brigade report runs/a/stats.csv --output a.html
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", type=Path, nargs="+", metavar="DIR", help="a monitor's `out`, or a stats.csv"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="the default is report.html in the first DIR",
    )


def run(arguments: argparse.Namespace) -> None:
    from brigade._report.page import render  # no other command needs the plotting library

    runs = [read_run(path) for path in arguments.paths]
    for one, other in itertools.combinations(runs, 2):
        if one.source.samefile(other.source):
            raise UsageError(f"{one.source} and {other.source} are the same run. Name it once.")
    output = arguments.output or runs[0].folder
    if output.is_dir():
        output /= "report.html"
        if output.exists() and not _is_report(output):
            raise UsageError(f"{output} is not a page of brigade's. Name a file with --output.")
    is_input = output.exists() and any(map(output.samefile, arguments.paths))
    if is_input or output.suffix.lower() == ".csv":
        raise UsageError(f"the page would take the place of {output}. Name an .html file.")
    output.parent.mkdir(parents=True, exist_ok=True)
    pieces = render(runs)
    with output.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(pieces)
    for recorded in runs:
        where = f"{recorded.folder}: " * (len(runs) > 1)
        for note in recorded.notes:
            print(f"brigade report: {where}{note}", file=sys.stderr)
    print(output)


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(4096)
    return not start or b"brigade report</title>" in start
