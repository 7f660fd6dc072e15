"""Messages through the job's store, for ranks that cannot count on each other for a collective.

Each rank has one key, which holds its latest messages and says whether its data has run out in a
`Join`. Peers read that key, so a rank that does not take part holds nobody up for good.
"""

import contextlib
import dataclasses
import pickle
import time
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch.distributed as dist

from brigade import _C

_KEPT_MESSAGES = 8  # a rank is never that many exchanges ahead of one that still waits for it
_PATIENCE = 2.0  # seconds, for a rank that may not come
_LONGEST_SLEEP = 0.01


@dataclasses.dataclass
class _Post:
    joins: int = 0  # how many Joins have ended
    last_step: int | None = None  # if the rank's data has run out in the present Join
    closed: bool = False
    start: int | None = None  # where the first rank's count of steps starts
    messages: dict[Hashable, Any] = dataclasses.field(default_factory=dict)


class Board:
    def __init__(self, store: dist.Store, name: str, rank: int) -> None:
        """The `name` is the same on all ranks, and no other board's."""
        self._store = store
        self._prefix = f"brigade/monitor/{name}/"
        self._rank = rank
        self._timeout: float = store.timeout.total_seconds()  # type: ignore[attr-defined]
        self._post = _Post()
        self._required = 0  # exchanges since the last Join ended
        self._silent: set[int] = set()  # ranks that missed the last exchange, and are not awaited
        self._received = 0

    def require(self, mine: Any, ranks: Iterable[int]) -> dict[int, Any]:
        """Exchanges with each of the ranks whose data has not run out."""
        self._required += 1
        seconds = self._timeout
        topic = self._post.joins, self._required
        answers, missing = self._exchange(topic, mine, ranks, seconds, set())
        if missing:
            raise _C.TimeoutError(
                f"the monitor of rank {self._rank} has waited {seconds:g} s for rank "
                f"{min(missing)}. Until its data runs out, each rank must step the same optimizers."
            )
        return answers

    def ask(self, topic: Hashable, mine: Any, ranks: Iterable[int]) -> dict[int, Any]:
        """Exchanges with those of the ranks that come to the same topic soon."""
        try:
            answers, self._silent = self._exchange(topic, mine, ranks, _PATIENCE, self._silent)
        except dist.DistError:  # the rank that served the store has ended
            return {self._rank: mine}
        return answers

    def start_of(self, first: int, mine: int, promised: bool) -> int:
        """Returns the first rank's value. Unless that rank has `promised`, the wait is brief."""
        if first == self._rank:
            self._post.start = mine
            self._publish()
            return mine
        deadline = time.monotonic() + (self._timeout if promised else _PATIENCE)
        while (post := self._read(first)).start is None and not post.closed:
            if (is_late := time.monotonic() > deadline) and promised:
                raise _C.TimeoutError(
                    f"the monitor of rank {self._rank} has waited {self._timeout:g} s for rank "
                    f"{first} to take its first step, or to run out of data."
                )
            if is_late:
                break
            time.sleep(_LONGEST_SLEEP)
        return mine if post.start is None else post.start

    def close(self) -> None:
        """From now on the peers take this rank for one whose data has run out."""
        self._post.closed = True
        with contextlib.suppress(dist.DistError):  # the rank that served the store has ended
            self._publish()

    def is_closed(self, rank: int) -> bool:
        return self._read(rank).closed

    def run_out(self, last_step: int) -> None:
        self._post.last_step = last_step
        self._publish()

    def end_join(self) -> None:
        self._post.joins += 1
        self._post.last_step, self._required = None, 0

    def last_step_of(self, rank: int) -> int | None:
        """None unless that rank's data has run out in the present Join."""
        return self._last_step_in(self._read(rank))

    def send(self, parcel: object) -> None:
        """Sends it to the one rank that calls `received`."""
        number = self._store.add(f"{self._prefix}parcels", 1)
        self._store.set(f"{self._prefix}parcel-{number}", pickle.dumps(parcel))  # type: ignore[arg-type]

    def received(self) -> Iterator[Any]:
        while self._store.check([key := f"{self._prefix}parcel-{self._received + 1}"]):
            self._received += 1
            yield pickle.loads(self._store.get(key))
            self._store.delete_key(key)

    def _exchange(
        self, topic: Hashable, mine: Any, ranks: Iterable[int], seconds: float, silent: set[int]
    ) -> tuple[dict[int, Any], set[int]]:
        """Returns the answers by rank, and the ranks that have neither answered nor run out."""
        latest = list(self._post.messages.items())[1 - _KEPT_MESSAGES :]
        self._post.messages = dict([*latest, (topic, mine)])
        self._publish()
        answers, missing, start = {self._rank: mine}, set(ranks) - {self._rank}, time.monotonic()
        while True:
            for rank in sorted(missing):
                post = self._read(rank)
                if topic in post.messages:
                    answers[rank] = post.messages[topic]
                if rank in answers or self._last_step_in(post) is not None:
                    missing.remove(rank)
            if missing <= silent or (waited := time.monotonic() - start) > seconds:
                return dict(sorted(answers.items())), missing
            time.sleep(min(waited / 4, _LONGEST_SLEEP))

    def _last_step_in(self, post: _Post) -> int | None:
        if post.closed:
            return 0
        return post.last_step if post.joins == self._post.joins else None

    def _publish(self) -> None:
        self._store.set(f"{self._prefix}{self._rank}", pickle.dumps(self._post))  # type: ignore[arg-type]

    def _read(self, rank: int) -> _Post:
        key = f"{self._prefix}{rank}"
        return pickle.loads(self._store.get(key)) if self._store.check([key]) else _Post()
