"""The generator of training scripts. Each rule adds a piece, and the whole runs on real ranks.

Where stock DDP is right it is the oracle, and elsewhere one process is. A third of the scripts
hold only what stock gets right, since few long scripts would by chance.
"""

import contextlib
import functools
import re
from pathlib import Path

from generator import asides, changes, gradients, steps, streams, wrapping
from generator.on_ranks import TIMEOUT
from generator.script import SPARSE, WITH_BUFFERS, Script, Stock
from hypothesis import strategies as st
from hypothesis.stateful import initialize, precondition, rule
from support import cards, search
from support.live_ranks import LiveRanks

_PRELUDE = f"""\
import sys
sys.path.append({str(Path(__file__).parents[1])!r})
from generator.runtime import *
prepare()"""

# Ranks, their transport, and their threads. Gloo takes several times as long as shared memory.
_SETUPS = [
    *[(2, "shm", 0)] * 8,
    *[(3, "shm", 0)] * 6,
    *[(2, "shm", 1), (3, "shm", 1)],
    *[(2, "gloo", 0), (2, "gloo", 0), (3, "gloo", 0)],
]
_SETUPS_ON_GPUS = [
    (size, "shm", 0, placement) for size in (2, 2, 3) for placement in ["own", *cards.PLACEMENTS]
]


def _piece(write, when=lambda script: True):
    """A rule that calls `write(script)`."""

    def add(self, data):
        self.script.data = data
        write(self.script)

    add.__name__ = write.__name__
    return precondition(lambda self: when(self.script))(rule(data=st.data())(add))


def _meet(script):
    script.write("job.barrier()")


def _descend(script):
    script.write("descend(net)")


def _let_go(script):
    script.write("job.kept.clear()")


def _trifle(script):
    script.choose([_meet, _let_go, *[_descend] * script.equal_gradients])(script)


def _may_join(script):
    right = script.stock is not Stock.WRONG and script.buffers.right_everywhere()
    return right and not script.armed and not script.layers(SPARSE)


def _may_bypass(script):
    return script.allows(Stock.WITHOUT_FLAG) and len(script.armed) < script.size


def _may_do_anything(script):
    return script.allows(Stock.WRONG) and not script.scripted


class TrainingScripts(search.Generator):
    setups = _SETUPS

    def __init__(self, ranks_for, oracles_only):
        super().__init__()
        self._ranks_for, self._oracles_only = ranks_for, oracles_only

    @initialize(data=st.data())
    def wrap(self, data):
        self.ranks = self._ranks_for(*data.draw(st.sampled_from(self.setups)))
        for_stock = self._oracles_only or data.draw(st.sampled_from([False, False, True]))
        self.script = Script(self.ranks.size, for_stock, self.ranks.env.get("TEST_PLACEMENT"))
        self.script.data = data
        wrapping.wrap(self.script)
        self._pauses = [
            (self.script.choose(range(100)) / 100, self.script.choose(self.script.ranks))
            for _ in range(self.script.choose([0, 1, 1, 2, 3]))
        ]

    # Hypothesis gives rules no weights, so the one that matters most is here four times.
    step, second_step, third_step, fourth_step = (_piece(steps.step) for _ in range(4))
    failing_step = _piece(steps.failing_step, _may_do_anything)
    evaluate = _piece(asides.evaluate)
    probe = _piece(asides.probe)
    bypass = _piece(asides.bypass, _may_bypass)
    keep = _piece(gradients.keep)
    edit = _piece(gradients.edit)
    hook = _piece(gradients.hook)
    edit_buffers = _piece(changes.edit_buffers, lambda script: script.layers(WITH_BUFFERS))
    freeze = _piece(changes.freeze, lambda script: len(script.kinds) > 1)
    change_model = _piece(changes.change_model, _may_do_anything)
    trifle = _piece(_trifle)

    @precondition(lambda self: _may_join(self.script) and not self._oracles_only)
    @rule(data=st.data())
    def uneven_inputs(self, data):
        self.script.data = data
        steps.uneven_inputs(self.script)

    @functools.cached_property
    def _text(self):
        """A last, simple step shows whatever the rules have left behind."""
        script = self.script
        script.data = None
        steps.simple_step(script)
        for place, rank in self._pauses:
            script.insert(place, f"job.pause({rank})")
        oracle = '"one process", subject="stock"' if self._oracles_only else repr(self._oracle())
        flag = ", find_unused_parameters=True" * (script.stock is Stock.NEEDS_FLAG)
        check = f"result = check(script, {oracle}{flag})"
        return "\n".join(["def script(job, rank):", *script.lines, "", check])

    def _oracle(self):
        return "one process" if self.script.stock is Stock.WRONG else "stock"

    def program(self):
        return self.ranks.standalone(f'{self._text}\nassert not result, ": ".join(result)')

    def check(self):
        for difference in filter(None, self.ranks.run(self._text)):
            raise search.Failure.of_kind(*difference)
        return [f"against {self._oracle()}", f"on {self.ranks.size} ranks", *self._labels()]

    def _labels(self):
        return [f"over {self.ranks.env['BRIGADE_TRANSPORT']}"]


class ScriptsOnGpus(TrainingScripts):
    setups = _SETUPS_ON_GPUS

    step_aside = _piece(streams.step_aside)
    read_aside = _piece(streams.read_aside)
    step_with_a_metric = _piece(streams.step_with_a_metric)
    scaled_step = _piece(streams.scaled_step)

    def _labels(self):
        marks = {"a side stream": "side", "SyncBatchNorm": r"\bsync\b", "a scaler": "scaler"}
        marks |= {"record_stream": "CopiesAside", "a metric": "metric"}
        found = [f"with {label}" for label, mark in marks.items() if re.search(mark, self._text)]
        return [f"placed {self.script.placement}", *found]


def run(count, oracles_only=False, prelude="", gpus=False, **options):
    """Checks `count` scripts. The options and the result are those of `search.search`.

    With `oracles_only`, stock DDP runs in brigade's place, and one process is its oracle.
    With `gpus` the scripts run on 6 cards, and stock is on NCCL. `prelude` is code that each rank
    runs first.
    """
    prelude = f"{_PRELUDE}\n{prelude}".strip()
    with contextlib.ExitStack() as stack:

        @functools.cache
        def ranks_for(size, transport, threads, placement=None):
            env = {"BRIGADE_TRANSPORT": transport, "BRIGADE_THREADS": str(threads)}
            env |= cards.environment(placement) if placement else {}
            return stack.enter_context(LiveRanks(size, env=env, prelude=prelude, timeout=TIMEOUT))

        make = functools.partial(
            ScriptsOnGpus if gpus else TrainingScripts, ranks_for, oracles_only
        )
        return search.search(make, count, steps=6, **options)
