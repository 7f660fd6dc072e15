"""Writes a script's first lines: the model, and the wrapper with its options."""

import inspect

import torch
from generator.buffer_state import BufferState
from generator.commands import PLANNED_LAYERS
from generator.models import LAYERS
from generator.script import SPARSE, WITH_BUFFERS, Stock
from torch.nn.parallel import DistributedDataParallel as StockDDP

_FIRST = ["dense", "dense", "dense", "fp32", "bf16", "fp16"]
_OTHERS = [*LAYERS, "norm", "norm", "shift", "shift", "constant", "counter"]
_PLAIN = ["dense", "long", "long", "fp32", "tied", "frozen", "ignored", "odd", "norm"]
_WRONG_ON_STOCK = {"wide", "wide sparse", "added sparse"}
_BUFFER_OPTIONS = [{}] * 6 + [
    {name: value}
    for name in ("broadcast_buffers", "forward_sync_buffers")
    for value in (False, True)
    if name in inspect.signature(StockDDP).parameters
]
_HARMLESS = [
    {},
    {},
    {"find_unused_parameters": True},
    {"gradient_as_bucket_view": True},
    {"static_graph": True},
    {"check_replicas_every": 1},
    {"check_replicas_every": 2, "static_graph": True, "gradient_as_bucket_view": True},
    {"dim": 1},
    {"group": "torch's"},
    {"group": "mesh"},
]
if "batched_grad_copy" in inspect.signature(StockDDP).parameters:
    _HARMLESS.append({"batched_grad_copy": True})


class Code(str):
    __repr__ = str.__str__


def wrap(script, for_loop=False):
    """A script under `brigade run` gives only stock's options, and the command may give more."""
    if "plan" in script.options:
        script.kinds.update(PLANNED_LAYERS)
    else:
        (_choose_plain_model if for_loop else _choose_model)(script)
    unedited = script.command is not None
    options = dict(script.choose(_BUFFER_OPTIONS))
    harmless = [one for one in _HARMLESS if not unedited or "check_replicas_every" not in one]
    options.update(script.choose(harmless))
    if script.one_in(8):
        options["init_sync"] = False
    if script.one_in(3):
        options["subclass"] = True
    seed = "rank" if options.get("init_sync", True) else "0"
    kinds = _arguments(script.kinds)
    net = f"jit.script(Chain({seed}{kinds}))" if script.scripted else f"Net(job, {seed}{kinds})"
    options.update(script.choose([{}, {"bucket_cap_mb": 1e-4}]) if unedited else _cuts(script, net))
    script.options = options | script.options
    options.update(arithmetic := _arithmetic(script))
    script.options |= arithmetic
    script.sums = arithmetic.get("hook") == "sum" or not script.options.get("average", True)
    script.write(f"net = {net}", f"model = job.wrap(net{_arguments(options)})")

    sends = options.get("broadcast_buffers", True) and options.get("forward_sync_buffers", True)
    script.buffers = BufferState(script.size, bool(sends and script.layers(WITH_BUFFERS)))


def _choose_model(script):
    if script.one_in(25):
        script.scripted, script.kinds = True, {"a": "dense", "b": script.choose(["dense", "shift"])}
        return
    script.kinds["a"] = script.choose(_FIRST)
    wrong = _WRONG_ON_STOCK | SPARSE if script.placement else _WRONG_ON_STOCK  # NCCL refuses those
    for name in "bcd"[: script.choose([0, 1, 1, 1, 2, 2, 2, 3])]:
        script.kinds[name] = script.pick(
            [(kind, Stock.WRONG if kind in wrong else Stock.RIGHT) for kind in _OTHERS]
        )
    script.frozen = set(script.layers({"frozen"}))


def _choose_plain_model(script):
    """One that every optimizer takes."""
    script.kinds["a"] = script.choose(["dense", "dense", "dense", "fp32"])
    for name in "bc"[: script.choose([0, 1, 1, 2])]:
        script.kinds[name] = script.choose(_PLAIN)
    script.frozen = set(script.layers({"frozen"}))


def _cuts(script, net):
    return script.choose(
        [
            {},
            {"bucket_tensors": 1},
            {"bucket_tensors": 1},
            {"bucket_tensors": 3},
            {"bucket_cap_mb": 1e-4},
            {"bucket_cap_mb": "auto"},
            {"bucket_splits": [0]},
            {"bucket_splits": [0, 2] if script.trained()[1:] else [1]},
            {"plan": Code(net)},  # that of another wrapper of such a model
        ]
    )


def _arithmetic(script):
    glob = f"layers.{script.trained()[-1]}.*"
    choices = [({}, Stock.RIGHT)] * 12 + [
        ({"accumulate": "native"}, Stock.RIGHT),
        ({"wire_dtype": torch.bfloat16}, Stock.RIGHT),
        ({"wire_dtype": torch.float16, "accumulate": "fp32", "wire_allow": glob}, Stock.RIGHT),
        ({"wire_dtype": torch.bfloat16, "wire_deny": glob}, Stock.RIGHT),
        ({"average": False}, Stock.WRONG),
    ]
    if script.layers({"table", *SPARSE}):
        choices += [({"wire_dtype": torch.float16, "wire_deny": Code("nn.Embedding")}, Stock.RIGHT)]
    if script.command is not None:
        choices = [({}, Stock.RIGHT)] * 12
    refused = script.options.keys() & {"wire_dtype", "average"}
    refused = refused or (script.placement and script.layers(SPARSE))  # by NCCL, as on stock
    if script.options.get("bucket_cap_mb") != "auto" and script.has_stock and not refused:
        hooks = ["plain", "builtin", "slow"] + ["fp16"] * (not script.layers({"odd", *SPARSE}))
        stock = Stock.WRONG if script.layers(SPARSE) else Stock.RIGHT
        choices += [({"hook": hook}, stock) for hook in hooks]
        choices += [({"hook": "sum"}, Stock.RIGHT)] * (6 if script.layers(SPARSE) else 1)
    return script.pick(choices)


def _arguments(options):
    return "".join(f", {name}={value!r}" for name, value in options.items())
