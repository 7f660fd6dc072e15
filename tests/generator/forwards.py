"""Writes a forward: the layers that each rank runs, and what it returns."""

import dataclasses

from generator.models import OUTPUTS
from generator.script import SPARSE, Stock, by_rank

_OUTPUTS = [(None, Stock.RIGHT)] * 6 + [
    (name, Stock.RIGHT if name in ("tuple", "dict", "dataclass") else Stock.WITHOUT_FLAG)
    for name in (*OUTPUTS, "stash")
]


@dataclasses.dataclass
class Forward:
    """What the statements around a forward ask of it."""

    call: str = "model({})"
    ranks: list | None = None  # all
    sync: bool = True  # outside no_sync()
    grad: bool = True
    training: bool = True
    wrapped: bool = True  # through the wrapper
    averages: bool = True  # so stock needs its flag for a layer that is left out
    checkpoints: tuple = ("checkpoint", "reentrant")
    through: str | None = None  # a layer that must run
    may_be_empty: bool = False
    may_sync: bool = False  # all ranks' backwards pass all of it, so it may hold a SyncBatchNorm
    input_grad: bool = False
    blind: bool = False  # so that it reads no buffer
    guilty: tuple = ()  # the ranks whose backward raises
    reentrant_on_stock: Stock = Stock.WITHOUT_FLAG


def write_loss(script, forward, name="loss"):
    """Writes `name = ...`, which also leaves the input in x."""
    output = None if script.scripted else script.pick(_OUTPUTS)
    call = begin(script, forward, "" if output is None else f", output={output!r}")
    with script.block(None if forward.sync else "with model.no_sync():"):
        if output == "stash":
            script.write(call, f"{name} = loss_of(net.y)")
        else:
            unpack = "{}" if output is None else OUTPUTS[output][1]
            script.write(f"{name} = loss_of({unpack.format(call)})")


def begin(script, forward, keywords=""):
    """Writes `x = ...`, takes note of what the forward will do, and returns its call."""
    ranks = forward.ranks or script.ranks
    paths = [_layers(script, forward)] * script.size
    skipping = Stock.WRONG if script.layers(SPARSE) else Stock.NEEDS_FLAG
    if script.dare(4, skipping if forward.averages else Stock.RIGHT):
        paths = [_layers(script, forward, vary=True) for _ in script.ranks]
    script.graphs_differed |= forward.ranks is not None or paths != [paths[0]] * script.size
    words = [list(path) for path in paths]
    extras = not script.scripted and _decorate(script, forward, words)
    grad = forward.input_grad or extras or not all(paths) or script.one_in(4)
    script.write(f"x = job.data({'grad=True' * grad})")

    if forward.wrapped:
        synchronises = forward.grad and forward.sync
        script.buffers.forward(ranks, forward.grad and forward.training, synchronises)
        script.armed.update(ranks if synchronises else ())
    if forward.blind or not script.buffers.right_everywhere():
        keywords += ", blind=True"

    inputs = f"x, {by_rank([' '.join(path) for path in words])}"
    if forward.call.startswith("functional_call"):
        return forward.call.format(f"({inputs}), dict({keywords[2:]})")
    return forward.call.format(inputs + keywords)


def _layers(script, forward, vary=False):
    every, trained = list(script.kinds), script.trained()
    if not vary:
        return every
    if forward.may_be_empty and not script.frozen and script.dare(6, Stock.WRONG):
        return []
    path = [forward.through or script.choose(trained)]
    for _ in range(script.choose(range(len(every) + 1))):
        path.insert(len(path) % 2 * len(path), script.choose(every))
    return path


def _decorate(script, forward, paths):
    """Adds checkpoints, pauses and hooks to the paths. True if it has added any."""
    before = sum(map(len, map("".join, paths)))
    if forward.checkpoints and script.one_in(4):
        name = script.choose(list(script.kinds))
        again = script.layers({"tied"}) or any(path.count(name) > 1 for path in paths)
        reentrant = Stock.WRONG if again else forward.reentrant_on_stock
        # A hook is refused a gradient that comes in parts, unless it always has.
        whole = "hook" in script.options
        hows = ["checkpoint"] if whole and reentrant is Stock.WRONG else forward.checkpoints
        how = script.pick([(how, reentrant if how == "reentrant" else Stock.RIGHT) for how in hows])
        twice = how == "reentrant" and not whole and script.dare(3, Stock.WRONG)
        for path in paths:
            path += [name] * (twice and name in path)
            path[:] = [f"{how}:{word}" if word == name else word for word in path]
    words = [f"fail:{rank}" for rank in forward.guilty]
    if script.one_in(5):
        rank = script.choose(script.ranks)
        # Stock closes with a nested backward that holds the last gradient, and a hook could tell.
        nested = any(word.startswith("reentrant") for path in paths for word in path)
        peek = ("peek", Stock.WRONG if nested else Stock.RIGHT)
        pauses = [(f"{how}:{rank}", Stock.RIGHT) for how in ("pause", "stall")]
        words.append(script.pick([peek, peek, *pauses]))
    if script.placement:
        words += _on_gpus(script, forward, paths)
    for word in words:
        position = script.choose(range(len(script.kinds) + 1))
        for path in paths:
            path.insert(position, word)
    return sum(map(len, map("".join, paths))) > before


def _on_gpus(script, forward, paths):
    """Moves a layer to a side stream, and returns further words."""
    if script.one_in(3):
        name = script.choose(list(script.kinds))
        for path in paths:
            path[:] = [f"side:{word}" if word == name else word for word in path]
    # These options say that all ranks' backwards make their calls in one order.
    vouched = {"hook", "static_graph"} & script.options.keys()
    # A rank that is a forward ahead may be waiting for buffers, until rank 0's backward starts.
    if not forward.may_sync or (vouched and script.graphs_differed) or script.buffers.uneven:
        return []
    return ["sync"] * script.dare(4, Stock.WRONG if script.graphs_differed else Stock.RIGHT)
