"""Explains a hang, a crash or a slow job from the ranks' dumps.

Ranks write their dumps under ./brigade-trace/ when a wait grows long or fails. With
BRIGADE_TRACE_DIR set they write them there, and at exit too. With --pid a running job is asked
for them. Dumps may be missing or cut short. Of the last ten attempts, which each have a folder
there, the latest is shown and the others are named.
"""

import argparse
import sys
from pathlib import Path

from brigade import _C
from brigade._trace import request, timeline, timing, verdict
from brigade._trace.attempts import read_job
from brigade._trace.dump import Job, read_dumps

EXAMPLE = """
brigade trace brigade-trace
brigade trace --pid 4711
brigade trace runs/a/trace --timeline /tmp/timeline.json
"""

_MOST_ROWS = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "places",
        nargs="*",
        type=Path,
        metavar="folder",
        default=[Path("brigade-trace")],
        help="or one attempt's folder, or dumps; default: brigade-trace",
    )
    parser.add_argument(
        "--pid", type=int, help="a running rank or launcher, whose job then writes into the folder"
    )
    parser.add_argument(
        "--timeline", type=Path, metavar="FILE", help="default: timeline.json beside the dumps"
    )


def run(arguments: argparse.Namespace) -> None:
    job = _job(arguments.places, arguments.pid)
    tasks = timing.stays(job.dumps)
    parts = [*verdict.paragraphs(job.dumps, timing.stragglers(tasks)), "\n".join(job.notes)]
    parts.append(_table(timing.splits(job.dumps, tasks)))
    text = "\n\n".join(filter(None, parts))
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, errors="backslashreplace").decode(encoding), flush=True)

    path = arguments.timeline or job.dumps[0].path.with_name("timeline.json")
    timeline.write(path, job.dumps, tasks)
    print(f"\nOpen {path} at https://ui.perfetto.dev for the timeline.")


def _job(places: list[Path], pid: int | None) -> Job:
    if len(places) == 1:
        return read_job(places[0]) if pid is None else request.ask(pid, places[0])
    if pid is not None or any(map(Path.is_dir, places)):
        raise _C.UsageError("give one folder, or else any number of dumps and no --pid.")
    return read_dumps(places, places[0].parent)


def _table(splits: list[timing.Split]) -> str:
    worst = sorted(splits, key=lambda split: -split.kept_waiting)[:_MOST_ROWS]
    rows = [
        ("rank", "tasks", "over", "waiting for stragglers", "moving data", "kept others waiting")
    ]
    for split in sorted(worst, key=lambda split: split.rank):
        times = (split.span, split.waiting, split.moving, split.kept_waiting)
        span, waiting, moving, kept = (f"{time:.3f} s" for time in times)
        rows.append((str(split.rank), str(split.tasks), span, waiting, moving, kept))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
    if len(worst) < len(splits):
        lines.append(
            f"These are the {len(worst)} of {len(splits)} ranks that kept others waiting most."
        )
    return "\n".join(lines)
