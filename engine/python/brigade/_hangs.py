"""Python's part in a dump: its stacks, and the exception that ends the program."""

import atexit
import sys
import threading
import traceback

from brigade import _C
from brigade._files import printable


def register() -> None:
    atexit.register(_at_exit)


def stacks() -> str:
    """The stack of every thread but the caller, the main one first."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    main = threading.main_thread().ident
    return printable(
        "\n".join(
            f"Thread {names.get(ident, ident)}, most recent call last:\n"
            + "".join(traceback.format_stack(frames[ident]))
            for ident in sorted(frames, key=lambda ident: ident != main)
        )
    )


def fatal_error() -> BaseException | None:
    """The exception that is ending the program. At a prompt, no exception does."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def summary_of(error: BaseException) -> str:
    """Its type, and the first line of its message."""
    return f"{type(error).__name__}: {error}".partition("\n")[0].removesuffix(": ")


def _at_exit() -> None:
    error = fatal_error()
    words = ""
    if error is not None:
        frames = "".join(traceback.format_tb(error.__traceback__, limit=-20))
        words = f"{summary_of(error)[:500]}\n{frames}"
    _C.end_python(printable(words))
