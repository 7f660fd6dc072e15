"""Warns, as a script ends, if it ran without what `brigade run` was meant to give it.

The script and its children note what happens in a file that the script's process holds. This module
is loaded before torch, so it imports only the standard library.
"""

import atexit
import contextlib
import functools
import os
import sys
from typing import Any, Literal

Event = Literal["ranks", "wrapped", "collective", "monitored", "optimizer", "warned"]

_NOTES = "_BRIGADE_RUN_NOTES"
_TORCHRUNS = "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"


def watch(settings: dict[str, Any]) -> None:
    """For the script's own process, as it starts."""
    notes = os.memfd_create("brigade run")
    os.environ[_NOTES] = f"/proc/{os.getpid()}/fd/{notes}"
    atexit.register(_conclude, settings, notes, os.getpid())


@functools.cache
def note(event: Event) -> None:
    # A child may outlive the script.
    with contextlib.suppress(OSError), open(os.environ.get(_NOTES, ""), "a") as notes:
        print(event, file=notes)


def events() -> set[str]:
    """What the script and its children have noted."""
    with contextlib.suppress(OSError), open(os.environ.get(_NOTES, "")) as notes:
        return set(notes.read().split())
    return set()


def say(words: str) -> None:
    sys.stderr.write(f"brigade run: {words}\n")
    sys.stderr.flush()


def _conclude(settings: dict[str, Any], notes: int, pid: int) -> None:
    if os.getpid() != pid or os.environ.get("RANK", "0") != "0":
        return
    error = getattr(sys, "last_value", None)
    if error is None:
        if words := _shortfall(settings, set(os.pread(notes, 1 << 20, 0).decode().split())):
            say(f"warning: {words}")
    elif isinstance(error, KeyError) and str(error).strip("'") in set(_TORCHRUNS) - {*os.environ}:
        say(f"the script wants {error}, which a launcher sets. Use -n 1 for a single rank.")


def _shortfall(settings: dict[str, Any], events: set[str]) -> str | None:
    if "warned" in events:
        return None
    if (settings["several"] or "ranks" in events) and not events & {"wrapped", "collective"}:
        return (
            "the job has several ranks, but it never wrapped a model in DistributedDataParallel or "
            "made a collective call. If it trained, each rank trained a copy of its own."
        )
    unused = [
        *(f"--{name.replace('_', '-')}" for name in settings["wrapper"] if "wrapped" not in events),
        *(["--monitor"] if settings["monitor"] and "monitored" not in events else []),
        *(["--optim"] if settings["optim"] and "optimizer" not in events else []),
    ]
    if not unused:
        return None
    names = " and ".join(unused).replace("--average", "--no-average")
    if unused == ["--optim"]:
        return "--optim had no effect, as no step of Adam, AdamW or SGD suited a fused kernel."
    if "wrapped" not in events:
        return f"{names} had no effect, as the script gave no model to brigade's wrapper."
    return f"{names} had no effect, as no optimizer that brigade knows stepped a wrapped model."
