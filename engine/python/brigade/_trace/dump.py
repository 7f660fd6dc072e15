"""Reads dumps, whole or cut short. docs/reference/hangs.md describes the format."""

import dataclasses
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from brigade import _C, _files
from brigade._trace import schema

_VERSION = schema.DUMP["version"]
_DAMAGE = None  # a key that no JSON has

# A rank writes at most 4,103 lines, in about 1 MiB.
_MOST_MIB = 256
_MOST_LINES = 1 << 16
# A few bytes can stand for a million ranks, and the diagnosis visits each.
_MOST_MEMBERS = 1 << 23
_MOST_NAMED = 200  # characters

# Their fields are those of engine/trace/state.h, which says what each means.
_OpRecord = dataclasses.make_dataclass("OpRecord", schema.DUMP["task"], frozen=True, slots=True)
_Stacks = dataclasses.make_dataclass("Stacks", schema.DUMP["stacks"], frozen=True)


@dataclasses.dataclass
class Dump:
    path: Path
    state: dict[str, Any]  # as engine/trace/state.h has it
    stacks: list[Any] = dataclasses.field(default_factory=list)
    tasks: list[Any] = dataclasses.field(default_factory=list)
    whole: bool = False
    damage: str = ""  # of the first entry that could not be used

    @property
    def rank(self) -> int:
        return self.state["rank"]

    @property
    def time(self) -> int:
        return self.state["time"]

    @property
    def was_requested(self) -> bool:
        return self.state["inquiry"].startswith("dump ")

    @property
    def lanes(self) -> dict[int, dict[str, Any]]:
        return {lane["id"]: lane for lane in self.state["lanes"]}


@dataclasses.dataclass
class Job:
    dumps: list[Dump]  # in rank order
    notes: list[str]  # on what was damaged, missing or left out


class _Unusable(Exception):
    """The file tells nothing about its rank."""


def read_dumps(paths: list[Path], folder: Path) -> Job:
    """The latest job among these files. Errors speak of `folder`."""
    dumps, notes = [], []
    for path in paths:
        try:
            dumps.append(_read(path))
        except (_Unusable, _files.Unreadable) as error:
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
        notes += [f"In {dump.path.name}, {dump.damage}." for dump in kept if dump.damage][:3]
    runs = {tuple(run) for dump in kept for run in dump.state["peers"]}
    if schema.size_of(runs) + _members_of_waits(kept) > _MOST_MEMBERS:
        raise _C.UsageError(
            f"the dumps in {folder} are damaged: the groups that they wait in have over "
            f"{_MOST_MEMBERS:,} members in all."
        )
    if missing := sorted(set(ranks_in(runs)) - {dump.rank for dump in kept}):
        ranks = _C.describe_ranks(missing)
        if len(ranks) > _MOST_NAMED:
            ranks = f"{ranks[:_MOST_NAMED].rpartition(',')[0]} and others, {len(missing):,} in all"
        notes.append(f"There is no dump of {ranks}.")
    return Job(kept, notes)


def ranks_in(runs: Any) -> Iterator[int]:
    for first, count, stride in runs:
        yield from (first + i * stride for i in range(count))


def _members_of_waits(dumps: list[Dump]) -> int:
    lanes = (lane for dump in dumps for lane in dump.state["lanes"] if lane["head"])
    distinct = {(lane["key"], tuple(map(tuple, lane["ranks"]))) for lane in lanes}
    return sum(schema.size_of(runs) for _, runs in distinct)


def _latest_job(dumps: list[Dump]) -> list[Dump]:
    """Ranks of one job share a diagnosis group ("circles"), directly or by way of other ranks."""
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
    if path.exists() and not path.is_file():
        raise _Unusable("it is not a file")
    entries = list(_entries(path))
    head = next((entry for entry in entries if entry.get("format") == schema.DUMP["format"]), None)
    if head is None:
        raise _Unusable("it is not a brigade dump" if path.stat().st_size else "it is empty")
    if head.get("version") != _VERSION:
        raise _Unusable(
            f"its format is version {head.get('version')!s:.20}, and this brigade reads version "
            f"{_VERSION}. Use the brigade that wrote it"
        )
    entries = entries[entries.index(head) + 1 :]
    state = next((entry["state"] for entry in entries if "state" in entry), None)
    if state is None:
        damage = next((f" ({entry[_DAMAGE]})" for entry in entries if _DAMAGE in entry), "")
        raise _Unusable(f"it is cut short before the rank's state, or that is damaged{damage}")
    try:
        state = schema.checked(state, schema.DUMP["state"], "state")
        if any(lane["pair"] and schema.size_of(lane["ranks"]) > 2 for lane in state["lanes"]):
            raise schema.Damaged("a pair has over two ranks")
        _C.check_state(json.dumps(state))
    except (schema.Damaged, _C.UsageError) as error:
        raise _Unusable(f"the rank's state is damaged ({error!s:.200})") from error

    dump = Dump(path, state, whole=any("end" in entry for entry in entries))
    lanes = dump.lanes
    for entry in entries:
        try:
            if _DAMAGE in entry:
                raise schema.Damaged(entry[_DAMAGE])
            if "stacks" in entry:
                dump.stacks.append(
                    _Stacks(**schema.checked(entry, schema.DUMP["stacks"], "stacks"))
                )
            elif "state" not in entry and "end" not in entry:
                task = _OpRecord(**schema.checked(entry, schema.DUMP["task"], "task"))
                if task.lane in lanes:  # a rank remembers only its last few closed lanes
                    dump.tasks.append(task)
        except schema.Damaged as error:
            dump.whole, dump.damage = False, dump.damage or str(error)
    return dump


def _entries(path: Path) -> Iterator[dict[Any, Any]]:
    """The file's objects. A line that is no object gives {_DAMAGE: the reason}."""
    text = _files.as_text(_files.read_bytes(path, _MOST_MIB)).read()
    lines = list(itertools.islice(re.finditer(r"\S[^\r\n]*", text), _MOST_LINES + 1))
    if len(lines) > _MOST_LINES:
        raise _files.PastLimit(f"it has over {_MOST_LINES:,} lines")
    for line in lines:
        try:
            entry = _files.parse_json(line[0])
        except _files.PastLimit:
            entry = {_DAMAGE: f"a line is nested over {_files.MOST_DEPTH} deep"}
        except ValueError:
            entry = None
        yield entry if isinstance(entry, dict) else {_DAMAGE: "a line is not a JSON object"}
