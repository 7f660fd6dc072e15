"""Warns, as a script ends, if it ran without what `brigade run` was meant to give it.

The script and its children note what happens in a file in memory, which the script's process holds.
This module is loaded before torch, so it imports only the standard library.
"""

import atexit
import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import IO, Any, Literal

Event = Literal["ranks", "wrapped", "stepped", "settled", "monitored", "optimizer"]

ALONE = "The job has several ranks, and each is training a copy of its own."
_TORCHRUNS = "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"

notes = {"path": "", "name": ""}


def make_notes() -> dict[str, str]:
    name = f"brigade run {os.urandom(8).hex()}"
    return {"path": f"/proc/{os.getpid()}/fd/{os.memfd_create(name)}", "name": name}


def watch(settings: dict[str, Any]) -> None:
    """For the script's own process, as it starts."""
    notes.update(make_notes())
    settings.update(script=os.getpid(), notes=notes)
    atexit.register(_conclude, settings)


@contextlib.contextmanager
def _opened(mode: str) -> Iterator[IO[str]]:
    """The script may have closed the descriptor, and its number may now be that of another file."""
    handle = os.open(notes["path"], os.O_PATH)
    try:
        if f"memfd:{notes['name']}" not in os.readlink(path := f"/proc/self/fd/{handle}"):
            raise FileNotFoundError
        with open(path, mode) as file:
            yield file
    finally:
        os.close(handle)


@functools.cache
def note(event: Event) -> None:
    with contextlib.suppress(OSError), _opened("a") as file:
        print(event, file=file)


def events() -> set[str]:
    """What the script and its children have noted, or else "lost"."""
    with contextlib.suppress(OSError), _opened("r") as file:
        return set(file.read().split())
    return {"lost"}


def say(words: str) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # stderr may be gone
        sys.stderr.write(f"brigade run: {words}\n")
        sys.stderr.flush()


def _conclude(settings: dict[str, Any]) -> None:
    if os.getpid() != settings["script"] or os.environ.get("RANK", "0") != "0":
        return
    error = getattr(sys, "last_value", None)
    if error is None:
        for words in _shortfalls(settings, events()):
            say(f"warning: {words}")
    elif isinstance(error, KeyError) and str(error).strip("'") in set(_TORCHRUNS) - {*os.environ}:
        say(f"the script wants {error}, which a launcher sets. Use -n 1 for a single rank.")


def _shortfalls(settings: dict[str, Any], events: set[str]) -> Iterator[str]:
    if "lost" in events:
        return
    if "stepped" in events and "settled" not in events:
        yield f"the script took optimizer steps, and nothing was averaged. {ALONE}"
    elif settings["several"] and not events & {"ranks", "settled"}:
        yield "the job has several ranks, but they never met in a process group."
    if settings["wrapper"] and "wrapped" not in events:
        names = " and ".join(f"--{name.replace('_', '-')}" for name in settings["wrapper"])
        names = names.replace("--average", "--no-average")
        yield f"{names} had no effect, as the script gave no model to brigade's wrapper."
    if settings["monitor"] and "monitored" not in events:
        yield "--monitor had no effect, as no optimizer stepped a model in brigade's wrapper."
    if settings["optim"] and "optimizer" not in events:
        yield "--optim had no effect, as no step of Adam, AdamW or SGD suited a fused kernel."
