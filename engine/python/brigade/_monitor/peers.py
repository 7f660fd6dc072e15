"""The ranks that monitor one model together."""

import contextlib
import secrets
import weakref
from collections.abc import Collection, Hashable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from brigade import _torch
from brigade._monitor.board import Board
from brigade._monitor.records import MAX, MIN, SUM, Array

T = TypeVar("T")


class Peers:
    """The one home of the monitor's rank and members. Methods that exchange are collective.

    Ranks are `apart` where one may take a step that another does not. Each then measures the whole
    model by itself, and only `confer`, `any_rank` and `ask` reach the others, through the board.
    """

    def __init__(self, group: dist.ProcessGroup | None, wrapper: Any) -> None:
        self._group = group
        self.follow(wrapper)
        self.read_members()
        self.parted = False  # the monitor is ending, which the others may not know
        self.independent = False  # the script has not promised that its ranks step alike
        self._joined = self._started = False
        self.name = ""  # of the board, once there is one
        self._occasion: Hashable = None
        self._questions = 0  # calls of `ask` on that occasion
        self.speaks = self.leads  # whether this rank is the one to log that occasion's alert

    def read_members(self) -> None:
        """Keeps the group's global ranks, since a monitor may close after its group has ended."""
        started = dist.is_initialized()
        group: Any = self._group or dist.group.WORLD
        self.ranks = dist.get_process_group_ranks(group) if started else [0]
        self.rank = dist.get_rank() if started else 0
        self.leads = self.rank == self.ranks[0]

    def start(self, independent: bool) -> None:
        """All ranks make the monitor together. Only from now on may they be apart."""
        if len(self.ranks) > 1 and self.wrapper is not None:
            self.name = self.gather(secrets.token_hex(8)).popitem()[1]
            group: Any = self._group or dist.group.WORLD
            self.board = Board(_torch.store_of(group), self.name, self.rank)
        self.independent, self._started = independent, True

    @contextlib.contextmanager
    def meeting_again(self) -> Iterator[None]:
        """For new members. Meanwhile the ranks are together, and then they get a new board."""
        independent, self.name = self.independent, ""
        self.independent = self._joined = self._started = False
        yield
        self.start(independent)

    def follow(self, wrapper: Any) -> None:
        self._wrapper = None if wrapper is None else weakref.ref(wrapper)
        # NCCL connects anew for each GPU, and any of autograd's threads may end a backward.
        device = getattr(wrapper, "device", None)
        self._gpu = device if device is not None and device.type == "cuda" else None

    def _on_own_gpu(self) -> Any:
        return contextlib.nullcontext() if self._gpu is None else torch.cuda.device(self._gpu)

    @property
    def wrapper(self) -> Any:
        """The model's wrapper. It is None if there is none, or once the script has dropped it."""
        return self._wrapper and self._wrapper()

    @property
    def joined(self) -> bool:
        """Whether the model has been in a Join."""
        if self._started and not self._joined and (wrapper := self.wrapper) is not None:
            self._joined = bool(_torch.has_joined(wrapper))
        return self._joined

    @property
    def apart(self) -> bool:
        return self.parted or self.independent or self.joined

    @property
    def alone(self) -> bool:
        return len(self.ranks) == 1 or self.apart

    def of_wrapper(self, wrapper: Any) -> "Peers":
        """The peers that have the same averaged gradients as this rank, which may be fewer."""
        if wrapper is None or wrapper.process_group.size() >= len(self.ranks):
            return self
        return Peers(wrapper.process_group, wrapper)

    def gather(self, mine: T) -> dict[int, T]:
        if self.alone:
            return {self.rank: mine}
        everyone: list[Any] = [None] * len(self.ranks)
        with self._on_own_gpu():
            dist.all_gather_object(everyone, mine, self._group)
        return dict(zip(self.ranks, everyone, strict=True))

    def confer(self, mine: T) -> dict[int, T]:
        """Gathers from all ranks that still train, for a decision that they must make alike."""
        return self.board.require(mine, self.ranks) if self._uses_board else self.gather(mine)

    def any_rank(self, mine: bool) -> bool:
        """Whether any rank that still trains gives True. It is quicker than `confer`."""
        if self._uses_board:
            return any(self.confer(mine).values())
        self.reduce([found := np.array([mine])], dist.ReduceOp.MAX)
        return bool(found[0])

    def start_of_first(self, mine: int) -> int:
        """Where the first rank's count starts. An `independent` rank asks only in a Join."""
        if self._uses_board and self.joined:
            return self.board.start_of(self.ranks[0], mine, not self.independent)
        return next(iter(self.gather(mine).values()))

    def begin(self, occasion: Hashable) -> None:
        """Comes before `ask`, with a name that all ranks have for the gradients in question."""
        if occasion != self._occasion:
            self._occasion, self._questions = occasion, 0
        self.speaks = self.leads or self.apart

    def ask(self, mine: T) -> dict[int, T]:
        """Gathers from the ranks that ask too, for the words of an alert."""
        if not self._uses_board:
            return self.gather(mine)
        self._questions += 1
        # Where only the first rank tells of alerts, the others need only know that it does.
        listens = self.leads or not self.independent or self.joined
        topic = "alert", self._occasion, self._questions
        answers = self.board.ask(topic, mine, self.ranks if listens else self.ranks[:1])
        self.speaks = self.rank == next(rank for rank in self.ranks if rank in answers)
        return answers

    def are_all(self, ranks: Collection[int]) -> bool:
        """Whether all others have run out of data, in a Join. No peer takes part."""
        others = (rank for rank in self.ranks if rank not in ranks)
        asks = self._uses_board and self.joined
        return all(asks and self.board.last_step_of(rank) is not None for rank in others)

    @property
    def _uses_board(self) -> bool:
        return bool(self.name) and self.apart and not self.parted

    def merge(
        self, table: Array, *, largest: tuple[Array, ...] = (), sums: tuple[Array, ...] = ()
    ) -> None:
        """Makes the figures of this rank's shards, in place, those of the whole tensors.

        The arrays in `largest` and `sums` are reduced in the same two exchanges.
        """
        if self.alone:
            return
        table[..., MIN] *= -1
        self.reduce([table[..., MIN], table[..., MAX], *largest], dist.ReduceOp.MAX)
        table[..., MIN] *= -1
        self.reduce([table[..., SUM:], *sums], dist.ReduceOp.SUM)

    def reduce(self, arrays: list[Array], operation: Any) -> None:
        if self.alone:
            return
        flat = torch.from_numpy(np.concatenate(arrays, axis=None, dtype=np.float64))
        with self._on_own_gpu():
            flat = flat.to(_torch.device_for_objects(self._group))
            dist.all_reduce(flat, operation, self._group)
        parts = np.split(flat.cpu().numpy(), np.cumsum([array.size for array in arrays])[:-1])
        for array, part in zip(arrays, parts, strict=True):
            array[...] = part.reshape(array.shape)
