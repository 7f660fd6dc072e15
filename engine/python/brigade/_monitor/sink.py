"""Where one rank's records and alerts go."""

from collections.abc import Sequence
from typing import Any

from brigade._C import UsageError
from brigade._monitor.output import Output
from brigade._monitor.peers import Peers
from brigade._monitor.records import Alert, Block, Scalar


class Sink:
    """The group's first rank writes the files. The other ranks drop what they are given.

    In a `Join`, the writer's data may run out. The first rank that still trains then sends its
    records through the board, and the writer takes them as it shadows each step (joins.py).
    """

    def __init__(self, path: Any, tensorboard: bool, peers: Peers) -> None:
        self._path = path
        self._tensorboard = tensorboard
        self._peers = peers
        self.output: Output | None = None  # on the rank that writes
        self.open()

    def open(self) -> None:
        """Collective. The first rank opens the folder, unless it has. If it cannot, all raise."""
        peers, error = self._peers, None
        if peers.leads and self._path is not None and self.output is None:
            try:
                self.output = Output(self._path, self._tensorboard, peers)
            except UsageError as refusal:
                error = refusal
        error, self._has_files = peers.gather((error, self.output is not None))[peers.ranks[0]]
        if error:
            raise error

    def add_records(self, blocks: Sequence[Block], scalars: Sequence[Scalar]) -> None:
        if self.output is not None:
            self.output.add_records(blocks, scalars)
        elif (covered := self._covered()) is not None:
            numbers = [Scalar(s, name, float(value)) for s, name, value in scalars if s > covered]
            self._peers.board.send(([b for b in blocks if b.step > covered], numbers, []))

    def add_alert(self, alert: Alert) -> None:
        if self.output is not None:
            self.output.add_alert(alert)
        elif (covered := self._covered()) is not None and alert.step > covered:
            self._peers.board.send(([], [], [alert]))

    def _covered(self) -> int | None:
        """The last step that the ranks before this one took. None while any of those trains."""
        peers, covered = self._peers, 0
        if not self._has_files or peers.parted or not peers.joined:
            return None
        for rank in peers.ranks[: peers.ranks.index(peers.rank)]:
            if (last := peers.board.last_step_of(rank)) is None:
                return None
            covered = max(covered, last)
        return None if peers.board.is_closed(peers.ranks[0]) else covered
