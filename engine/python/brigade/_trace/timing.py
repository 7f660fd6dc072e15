"""Splits the time that tasks took into waiting for stragglers and moving data.

The rank that comes last to a task waits for nobody, so the shortest time that any rank spent in it
is the time that the data took. The rest of every other rank's time was waiting. Only durations are
compared, so the hosts' clocks need not agree.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable

from brigade._trace.dump import Dump, OpRecord


@dataclasses.dataclass(slots=True)
class Stay:
    """One rank's time in one task, from when its lane was free for it. In nanoseconds."""

    rank: int
    task: OpRecord
    begin: int
    end: int
    moving: int = 0  # the last part of that
    last: bool = False  # whether the others waited for this rank


@dataclasses.dataclass(frozen=True)
class Split:
    """One rank's totals. Times are seconds, and tasks that overlap count once."""

    rank: int
    tasks: int
    span: float
    waiting: float
    moving: float
    kept_waiting: float  # how long others waited in the tasks that this rank came last to


def stays(dumps: list[Dump]) -> list[list[Stay]]:
    """For each task, the stays of the ranks that recorded it."""
    found: dict[tuple[str, int], list[Stay]] = defaultdict(list)
    for dump in dumps:
        lanes = dump.lanes
        free: dict[int, int] = defaultdict(int)
        for task in sorted(dump.tasks, key=lambda task: (task.lane, task.sequence)):
            end = task.ended or dump.time
            begin = min(max(task.started or task.queued, free[task.lane]), end)
            free[task.lane] = max(free[task.lane], end)
            found[lanes[task.lane]["key"], task.sequence].append(Stay(dump.rank, task, begin, end))
    for group in found.values():
        completed = [stay for stay in group if stay.task.outcome == "completed"]
        if completed:
            last = min(completed, key=lambda stay: stay.end - stay.begin)
            last.last = len(group) > 1
            for stay in completed:
                stay.moving = last.end - last.begin
    return list(found.values())


def splits(dumps: list[Dump], tasks: list[list[Stay]]) -> list[Split]:
    own: dict[int, list[Stay]] = {dump.rank: [] for dump in dumps}
    caused: dict[int, int] = defaultdict(int)
    for group in tasks:
        for stay in group:
            own[stay.rank].append(stay)
            if stay.last:
                caused[stay.rank] += max(other.end - other.begin for other in group) - stay.moving
    result = []
    for rank, mine in own.items():
        busy = _covered((stay.begin, stay.end) for stay in mine)
        moving = _covered((stay.end - stay.moving, stay.end) for stay in mine)
        span = max(s.end for s in mine) - min(s.begin for s in mine) if mine else 0
        times = (span, busy - moving, moving, caused[rank])
        result.append(Split(rank, len(mine), *(time / 1e9 for time in times)))
    return result


def _covered(intervals: Iterable[tuple[int, int]]) -> int:
    total = reached = 0
    for begin, end in sorted(intervals):
        total += max(end - max(begin, reached), 0)
        reached = max(reached, end)
    return total
