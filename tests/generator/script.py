"""A script while it is being written: its text, and what is true at its end."""

import contextlib
import enum
import functools

from hypothesis import strategies as st
from support import cards

WITH_BUFFERS = {"norm", "shift", "constant", "counter"}
SPARSE = {"sparse", "added sparse", "wide sparse"}


class Stock(enum.Flag):
    """What stock DDP makes of a piece of a script. The flag is `find_unused_parameters`."""

    RIGHT = 0
    NEEDS_FLAG = 1
    WITHOUT_FLAG = 2
    WRONG = 3


_below = functools.cache(lambda count: st.integers(0, count - 1))


class Script:
    def __init__(self, size, for_stock, placement=None, command=None):
        self.size, self.ranks = size, list(range(size))
        self.placement = placement  # on GPUs: see support/cards.py
        self.command = command  # the options of `brigade run`, if it runs under that
        self.for_stock = for_stock  # so nothing is chosen that stock gets wrong
        self.has_stock = placement != "pair" or cards.GROUPS_SPAN_CARDS
        self.stock = Stock.RIGHT if self.has_stock else Stock.WRONG
        self.lines, self._depth = [], 1
        self.data = None  # Hypothesis's. Without it every choice is the first.

        self.kinds = {}  # of the layers, by name
        self.frozen = set()
        self.scripted = False
        self.options = dict(command or {})  # the wrapper's
        self.sums = False  # in place of the mean
        self.buffers = None
        self.armed = set()  # the ranks with a synchronised forward that no backward has used up
        self.equal_gradients = True
        self.joining = False
        self.graphs_differed = False  # between ranks, at some point

        self.optimizer = None  # in a training loop
        self.held = []  # of its state
        self.uneven = False  # whether ranks have made different edits to weights or to state
        self.on_nonfinite = None  # the monitor's

    def choose(self, choices):
        """One of a list, in which the first is the simplest."""
        if self.data is None or len(choices) == 1:
            return choices[0]
        return choices[self.data.draw(_below(len(choices)))]

    def one_in(self, count):
        return self.choose(range(count)) == count - 1

    def allows(self, stock):
        return not (self.for_stock and self.has_stock) or self.stock | stock is not Stock.WRONG

    def pick(self, choices):
        """One of those that are allowed, from pairs of a choice and what stock makes of it."""
        choice, stock = self.choose([pair for pair in choices if self.allows(pair[1])])
        self.stock |= stock
        return choice

    def dare(self, count, stock):
        """True one time in `count`, if that is allowed."""
        if dares := self.allows(stock) and self.one_in(count):
            self.stock |= stock
        return dares

    def write(self, *lines):
        self.lines += ["    " * self._depth + line for line in lines]

    def insert(self, place, line):
        """Puts a line before the one that is this share of the way through the script."""
        index = int(place * len(self.lines))
        following = self.lines[index]
        self.lines.insert(index, following.removesuffix(following.lstrip()) + line)

    @contextlib.contextmanager
    def block(self, head):
        """Indents what is written under `head`, unless that is None."""
        if head is not None:
            self.write(head)
        self._depth += head is not None
        yield
        self._depth -= head is not None

    def on(self, ranks):
        return self.block(None if len(ranks) == self.size else f"if rank in {ranks}:")

    def some_ranks(self):
        """Not all, and not none."""
        chosen = self.choose(range(1, 2**self.size - 1))
        return [rank for rank in self.ranks if chosen >> rank & 1]

    def see(self):
        known = "" if self.buffers.right_everywhere() else f", buffers_on={self.buffers.right_on()}"
        self.write(f"job.see(net{known})")

    def layers(self, kinds):
        return [name for name, kind in self.kinds.items() if kind in kinds]

    def trained(self):
        """The layers with a parameter whose gradient is averaged."""
        own = self.frozen.union(self.layers({"ignored", "expert"}))
        return [name for name in self.kinds if name not in own]

    def part(self):
        """The model or one of its layers."""
        return self.choose(["net", *(f"net.layers.{name}" for name in self.kinds)])


def by_rank(values):
    return repr(values[0]) if len(set(values)) == 1 else f"{list(values)}[rank]"
