"""What went wrong, by the same diagnosis that a running job uses."""

import json
from collections.abc import Iterator
from typing import Any

from brigade import _C
from brigade._trace.dump import Dump

# Hosts' clocks are taken to agree this well, in nanoseconds.
_SKEW = 10**9
_MOST_STACKS = 3


def paragraphs(dumps: list[Dump]) -> Iterator[str]:
    text, culprits = _C.diagnose([json.dumps(state) for state in _current_states(dumps)])
    yield text or "No rank was waiting for another when the dumps were written."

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


def _current_states(dumps: list[Dump]) -> Iterator[dict[str, Any]]:
    """A dump from an earlier warning tells nothing of the latest wait, but for who wrote it."""
    waiting = [dump for dump in dumps if _starts_of_waits(dump)]
    start = min(_starts_of_waits(max(waiting, key=lambda dump: dump.time))) if waiting else 0
    for dump in dumps:
        outdated = dump.state["fate"] == "alive" and dump.time < start - _SKEW
        yield {**dump.state, "fate": "unknown"} if outdated else dump.state


def _starts_of_waits(dump: Dump) -> list[int]:
    return [lane["head"]["queued"] for lane in dump.state["lanes"] if lane["head"]]
