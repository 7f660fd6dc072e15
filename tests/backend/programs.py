"""The generator of programs for the backend: collectives, groups, callbacks and pauses.

All members of a group issue the same calls from the same callbacks, but they pause and wait in
different places. Every call must still meet its like on the other ranks, and none may hang.
"""

import contextlib
import dataclasses
import functools
import itertools
from pathlib import Path

from hypothesis import strategies as st
from hypothesis.stateful import initialize, precondition, rule
from support import cards, search
from support.live_ranks import LiveRanks

_PRELUDE = f"""\
import sys
sys.path.append({str(Path(__file__).parents[1])!r})
from backend.calls import *
world = dist.group.WORLD"""

_SETUPS = [(2, "shm"), (2, "shm"), (3, "shm"), (2, "gloo"), (3, "gloo")]
# Most calls are alike, so that a wrong pairing goes unnoticed by the backend itself.
_KINDS = [
    *["sum"] * 9,
    *["min", "reduce", "broadcast", "all_gather", "reduce_scatter"],
    *["gather", "scatter", "all_to_all", "barrier"],
]
_LENGTHS = [2, 2, 2, 2, 7, 0]
# The longest outlasts the time for which a callback holds up its group before the ranks confer.
_PAUSES = [0.002, 0.002, 0.01, 0.01, 0.03, 0.03, 0.7]


@dataclasses.dataclass(frozen=True)
class Group:
    name: str
    ranks: tuple[int, ...]


def _indent(lines):
    return [f"    {line}" for line in lines]


class BackendPrograms(search.Generator):
    setups, kinds, on_gpus = _SETUPS, _KINDS, False

    def __init__(self, ranks_for):
        super().__init__()
        self._ranks_for = ranks_for
        self._numbers = itertools.count(1)
        self._lines, self._labels = [], set()
        self._started = []  # the group and the name of each asynchronous call outside callbacks
        self._futures = []  # the same for the futures that callbacks may be attached to

    @initialize(data=st.data())
    def begin(self, data):
        self._data = data
        self.ranks = self._ranks_for(*self._choose(self.setups))
        self._groups = [Group("world", tuple(range(self.ranks.size)))]
        self._start(self._groups[0])

    @precondition(lambda self: len(self._groups) < 3)
    @rule()
    def new_group(self):
        everyone = self._groups[0].ranks
        ranks = self._choose([everyone, *itertools.combinations(everyone, 2), everyone[-1:]])
        self._groups.append(group := Group(f"group{next(self._numbers)}", ranks))
        self._lines.append(f"{group.name} = dist.new_group({list(ranks)})")
        self._labels.add("with subgroups")
        self._start(group)

    @rule()
    def synchronous_call(self):
        group = self._choose(self._groups)
        kinds = [*_KINDS, *["ring"] * 2 * (len(group.ranks) > 1)]
        self._write(group.ranks, [f"{self._call(group, kinds)}.run().check()"])

    @rule()
    def asynchronous_call(self):
        self._start(self._choose(self._groups))

    @rule()
    def pause(self):
        self._lines.append(self._pause(self._groups[0], _PAUSES[:-1]))

    @rule()
    def wait_on_one_rank(self):
        """Later callbacks then run where they are attached, on that rank alone."""
        group, name = self._choose(self._started)
        wait = self._choose(["work.wait()", "work.get_future().wait()"])
        self._write([self._choose(group.ranks)], [f"{name}.{wait}", f"{name}.check()"])

    @rule()
    def callback_on_a_known_future(self):
        self._attach(*self._choose(self._futures))

    @rule()
    def callback_on_a_new_call(self):
        """The rank that pauses comes last, so the others attach theirs before the call ends."""
        group = self._choose(self._groups)
        self._lines.append(self._pause(group, _PAUSES[:-1]))
        self._attach(group, self._start(group))

    @rule()
    def callback_on_two_futures(self):
        group, first = self._choose(self._futures)
        second = self._choose([future for each, future in self._futures if each == group])
        self._attach(group, f"collect_all([{first}, {second}])")

    # NCCL's callbacks run where they are attached, so on GPUs none can wait for a later call.
    @precondition(lambda self: not self.on_gpus)
    @precondition(lambda self: "with a callback that waits for later" not in self._labels)
    @rule()
    def callback_that_waits_for_a_later_call(self):
        group, event = self._choose(self._groups), f"event{next(self._numbers)}"
        self._lines += [f"{event} = threading.Event()", self._pause(group, _PAUSES[:-1])]
        future, wait = self._start(group), f"wait_aside({event})"
        if self._choose([False, True]):
            # Where it ran at once it would not wait, and the ranks' calls would be in a deadlock.
            self._lines.append(f"{event}.gate = torch.futures.Future()")
            self._attach(group, f"collect_all([{future}, {event}.gate])", first=[wait])
            self._lines.append(
                f"threading.Thread(target={event}.gate.set_result, args=[0]).start()"
            )
        else:
            self._attach(group, future, last=[wait])
        self._write(group.ranks, [f"{self._call(group)}.run().check()", f"{event}.set()"])
        self._labels.add("with a callback that waits for later")

    def program(self):
        return self.ranks.standalone(self._text())

    def check(self):
        self.ranks.run(self._text())
        transport = self.ranks.env["BRIGADE_TRANSPORT"]
        return [f"on {self.ranks.size} ranks", f"over {transport}", *self._labels]

    def _text(self):
        # A callback adds what it leaves under way before its own future ends.
        ending = ["for future in futures:", "    future.wait()"]
        ending += ["for call in calls:", "    call.work.wait()", "    call.check()"]
        for group in self._groups[1:]:
            ending += self._only(group.ranks, [f"dist.destroy_process_group({group.name})"])
        return "\n".join(
            ["calls, futures = [], []", *self._lines, *ending, 'Call("barrier", 0, world, 0).run()']
        )

    def _choose(self, options):
        return self._data.draw(st.sampled_from(options))

    def _only(self, ranks, lines):
        if len(ranks) == self.ranks.size:
            return lines
        return [f"if rank in {list(ranks)}:", *_indent(lines)]

    def _write(self, ranks, lines):
        self._lines += self._only(ranks, lines)

    def _call(self, group, kinds=None):
        kind, length = self._choose(kinds or self.kinds), self._choose(_LENGTHS)
        return f"Call({kind!r}, {next(self._numbers)}, {group.name}, {length}{self._how()})"

    def _how(self):
        return ""

    def _pause(self, group, choices):
        ranks = self._choose([*([rank] for rank in group.ranks), list(group.ranks)])
        seconds = self._choose(_PAUSES[:3] if self.on_gpus else choices)
        if seconds == _PAUSES[-1]:
            self._labels.add("with a long pause in a callback")
        return f"pause({seconds}, {ranks})"

    def _start(self, group):
        """Writes an asynchronous call, and returns its future."""
        name = f"call{next(self._numbers)}"
        self._write(group.ranks, [f"calls.append({name} := {self._call(group)}.start())"])
        self._started.append((group, name))
        self._futures.append((group, future := f"{name}.work.get_future()"))
        return future

    def _attach(self, group, future, **lines):
        name = f"future{next(self._numbers)}"
        self._write(group.ranks, self._callback(group, future, name, depth=0, **lines))
        self._futures.append((group, name))

    def _callback(self, group, future, name, depth, first=(), last=()):
        body = list(first)
        for _ in range(self._choose([1, 2, 3])):
            body += self._statement(group, depth)
        attach = f"futures.append({name} := {future}.then(make_{name}))"
        return [f"def make_{name}(_):", *_indent([*body, *last]), attach]

    def _statement(self, group, depth):
        """Lines for a callback."""
        match self._choose(["run", "pause", "pause", "start", "wait", *["nest"] * (depth < 2)]):
            case "run":
                return [f"{self._call(group)}.run().check()"]
            case "pause":
                return [self._pause(group, _PAUSES), f"{self._call(group)}.run().check()"]
            case "start":
                return [f"calls.append({self._call(group)}.start())"]
            case "wait":
                other, name = self._choose(self._started)
                return self._only(other.ranks, [f"{name}.work.get_future().wait()"])
        inner = f"inner{next(self._numbers)}"
        start = f"calls.append({inner} := {self._call(group)}.start())"
        future = f"{inner}.work.get_future()"
        return [start, *self._callback(group, future, f"after_{inner}", depth + 1)]


