"""The generator of training scripts. Each rule adds a piece, and the whole runs on real ranks.

Where stock DDP is right it is the oracle, and elsewhere one process is. A third of the scripts
hold only what stock gets right, since few long scripts would by chance. So do those that run under
`brigade run`, and training loops, which are about the optimizer.
"""

import contextlib
import functools
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

from generator import (
    asides,
    changes,
    commands,
    gradients,
    loops,
    states,
    steps,
    streams,
    surroundings,
    unedited,
    wrapping,
)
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


class Setup(NamedTuple):
    size: int
    transport: str = "shm"
    threads: int = 0
    placement: str | None = None
    command: int | None = None  # an index of commands.COMMANDS


# Gloo takes several times as long as shared memory.
_SETUPS = [
    *[Setup(2)] * 8,
    *[Setup(3)] * 6,
    *[Setup(2, threads=1), Setup(3, threads=1)],
    *[Setup(2, "gloo"), Setup(2, "gloo"), Setup(3, "gloo")],
]
_COMMANDS = [
    Setup(3 if index == 3 else 2, command=index) for index in range(len(commands.COMMANDS))
]
_SETUPS_ON_GPUS = [
    Setup(size, placement=placement)
    for size in (2, 2, 3)
    for placement in ["own", *cards.PLACEMENTS]
]
_COMMANDS_ON_GPUS = [Setup(2, placement="own", command=3), Setup(2, placement="unset", command=4)]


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


def _is_unedited(script):
    return script.command is not None


def _may_attach(script):
    return _is_unedited(script) and not script.scripted


def _surround(script):
    pieces = [surroundings.observe] * 6 * _is_unedited(script)
    if not _is_unedited(script) and script.optimizer is None:
        pieces += [surroundings.monitor] * 3
    pieces += [surroundings.sum_in_a_handler] + [surroundings.fork] * (not script.placement)
    pieces += [surroundings.run_a_copy] * 2 * surroundings.may_copy(script)
    script.choose(pieces)(script)


def _go_apart(script):
    """Only torch's optimizers take steps that some ranks leave out."""
    script.choose([loops.skip_on_some_ranks, *[loops.uneven_inputs] * _may_join(script)])(script)


def _may_go_apart(script):
    free = script.on_nonfinite is None and "check_replicas_every" not in script.options
    return free and not script.optimizer.sharded


class Scripts(search.Generator):
    """What the generators have in common: all but their rules."""

    def __init__(self, setups, ranks_for, oracles_only):
        super().__init__()
        self._setups, self._ranks_for, self._oracles_only = setups, ranks_for, oracles_only

    @initialize(data=st.data())
    def start(self, data):
        self.setup = setup = data.draw(st.sampled_from(self._setups))
        self.ranks = self._ranks_for(setup)
        command = None if setup.command is None else commands.COMMANDS[setup.command]
        self.script = Script(setup.size, command is not None, setup.placement, command)
        self.script.data = data
        self.begin(self.script)
        self._pauses = [
            (self.script.choose(range(100)) / 100, self.script.choose(self.script.ranks))
            for _ in range(self.script.choose([0, 1, 1, 2, 3]))
        ]

    surround = _piece(_surround)
    attach_expert = _piece(changes.attach_expert, _may_attach)

    @functools.cached_property
    def _text(self):
        script = self.script
        script.data = None
        self.end(script)
        for place, rank in self._pauses:
            script.insert(place, f"job.pause({rank})")
        oracle = '"one process", subject="stock"' if self._oracles_only else repr(self._oracle())
        flag = ", find_unused_parameters=True" * (script.stock is Stock.NEEDS_FLAG)
        check = f"check(script, {oracle}{flag})"
        if _is_unedited(script):
            check = f"check_unedited(script, {script.command}{flag})"
        return "\n".join(["def script(job, rank):", *script.lines, "", f"result = {check}"])

    def _oracle(self):
        return "one process" if self.script.stock is Stock.WRONG else "stock"

    def program(self):
        return self.ranks.standalone(f'{self._text}\nassert not result, ": ".join(result)')

    def subject(self):
        if _is_unedited(self.script):
            options = sorted(self.script.command.keys() & {"optim", "monitor"})
            return " --".join(["brigade run", *options])
        return "brigade.optim" if "job.optim." in self._text else "the wrapper"

    def check(self):
        for difference in filter(None, self.ranks.run(self._text)):
            raise search.Failure.of_kind(*difference)
        setup = self.setup
        where = f"placed {setup.placement}" if setup.placement else f"over {setup.transport}"
        marks = [f"with {label}" for label, mark in _MARKS.items() if re.search(mark, self._text)]
        against = f"against {self._oracle()}"
        return [against, f"of {self.subject()}", f"on {setup.size} ranks", where, *marks]


