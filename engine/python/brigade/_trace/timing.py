"""Splits the time that tasks took into waiting for stragglers and moving data.

The rank that comes last to a task waits for nobody, so the shortest time that any rank spent in it
is the time that the data took. The rest of every other rank's time was waiting. Only durations are
compared, so the hosts' clocks need not agree.
"""

import dataclasses
import statistics
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from brigade._trace.dump import Dump, ranks_in

_PERIODS = 9
_LEAST_SHARE = 0.1
# Nanoseconds that buffers may take to arrive from a punctual sender. No rank's stay shows them.
_TRIP = 10**6


@dataclasses.dataclass(slots=True)
class Stay:
    """One rank's time in one task, from when the task's lane was free. In nanoseconds."""

    rank: int
    task: Any  # an entry of Dump.tasks
    begin: int
    end: int
    moving: int = 0  # the last part of the stay, in which the data moved
    awaited: int | None = None  # the rank that came last to the task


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
            stay, lane = Stay(dump.rank, task, begin, end), lanes[task.lane]
            if lane["carrier"] == "buffers":  # only the receiver records these
                stay.awaited = next((r for r in ranks_in(lane["ranks"]) if r != dump.rank), None)
                stay.moving = min(end - begin, _TRIP)
            found[lane["key"], task.sequence].append(stay)
    for group in found.values():
        completed = [stay for stay in group if stay.task.outcome == "completed"]
        if completed and group[0].awaited is None:
            last = min(completed, key=lambda stay: stay.end - stay.begin)
            for stay in group if len(group) > 1 else ():
                stay.awaited = last.rank
            for stay in completed:
                stay.moving = last.end - last.begin
    return list(found.values())


def splits(dumps: list[Dump], tasks: list[list[Stay]]) -> list[Split]:
    own: dict[int, list[Stay]] = {dump.rank: [] for dump in dumps}
    for stay in (stay for group in tasks for stay in group):
        own[stay.rank].append(stay)
    caused = _caused(tasks)
    result = []
    for rank, mine in own.items():
        busy = _covered((stay.begin, stay.end) for stay in mine)
        moving = _covered((stay.end - stay.moving, stay.end) for stay in mine)
        span = max(s.end for s in mine) - min(s.begin for s in mine) if mine else 0
        times = (span, busy - moving, moving, _longest_wait(caused[rank]))
        result.append(Split(rank, len(mine), *(time / 1e9 for time in times)))
    return result


def stragglers(tasks: list[list[Stay]]) -> dict[int, float]:
    """The ranks that keep the others waiting for a tenth of the time or more, with that share.

    It is the median over several periods, so that neither the start nor a checkpoint counts, and
    less what the ranks cause each other by jitter.
    """
    spans: dict[int, tuple[int, int]] = {}
    for stay in (stay for group in tasks for stay in group):
        begin, end = spans.get(stay.rank, (stay.begin, stay.end))
        spans[stay.rank] = min(begin, stay.begin), max(end, stay.end)
    shares = dict.fromkeys(spans, 0.0)
    for rank, waits in _caused(tasks).items():
        periods = [0.0] * _PERIODS
        for waiter, intervals in waits.items():
            begin, end = spans[waiter]
            length = (end - begin) // _PERIODS + 1
            inside = defaultdict(list)
            for start, stop in intervals:  # a long wait counts in one period alone
                inside[(stop - begin) // length].append((start, stop))
            for period, some in inside.items():
                periods[period] = max(periods[period], min(_covered(some) / length, 1))
        shares[rank] = statistics.median(periods)
    jitter = sorted(shares.values())[(len(shares) - 1) // 4] if shares else 0
    return {r: share for r, share in shares.items() if share - jitter >= max(_LEAST_SHARE, jitter)}


def _caused(tasks: list[list[Stay]]) -> dict[int, dict[int, list[tuple[int, int]]]]:
    """For each rank, when each other rank was waiting for it."""
    caused: dict[int, dict[int, list[tuple[int, int]]]] = defaultdict(lambda: defaultdict(list))
    for stay in (stay for group in tasks for stay in group):
        if stay.awaited is not None and stay.awaited != stay.rank:
            caused[stay.awaited][stay.rank].append((stay.begin, stay.end - stay.moving))
    return caused


def _longest_wait(waits: dict[int, list[tuple[int, int]]]) -> int:
    return max(map(_covered, waits.values()), default=0)


def _covered(intervals: Iterable[tuple[int, int]]) -> int:
    total = reached = 0
    for begin, end in sorted(intervals):
        total += max(end - max(begin, reached), 0)
        reached = max(reached, end)
    return total
