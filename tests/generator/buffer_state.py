"""Follows, while a script is written, on which ranks the buffers must be stock DDP's.

That is all ranks, with two exceptions. A forward under no_grad or in eval mode does not wait, so it
misses what was changed since the ranks last met. And where ranks run different numbers of training
forwards, or a forward on some ranks leaves them at odds about whether to send, stock would hang,
and there is nothing to compare with.
"""

import enum


class Buffers(enum.Enum):
    RIGHT = enum.auto()
    # Right, but taken in a forward that not all ranks ran. No one can tell whether a later change
    # came before or after that.
    ALONE = enum.auto()
    # Missed by a forward that does not wait. The next training forward makes up for it.
    OWED = enum.auto()
    # Until a training forward that all ranks run, and at which stock sends them.
    UNKNOWN = enum.auto()


class BufferState:
    def __init__(self, size, synchronised):
        self._ranks, self._synchronised = range(size), synchronised
        self._state = [Buffers.RIGHT] * size
        self._takes = [True] * size  # whether stock would send at the rank's next forward
        self._due = True  # whether rank 0 sends at its next training forward
        self._changed = set()  # on these ranks, since the ranks last met
        self._averaged = False  # by the script, since then
        self._apart = False  # some ranks have run a forward without the others, since then
        self.uneven = False  # the numbers of training forwards, since the last round

    def right_on(self):
        return [r for r in self._ranks if self._state[r] in (Buffers.RIGHT, Buffers.ALONE)]

    def right_everywhere(self):
        return len(self.right_on()) == len(self._ranks)

    def forward(self, ranks, training, synchronises):
        """Those ranks start a forward of the wrapper."""
        together = len(ranks) == len(self._ranks)
        self.uneven |= training and not together
        self._apart |= not together
        for rank in ranks if self._synchronised else ():
            if rank != 0:
                self._state[rank] = self._after_take(rank, training, together)
        if training and not self.uneven and all(self._takes):
            self._changed, self._averaged, self._apart = set(), False, False
        if 0 in ranks:
            self._due = synchronises if training else self._due or self._takes[0]
        for rank in ranks:
            self._takes[rank] = synchronises

    def change(self, ranks):
        self._changed.update(ranks)
        for rank in self._ranks:
            if self._state[rank] is not Buffers.RIGHT and {0, rank} & set(ranks):
                self._state[rank] = Buffers.UNKNOWN

    def average(self):
        """The script gives all ranks the same values, so a forward has nothing to miss."""
        changed = set(self._changed)
        self.change(self._ranks)
        self._changed, self._averaged = changed, True

    def round(self):
        self._changed, self._averaged, self._apart, self.uneven = set(), False, False, False

    def _after_take(self, rank, training, together):
        state, takes = self._state[rank], self._takes[rank]
        unsent = takes and not (self._takes[0] or self._due)
        if training and (self.uneven or unsent or (self._apart and not takes)):
            return Buffers.UNKNOWN
        if training:
            return Buffers.RIGHT if takes or state is not Buffers.UNKNOWN else state
        if not takes or state in (Buffers.OWED, Buffers.UNKNOWN):
            return state
        if self._changed & {0, rank}:
            return (
                Buffers.OWED
                if together and all(self._takes) and not self.uneven
                else Buffers.UNKNOWN
            )
        if together:
            return state
        return Buffers.UNKNOWN if self._averaged else Buffers.ALONE
