"""Keeps the files going in a `Join`, after the data of the rank that writes them has run out.

The first rank that still trains sends its records. The writer takes them as it shadows each step.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch.distributed.algorithms.join import Join, JoinHook

from brigade import _torch
from brigade._monitor.peers import Peers
from brigade._monitor.sink import Sink
from brigade._monitor.steps import Steps
from brigade._monitor.times import Times
from brigade._patches import Listeners, Patch

_listeners: "Listeners[Joins]" = Listeners()


class Joins(JoinHook):
    """An object of this class becomes the last of a Join's hooks as the rank's data runs out."""

    def __init__(
        self,
        peers: Peers,
        steps: Steps,
        times: Times | None,
        sink: Sink,
        end_step: Callable[[], None],
        catch_up: Callable[[], None],
    ) -> None:
        """`end_step` finishes this rank's last step, and `catch_up` the steps that it shadowed."""
        self._peers = peers
        self._steps = steps
        self._times = times
        self._sink = sink
        self._end_step = end_step
        self._catch_up = catch_up
        self._join: Join | None = None  # in which this rank's data has run out
        _listeners.add(self, [_patch])

    def close(self) -> None:
        _listeners.discard(self)
        if self._peers.joined:  # the script may close the monitor inside the Join
            self._peers.board.close()

    def run_out(self, join: Join) -> None:
        is_ours = any(each is self._peers.wrapper for each in _torch.joinables(join))
        if is_ours and join is not self._join and not _torch.ends_with_first_rank(join):
            self._join = join
            self._end_step()
            if self._peers.leads:
                self._steps.next()  # the peers wait for this count, even if this rank had no data
            self._peers.board.run_out(self._steps.taken or 0)
            _torch.join_hooks(join).append(self)

    def main_hook(self) -> None:
        if self._sink.output is None:
            return
        for blocks, scalars, alerts in self._peers.board.received():
            self._sink.add_records(blocks, scalars)
            for alert in alerts:
                self._sink.add_alert(alert)
            if blocks and self._times is not None:
                self._times.write(blocks[0].step)

    def post_hook(self, is_last_joiner: bool) -> None:
        """All ranks have the last joiner's weights by now, and go on from its count."""
        assert self._join is not None
        hooks = _torch.join_hooks(self._join)
        hooks[hooks.index(self)], self._join = JoinHook(), None
        self.main_hook()
        self._peers.board.end_join()
        counts = self._peers.board.require(self._steps.taken or 0, self._peers.ranks)
        if taken := max(counts.values()):
            self._steps.next()
            self._steps.reach(taken)
        if not is_last_joiner:
            self._catch_up()


def _telling(count_active_ranks: Any) -> Any:
    @functools.wraps(count_active_ranks)
    def call(join: Join) -> Any:
        for listener in sorted(_listeners, key=lambda each: each._peers.name):  # as on the peers
            listener.run_out(join)
        return count_active_ranks(join)

    return call


_patch = Patch(*_torch.COUNT_ACTIVE_RANKS, _telling)