_MARKS = {
    "a side stream": r"side:|aside",
    "SyncBatchNorm": r"\bsync\b",
    "a scaler": "scaler",
    "record_stream": "CopiesAside",
    "a metric": "metric",
    "a monitor": "job.monitor",
    "a NaN": "spoiling",
    "a fork": "job.fork",
    "held state": "held0",
    "uneven edits": "alike=False",
}


class TrainingScripts(Scripts):
    """Scripts about the wrapper."""

    def begin(self, script):
        script.for_stock |= self._oracles_only or script.one_in(3)
        wrapping.wrap(script)

    def end(self, script):
        """A last, simple step shows whatever the rules have left behind."""
        steps.simple_step(script)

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


class ScriptsOnGpus(TrainingScripts):
    step_aside = _piece(streams.step_aside)
    read_aside = _piece(streams.read_aside)
    step_with_a_metric = _piece(streams.step_with_a_metric)
    scaled_step = _piece(streams.scaled_step)


class TrainingLoops(Scripts):
    """Scripts about the optimizer, which is torch's on the oracle."""

    def begin(self, script):
        script.for_stock = True
        wrapping.wrap(script, for_loop=True)
        loops.make_optimizer(script)
        if not script.one_in(4):
            loops.train(script)

    end = staticmethod(loops.last_step)

    train, train_more = (_piece(loops.train) for _ in range(2))
    hold, hold_more = (_piece(states.hold) for _ in range(2))
    use, use_more = (_piece(states.use, lambda script: script.held) for _ in range(2))
    edit = _piece(states.edit)
    replace = _piece(states.replace)
    change_optimizer = _piece(loops.make_optimizer)
    extend = _piece(loops.extend)
    go_apart = _piece(_go_apart, _may_go_apart)
    monitor = _piece(loops.monitor, lambda script: not _is_unedited(script))
    spoil = _piece(loops.spoil)


def run(
    count,
    about="wrapper",
    oracles_only=False,
    prelude="",
    gpus=False,
    launch=False,
    timeout=TIMEOUT,
    **options,
):
    """Checks `count` scripts `about` the "wrapper" or the "optimizer".

    The further options and the result are those of `search.search`. With `oracles_only`, stock DDP
    runs in brigade's place, and one process is its oracle. With `gpus` the scripts run on 6 cards,
    and stock is on NCCL. With `launch` all run under the real `brigade run` and torchrun. `prelude`
    is code that each rank runs first, and `timeout` is the default group's.
    """
    setups, under_command = (_SETUPS_ON_GPUS, _COMMANDS_ON_GPUS) if gpus else (_SETUPS, _COMMANDS)
    if about == "optimizer":
        make, under_command = TrainingLoops, under_command * (4 if gpus else 2)
        setups = [one for one in setups if one.placement != "pair" or cards.GROUPS_SPAN_CARDS]
    else:
        make = ScriptsOnGpus if gpus else TrainingScripts
    setups = under_command if launch else setups + under_command * (not oracles_only)
    with contextlib.ExitStack() as stack:
        ranks_for = _starter(stack, f"{_PRELUDE}\n{prelude}".strip(), launch, timeout)
        make = functools.partial(make, setups, ranks_for, oracles_only)
        return search.search(make, count, steps=6, **options)


def _starter(stack, prelude, launch, timeout):
    """Returns a function that gives a setup's ranks. They end with the stack."""
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="brigade-seen-"))

    @functools.cache
    def live(setup, backend="brigade", entry="", **env):
        env |= {"BRIGADE_TRANSPORT": setup.transport, "BRIGADE_THREADS": str(setup.threads)}
        env |= cards.environment(setup.placement) if setup.placement else {}
        options = {"backend": backend, "entry": entry, "prelude": prelude, "timeout": timeout}
        return stack.enter_context(LiveRanks(setup.size, env=env, **options))

    def ranks_for(setup):
        if setup.command is None:
            return live(setup)
        words = commands.words(commands.COMMANDS[setup.command])
        backend, setup = "nccl" if setup.placement else "gloo", setup._replace(command=None)
        entry = f"from generator import commands\ncommands.enter({words})"
        ours = live(setup, backend, entry, TEST_SEEN=folder)
        stock = live(setup, backend, TEST_SEEN=folder, TEST_ORACLE="1")
        return (unedited.Launched if launch else unedited.Forked)(ours, stock, words)

    return ranks_for
