"""What went wrong, by the same diagnosis that a running job uses, or else who is slow."""

import json
from collections.abc import Iterator
from typing import Any

from brigade import _C
from brigade._trace.dump import Dump

# Hosts' clocks are taken to agree this well, in nanoseconds.
_SKEW = 10**9
_MOST_STACKS = 3
_MOST_STRAGGLERS = 8
# Asked at any moment, a healthy job has some ranks waiting, for fewer seconds than this.
_SHORT_WAIT = 5


def paragraphs(dumps: list[Dump], stragglers: dict[int, float]) -> Iterator[str]:
    text, culprits = "", list[int]()
    if not all(map(_is_running, dumps)):
        text, culprits = _C.diagnose([json.dumps(state) for state in _current_states(dumps)])
    if text:
        yield text
    else:
        yield "No rank was waiting for long when the dumps were written. " + _slow(
            dumps, stragglers
        )
        culprits = list(stragglers)

    errors = [
        (lane["failed"], dump.rank, lane["error"].partition("\n")[0])
        for dump in dumps
        for lane in dump.state["lanes"]
        if lane["failed"]
    ]
    if errors:
        _, rank, error = min(errors)
        yield f"The first error was on rank {rank}: {error}"

    raised = sorted((d for d in dumps if d.state["last_words"]), key=lambda dump: dump.time)
    for dump in [dump for dump in dumps if dump.rank in culprits][:_MOST_STACKS] or raised[:1]:
        if words := dump.state["last_words"]:
            yield f"rank {dump.rank} ended with {words.rstrip()}"
        # A late rank's stack at the fault, once it has come, no longer shows what kept it.
        waits = [stacks for stacks in dump.stacks if stacks.occasion != "a fault"]
        if stacks := waits or dump.stacks:
            last = stacks[-1]
            yield f"Where rank {dump.rank} was, at {last.occasion}:\n{last.stacks.rstrip()}"


def _is_running(dump: Dump) -> bool:
    lanes = dump.state["lanes"]
    stuck = any(lane["failed"] or lane["waited"] >= _SHORT_WAIT for lane in lanes)
    return dump.was_requested and not stuck and not dump.state["sightings"]


def _slow(dumps: list[Dump], stragglers: dict[int, float]) -> str:
    if not stragglers:
        return "None is a straggler."
    hosts = {dump.rank: f" (on {dump.state['host']})" for dump in dumps}
    worst = sorted(stragglers, key=lambda rank: -stragglers[rank])
    lines = [
        f"rank {rank}{hosts.get(rank, '')} is a straggler: it keeps the others waiting for "
        f"{stragglers[rank]:.0%} of the time."
        for rank in worst[:_MOST_STRAGGLERS]
    ]
    if rest := worst[_MOST_STRAGGLERS:]:
        lines.append(f"There are more: {_C.describe_ranks(sorted(rest))}.")
    return "\n".join(["The job is slower than it could be.", *lines])


def _current_states(dumps: list[Dump]) -> Iterator[dict[str, Any]]:
    """A dump from an earlier warning says nothing of the latest wait, so its fate is unknown."""
    waiting = [dump for dump in dumps if _starts_of_waits(dump)]
    start = min(_starts_of_waits(max(waiting, key=lambda dump: dump.time))) if waiting else 0
    for dump in dumps:
        outdated = dump.state["fate"] == "alive" and dump.time < start - _SKEW
        yield {**dump.state, "fate": "unknown"} if outdated else dump.state


def _starts_of_waits(dump: Dump) -> list[int]:
    return [lane["head"]["queued"] for lane in dump.state["lanes"] if lane["head"]]
