"""Reads dumps, whole or cut short. docs/hangs.md describes the format."""

import codecs
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from brigade import _C

_FORMAT = "brigade-trace"
_VERSION = 1


@dataclasses.dataclass(frozen=True, slots=True)
class Task:
    """Times are nanoseconds by the rank's own clock, and zero means never."""

    lane: int
    sequence: int
    operation: str
    count: int
    detail: str
    bucket: int
    step: int
    queued: int
    started: int
    ended: int
    outcome: str


@dataclasses.dataclass(frozen=True)
class Stacks:
    stacks: str
    occasion: str
    time: int


@dataclasses.dataclass
class Dump:
    path: Path
    state: dict[str, Any]  # as engine/trace/state.h has it
    stacks: list[Stacks] = dataclasses.field(default_factory=list)
    tasks: list[Task] = dataclasses.field(default_factory=list)
    whole: bool = False

    @property
    def rank(self) -> int:
        return self.state["rank"]

    @property
    def time(self) -> int:
        return self.state["time"]

    @property
    def lanes(self) -> dict[int, dict[str, Any]]:
        return {lane["id"]: lane for lane in self.state["lanes"]}


@dataclasses.dataclass
class Job:
    dumps: list[Dump]  # in rank order
    notes: list[str]  # on what was damaged, missing or left out


class _Unusable(Exception):
    """The file tells nothing about its rank."""


def read_job(folder: Path) -> Job:
    """The latest job's dumps in a folder, or the one dump that it names."""
    paths = [folder] if folder.is_file() else sorted(filter(_may_be_dump, folder.iterdir()))
    dumps, notes = [], []
    for path in paths:
        try:
            dumps.append(_read(path))
        except _Unusable as error:
            notes.append(f"{path.name} was left out: {error}.")
        except OSError as error:
            notes.append(f"{path.name} was left out: {error.strerror}.")
    if not dumps:
        hint = "Ranks write them when they hang or fail, and at exit if BRIGADE_TRACE_DIR is set."
        raise _C.UsageError(" ".join([f"{folder} has no dump to read.", *(notes[:3] or [hint])]))

    kept = _latest_job(dumps)
    if len(kept) < len(dumps):
        used = {dump.path for dump in kept}
        names = [dump.path.name for dump in dumps if dump.path not in used]
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        notes.append(f"Left out, as from an earlier run: {', '.join(names[:3])}{more}.")
    if damaged := [dump.rank for dump in kept if not dump.whole]:
        notes.append(f"The dump of {_C.describe_ranks(damaged)} is cut short or damaged.")
    runs = {tuple(run) for dump in kept for run in dump.state["peers"]}
    if missing := sorted(set(ranks_in(runs)) - {dump.rank for dump in kept}):
        notes.append(f"There is no dump of {_C.describe_ranks(missing)}.")
    return Job(kept, notes)


def ranks_in(runs: Any) -> Iterator[int]:
    for first, count, stride in runs:
        yield from (first + i * stride for i in range(count))


def _may_be_dump(path: Path) -> bool:
    return path.suffix.lower() == ".jsonl" and not path.name.startswith(".")


def _latest_job(dumps: list[Dump]) -> list[Dump]:
    """Ranks of one job share a circle, directly or by way of other ranks."""
    dumps = sorted(dumps, key=lambda dump: dump.time)
    members: dict[str, list[Dump]] = {}
    for dump in dumps:
        for circle in dump.state["circles"]:
            members.setdefault(circle, []).append(dump)
    found = {dumps[-1].path}
    queue = [dumps[-1]]
    while queue:
        for circle in queue.pop().state["circles"]:
            fresh = [dump for dump in members.pop(circle, []) if dump.path not in found]
            found.update(dump.path for dump in fresh)
            queue += fresh
    by_rank = {dump.rank: dump for dump in dumps if dump.path in found}
    return [by_rank[rank] for rank in sorted(by_rank)]


def _read(path: Path) -> Dump:
    entries = list(_entries(path))
    head = next((entry for entry in entries if entry.get("format") == _FORMAT), None)
    if head is None:
        raise _Unusable("it is not a brigade dump" if path.stat().st_size else "it is empty")
    if head.get("version") != _VERSION:
        raise _Unusable(
            f"its format is version {head.get('version')}, and this brigade reads version "
            f"{_VERSION}. Use the brigade that wrote it"
        )
    entries = entries[entries.index(head) + 1 :]
    state = next((entry["state"] for entry in entries if "state" in entry), None)
    if state is None:
        raise _Unusable("it is cut short before the rank's state")
    try:
        _C.check_state(json.dumps(state))
    except _C.UsageError as error:
        raise _Unusable(f"the rank's state is damaged ({error})") from error

    dump = Dump(path, state, whole=any("end" in entry for entry in entries))
    lanes = dump.lanes
    for entry in entries:
        try:
            if "stacks" in entry:
                dump.stacks.append(_typed(Stacks, entry))
            elif "state" not in entry and "end" not in entry:
                task = _typed(Task, entry)
                if task.lane in lanes:  # a rank remembers only its last few closed lanes
                    dump.tasks.append(task)
        except (KeyError, TypeError):
            dump.whole = False
    return dump


def _typed(kind: Any, entry: dict[str, Any]) -> Any:
    types = kind.__annotations__
    values = [entry[name] for name in types]
    if list(map(type, values)) != list(types.values()):
        raise TypeError(kind)
    return kind(*values)


def _entries(path: Path) -> Iterator[dict[str, Any]]:
    """The file's objects, with an empty one for each line that is damaged."""
    data = path.read_bytes()
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    for line in filter(str.strip, text.replace("\r", "\n").split("\n")):
        try:
            entry = json.loads(line)
        except (ValueError, RecursionError):
            entry = None
        yield entry if isinstance(entry, dict) else {}
