"""Hands records to the files and to the script."""

from collections.abc import Callable

from brigade._monitor.omissions import Omissions
from brigade._monitor.peers import Peers
from brigade._monitor.records import Block, Record, Scalar
from brigade._monitor.sink import Sink


class Publisher:
    def __init__(
        self,
        sink: Sink,
        omissions: Omissions,
        on_records: Callable[[list[Record]], object] | None,
        peers: Peers,
    ) -> None:
        self._sink = sink
        self._omissions = omissions
        self._on_records = on_records
        self._peers = peers
        self.blocks: list[Block] = []  # those of the last step that was recorded

    def latest(self) -> list[Record]:
        return _records(self.blocks)

    def publish(self, blocks: list[Block], scalars: list[Scalar], written: bool = False) -> None:
        """The blocks are of one step. If they are `written`, the files get them in another way."""
        if not blocks and not scalars:
            return
        if not written:
            self._sink.add_records(blocks, scalars)
        if blocks:
            step, kinds = blocks[0].step, {block.kind for block in blocks}
            self.blocks = [
                b for b in self.blocks if b.step == step and b.kind not in kinds
            ] + blocks
            self._omissions.check(blocks)
        if self._on_records is not None:
            numbers = [
                Block.of_number(step, "scalar", self._peers.rank, name, float(value))
                for step, name, value in scalars
            ]
            self._on_records(_records(blocks + numbers))


def _records(blocks: list[Block]) -> list[Record]:
    return [Record(*row) for block in blocks for row in block.rows()]
