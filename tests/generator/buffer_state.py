"""Follows, while a script is written, on which ranks the buffers must be stock DDP's.

That is all ranks, for as long as they run the same forwards. Where a forward on some ranks leaves
them at odds about whether to send, or they run different numbers of training forwards, stock would
hang, and there is nothing to compare with. A training forward of all ranks puts that right.
"""


class BufferState:
    def __init__(self, size, synchronised):
        self._ranks, self._synchronised = range(size), synchronised
        self._right = [True] * size
        self._takes = [True] * size  # whether stock would send at the rank's next forward
        self._due = True  # whether rank 0 sends at its next training forward
        self._apart = False  # some ranks have run a forward without the others, since they last met
        self.uneven = False  # the numbers of training forwards, since the last round

    def right_on(self):
        return [rank for rank in self._ranks if self._right[rank]]

    def right_everywhere(self):
        return all(self._right)

    def forward(self, ranks, training, synchronises):
        """Those ranks start a forward of the wrapper."""
        together = len(ranks) == len(self._ranks)
        self.uneven |= training and not together
        self._apart |= not together
        for rank in ranks if self._synchronised else ():
            self._right[rank] = rank == 0 or self._is_right_after(rank, training)
        if training and not self.uneven and all(self._takes):
            self._apart = False
        if 0 in ranks:
            self._due = synchronises if training else self._due or self._takes[0]
        for rank in ranks:
            self._takes[rank] = synchronises

    def round(self):
        self._apart = self.uneven = False

    def _is_right_after(self, rank, training):
        takes = self._takes[rank]
        if not training:
            alike = not self._apart and takes == self._takes[0]
            return self._right[rank] and (alike or not takes)
        unsent = takes and not (self._takes[0] or self._due)
        if self.uneven or unsent or (self._apart and not takes):
            return False
        return takes or self._right[rank]