class ProgramsOnGpus(BackendPrograms):
    """Each program also runs on torch's "nccl", where it must give the same values."""

    setups = tuple(
        (n, "shm", placement, "brigade") for n in (2, 3) for placement in cards.PLACEMENTS
    )
    # An asynchronous barrier ends on the host, so its callbacks would have no place among NCCL's.
    # And torch's future of a rooted call raises on all ranks but the root.
    kinds = tuple(kind for kind in _KINDS[6:] if kind not in ("barrier", "gather", "scatter"))
    on_gpus = True

    @rule()
    def rooted_call(self):
        group, name = self._choose(self._groups), f"call{next(self._numbers)}"
        call = self._call(group, ["gather", "scatter"])
        lines = [f"calls.append({name} := {call}.start())", f"{name}.check_aside(1)"]
        self._write(group.ranks, lines[: self._choose([1, 2])])

    @rule()
    def wait_on_side_streams(self):
        group, name = self._choose(self._started)
        ranks = self._choose([group.ranks, [self._choose(group.ranks)]])
        for number in range(self._choose([1, 2])):
            self._write(ranks, [f"{name}.check_aside({1 + number}, {self._choose([True, False])})"])
        self._labels.add("with a wait on a side stream")

    def check(self):
        setup = self.ranks.size, "shm", self.ranks.env["TEST_PLACEMENT"]
        for backend in "nccl", "brigade":
            self.ranks = self._ranks_for(*setup, backend)
            try:
                self.ranks.run(self._text())
            except search.Failure as failure:
                raise type(failure)(f'On "{backend}": {failure}') from None
        return [f"on {self.ranks.size} ranks", f"placed {setup[2]}", *self._labels]

    def _how(self):
        words = ["strided", "aside", "dropped", *["second"] * cards.GROUPS_SPAN_CARDS]
        chosen = [word for word in words if self._choose([False, True])]
        self._labels.update(f"with a call that is {word}" for word in chosen if word != "second")
        return f", {' '.join(chosen)!r}"


def run(count, gpus=False, **options):
    """Checks `count` programs, with `gpus` on 6 cards. The rest is as for `search.search`."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def ranks_for(size, transport, placement=None, backend="brigade"):
            env = {"BRIGADE_TRANSPORT": transport, **(cards.environment(placement) if gpus else {})}
            ranks = LiveRanks(size, backend=backend, env=env, prelude=_PRELUDE, timeout=20)
            return stack.enter_context(ranks)

        make = functools.partial(ProgramsOnGpus if gpus else BackendPrograms, ranks_for)
        return search.search(make, count, steps=6, **options)
