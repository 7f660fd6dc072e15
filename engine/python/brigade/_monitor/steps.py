"""Numbers the steps, and tells a fresh run from one that goes on.

The rank that writes the folder records checksums at each step: of a few weights, and of the
optimizer's state for one parameter. A later run looks for them among those of all its own tensors.
"""

import itertools
import logging
from typing import Any

from torch import Tensor

from brigade._monitor.checksums import Checksums
from brigade._monitor.later import Later
from brigade._monitor.options import Options
from brigade._monitor.output import Output
from brigade._monitor.parameter_table import ParameterTable
from brigade._monitor.sink import Sink
from brigade._monitor.weak import at_exit

log = logging.getLogger("brigade.monitor")


class Steps:
    """The count starts with the first step, by when the script has loaded its checkpoint."""

    def __init__(self, options: Options, parameters: ParameterTable, sink: Sink) -> None:
        self._options = options
        self._parameters = parameters
        self._sink = sink
        self.of_framework: int | None = None  # a count to go by if the optimizer has none
        self.taken: int | None = None
        self.first = 1
        self._updated: int | None = None  # a step that is recorded, and not yet counted
        self._lacks_state = False  # whether the last update's row has no checksums of the state
        self._last_row: tuple[int, str] | None = None  # the step and weights last written
        self._cancel_at_exit = at_exit(self.close, priority=-1)  # after the recorder's handler

    @property
    def settled(self) -> bool:
        return self.taken is not None

    def next(self) -> int:
        """Collective, the first time."""
        if self.taken is None:
            taken = self._options.steps_taken
            self.taken = self._find_start() if taken is None else taken
            self.first = self.taken + 1
            if self._sink.output is not None:
                self._sink.output.begin(self.taken)
        return self.taken + 1

    def regroup(self, has_new_writer: bool) -> None:
        """Collective. If a failure has stopped the ranks at different steps, the latest counts."""
        own = self.taken is not None, self.taken, self.first
        _, self.taken, self.first = max(self._parameters.peers.gather(own).values())
        self._updated = None
        if has_new_writer and self._sink.output is not None and self.taken is not None:
            self._sink.output.begin(self.taken)

    def may_record(self) -> bool:
        """Whether the coming step is one to record, or may turn out to be."""
        return not self.settled or self._options.records(self.next(), self.first)

    def before_update(self) -> None:
        """The script may have changed the weights since the last update, and then saved them."""
        self._write_checksums(self.next() - 1)

    def after_update(self, step: int, updated: bool | Later) -> None:
        """For a step that is reached later, once a GPU has told whether it `updated`."""
        self._updated = step
        if self._parameters.optimizers.present:  # or else the update is yet to come
            self._write_checksums(step, at_update=True, updated=updated)

    def reach(self, step: int) -> None:
        if self._updated != step:
            self.after_update(step, True)
        self.taken, self._updated = step, None
        if self._sink.output is not None:
            self._sink.output.folder.reach(step)

    def close(self, raised: bool = True) -> None:
        """The run ends. If an exception is being handled, `raised` says that it is the cause."""
        self._cancel_at_exit()
        if self._sink.output is None:
            return
        if raised:
            self._sink.output.add_error()
        try:
            if self.taken is not None:
                self._write_checksums(self.taken)
        except RuntimeError as error:  # a GPU that has failed must not hide why the script ends
            log.debug("the last weights have no checksums: %s", error)
        self._sink.output.flush()
        self._sink.output.folder.finish()

    def _write_checksums(
        self, step: int, at_update: bool = False, updated: bool | Later = True
    ) -> None:
        if (output := self._sink.output) is None:
            return
        trained = [held for held in self._parameters.held if held.parameter.requires_grad]
        chosen = dict.fromkeys(trained[:1] + trained[len(trained) // 2 :][:1] + trained[-1:])
        weights = Checksums(_shard_of(held.parameter) for held in chosen)
        # A state that can be read only with a wait for its GPU is read before the next update.
        states = self._parameters.optimizers.states(may_wait=not at_update)
        values = next(states, ()) if at_update or self._lacks_state else ()
        state, is_new = Checksums(values), at_update or bool(values)
        self._lacks_state = at_update and not values

        def write() -> None:
            row = step, " ".join(weights.read())
            if updated and (is_new or row != self._last_row):
                self._last_row = row
                output.folder.reach(step)
                output.add_rows("checksums", f"{step},{row[1]},{' '.join(state.read())}\n")

        output.in_order(write, weights.waits or state.waits or isinstance(updated, Later))

    def _find_start(self) -> int:
        """Collective. The folder's rank decides, so all ranks have the same step."""
        parts, peers = self._parameters.optimizers.parts(), self._parameters.peers
        own = max(part.steps_taken() for part in parts), any(part._is_unused() for part in parts)
        counts, unused = zip(*peers.gather(own).values(), strict=True)
        start = max(counts) or self.of_framework or 0
        if self._sink.output is not None:
            last, optimizer_steps, has_checksums = self._sink.output.folder.stored()
            if has_checksums:
                start = self._find_checkpoint(self._sink.output, start)
            # The rest is a migration, for folders of formats 1 and 2.
            elif optimizer_steps and max(counts):  # each of several counted only its own steps
                start = round(start * last / optimizer_steps)
            elif last and not start and self.of_framework is None and not all(unused):
                start = last
                log.warning(
                    "the folder has no checksums and the optimizer no count, so this run goes on "
                    "after the folder's step %d. To start anew, use another folder, or give "
                    "brigade.Monitor steps_taken=0.",
                    last,
                )
        return peers.start_of_first(start)

    def _find_checkpoint(self, output: Output, count: int) -> int:
        """The step whose weights or state this run starts from, or else `count`."""
        weights = Checksums(_shard_of(held.parameter) for held in self._parameters.held)
        states = self._parameters.optimizers.states(may_wait=True)
        state = Checksums(itertools.chain.from_iterable(states))
        by_weights = output.folder.steps_with("weights", set(weights.read()))
        by_state = output.folder.steps_with("optimizer_state", set(state.read()))
        # A new run with the same seed has the first weights too, so those tell nothing.
        steps = by_weights & by_state or (by_state if 0 in by_weights else by_weights or by_state)
        if not steps or count in steps:
            return count
        # Weights may stay the same for some steps, or come back when a checkpoint is loaded.
        return next(step for step in itertools.count(min(steps)) if step + 1 not in steps)


def _shard_of(parameter: Tensor) -> Any:
    return getattr(parameter, "ds_tensor", parameter)  # ZeRO 3 leaves the parameter itself empty
