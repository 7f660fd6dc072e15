"""The tasks in Chrome's trace event format, which Perfetto opens."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from brigade import _C
from brigade._trace.dump import Dump, ranks_in
from brigade._trace.timing import Stay


def write(path: Path, dumps: list[Dump], tasks: list[list[Stay]]) -> None:
    """Each rank is a process, and each of its lanes a thread."""
    with path.open("w", encoding="utf-8") as file:
        file.write('{"displayTimeUnit": "ms", "traceEvents": [')
        for index, event in enumerate(_events(dumps, tasks)):
            file.write((",\n" if index else "\n") + json.dumps(event))
        file.write("\n]}\n")


def _events(dumps: list[Dump], tasks: list[list[Stay]]) -> Iterator[dict[str, Any]]:
    # Viewers keep pid and tid 0 for the kernel.
    def place(rank: int, lane: int) -> dict[str, int]:
        return {"pid": rank + 1, "tid": lane + 1}

    for dump in dumps:
        name = f"rank {dump.rank} ({dump.state['host']})"
        yield {"ph": "M", "name": "process_name", "pid": dump.rank + 1, "args": {"name": name}}
        for number, lane in dump.lanes.items():
            name = f"{lane['group']} on {lane['carrier']}"
            if lane["pair"]:
                name += f", {_C.describe_ranks(list(ranks_in(lane['ranks'])))}"
            yield {
                "ph": "M",
                "name": "thread_name",
                **place(dump.rank, number),
                "args": {"name": name},
            }

    origin = min((stay.begin for group in tasks for stay in group), default=0)
    for group in tasks:
        last = "a peer" if group[0].awaited is None else f"rank {group[0].awaited}"
        for stay in group:
            task = stay.task
            start = {"ph": "X", **place(stay.rank, task.lane), "ts": (stay.begin - origin) / 1e3}
            shown = ("sequence", "count", "detail", "step", "outcome")
            yield {
                **start,
                "name": task.operation if task.bucket < 0 else f"bucket {task.bucket}",
                "dur": (stay.end - stay.begin) / 1e3,
                "args": {name: getattr(task, name) for name in shown},
            }
            if (waiting := stay.end - stay.begin - stay.moving) > 0:
                yield {**start, "name": f"waiting for {last}", "dur": waiting / 1e3}
