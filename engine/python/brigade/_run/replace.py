"""Puts brigade in place of torch's parts, for as long as the process lives."""

import functools
from typing import Any

from brigade._ddp.patch import overridden, patch
from brigade._ddp.wrapper import DistributedDataParallel
from brigade._run import groups, optimizers, outcome
from brigade._run.monitors import Monitors


def replace(settings: dict[str, Any]) -> None:
    """`settings` are those of _commands/run.py."""
    outcome.notes.update(settings.get("notes", {}))
    groups.replace(settings["several"])
    patch()
    monitors = Monitors(settings["monitor"]) if settings["monitor"] else None
    construct = DistributedDataParallel.__init__

    @functools.wraps(construct)
    def call(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        construct(self, **overridden(args, kwargs, settings["wrapper"]))
        outcome.note("wrapped")
        if monitors is not None:
            monitors.watch(self)

    DistributedDataParallel.__init__ = call  # type: ignore[method-assign,assignment]
    if settings["optim"]:
        optimizers.replace()
