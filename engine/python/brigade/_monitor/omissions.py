"""Says what was asked for and has no record, once for each cause."""

import logging
from collections import defaultdict

import numpy as np

from brigade._monitor.options import Options
from brigade._monitor.parameter_table import ParameterTable
from brigade._monitor.records import HISTOGRAM_KINDS, MISSING, UNREADABLE, Block, present

log = logging.getLogger("brigade.monitor")

_NOT_ADAM = (
    "update and ratio are Adam's formula, which is not known to be that of %s. For the true change "
    'of the weights, watch "delta".'
)
_PROBLEMS = {
    MISSING: "is missing",
    UNREADABLE: "is quantized, low-rank, factored or of an unknown tensor class",
}


class Omissions:
    def __init__(self, parameters: ParameterTable) -> None:
        self._parameters = parameters
        self._said: set[object] = set()

    def say(self, message: str, *values: object, cause: object = None) -> None:
        """The cause is the message itself, unless one is given."""
        if self._parameters.peers.leads and (cause := cause or message) not in self._said:
            self._said.add(cause)
            log.warning(f"{message} This is said once.", *values)

    def check(self, blocks: list[Block]) -> None:
        """The blocks are of one step. Those with the parameter table's rows are checked."""
        if not self._parameters.peers.leads:
            return
        for target in self._parameters.unmatched:
            self.say('the target "%s" no longer matches anything.', target, cause=target)
        adams = any(b.kind in HISTOGRAM_KINDS and present(b.types).any() for b in blocks)
        parts = self._parameters.optimizers.parts() if adams else ()
        if optimizer := next(filter(None, (part._unlike_adam() for part in parts)), None):
            self.say(_NOT_ADAM, optimizer)
        lacking: dict[tuple[str, int], dict[str, list[int]]] = defaultdict(dict)
        for block in blocks:
            if block.names is not self._parameters.names or max(block.types.tolist()) < MISSING:
                continue
            for code in _PROBLEMS:
                cause = Options.source_of(block.kind), code
                if cause in self._said or not (rows := (block.types == code) & block.wanted).any():
                    continue
                if code == MISSING:
                    rows &= self._parameters.trainable()
                if rows.any():
                    lacking[cause][block.kind] = np.flatnonzero(rows).tolist()
        for (source, code), kinds in lacking.items():
            # direction needs the gradient too, and a warning has named that as missing.
            if list(kinds) == ["direction"] and (Options.source_of("grad"), code) in self._said:
                continue
            first, *others = sorted(set().union(*kinds.values()))
            names = self._parameters.names[first] + f" and {len(others)} more" * bool(others)
            *most, last = kinds
            self.say(
                "step %d: %s %s for %s, so %s no record of %s.",
                *(blocks[0].step, source, _PROBLEMS[code], names),
                "those parameters have" if others else "that parameter has",
                f"{', '.join(most)} or {last}" if most else last,
                cause=(source, code),
            )
