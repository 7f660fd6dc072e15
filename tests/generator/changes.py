"""Writes changes to a model's buffers and parameters."""

from generator import steps
from generator.script import SPARSE, WITH_BUFFERS, Stock

_BUFFER_EDITS = [
    "for b in net.buffers(): b.add_(rank + 1)",
    "for b in net.buffers(): b.data.add_(rank + 1)",
    "for b in net.buffers(): through_numpy(b).add_(rank + 1)",
    "for layer in net.layers.children():\n"
    "    for name, b in list(layer.named_buffers()): setattr(layer, name, b + rank + 1)",
]
_NEW_KINDS = ["dense", "table", "sparse", "fp32", "frozen", "norm", "shift"]


def edit_buffers(script):
    if script.buffers.right_everywhere() and script.one_in(3):
        script.write(
            "for b in net.buffers():",
            "    if b.is_floating_point():",
            "        job.all_reduce(b)",
            "        b /= job.size",
        )
    else:
        ranks = script.some_ranks() if script.one_in(2) else script.ranks
        with script.on(ranks):
            script.write(*script.choose(_BUFFER_EDITS).split("\n"))
    script.see()


def freeze(script):
    """Freezes or unfreezes a layer. One always stays trainable."""
    name = script.choose([name for name, kind in script.kinds.items() if kind != "expert"])
    layer = f"net.layers.{name}"
    stock = Stock.WRONG if name in script.frozen or script.layers(SPARSE) else Stock.NEEDS_FLAG
    if not script.allows(stock) or script.trained() == [name]:
        return
    script.stock |= stock
    script.write(f"for p in {layer}.parameters(): p.requires_grad_({name in script.frozen})")
    if name not in script.frozen:
        script.write(f"for p in {layer}.parameters(): p.grad = None")
    script.frozen ^= {name}


def change_model(script):
    """New parameters start from each rank's own values. A step follows at once."""
    script.stock |= Stock.WRONG
    loose = [
        name
        for name, kind in script.kinds.items()
        if kind not in {*WITH_BUFFERS, "ignored"} and name != "a" and script.trained() != [name]
    ]
    tables = script.layers({"table", *SPARSE})
    change = script.choose(
        ["add", "parameter", "convert", "add in forward"]
        + ["replace", "remove"] * bool(loose)
        + ["grow"] * 3 * bool(tables)
    )
    unused = next(name for name in "bcdefghijklmnopq" if name not in script.kinds)
    if change == "add in forward":
        script.kinds[unused] = "dense"
        script.write(f"add_in_forward(net, {unused!r}, LAYERS['dense'](random_from(rank)))")
        return steps.simple_step(script)
    if change == "grow":
        in_place = script.one_in(2)
        if in_place:  # a graph that lives on would hold the parameter to its old shape
            script.write("loss = first = second = slope = weights = net.y = None")
        table = f"net.layers.{script.choose(tables)}"
        script.write(f"{table}.grow(random_from(rank), in_place={in_place})")
    elif change == "parameter":
        script.write("a = net.layers.a", "a.weight = nn.Parameter(a.weight.detach() + rank / 4)")
    elif change == "convert":
        dtype = script.choose(["float32", "float64", "bfloat16"])
        script.write("job.drop_pointers()", f"net.layers.a.to(torch.{dtype})")
    elif change == "remove":
        name = script.choose(loose)
        script.write(f"del net.layers[{name!r}]")
        del script.kinds[name]
        script.frozen.discard(name)
    else:
        _put_layer(script, unused if change == "add" else script.choose(loose))
    steps.step(script, plain=True)


def attach_expert(script):
    """Under `brigade run`, as on stock, a late layer that differs by rank stays each rank's own."""
    name = next(name for name in "cefghijklm" if name not in script.kinds)
    script.kinds[name] = "expert"
    script.write(f"net.attach_expert({name!r}, rank)")


def _put_layer(script, name):
    hook = script.options.get("hook")
    # A hook hands a sparse gradient to the backend. NCCL takes none, and torch adds none in fp16.
    refused = SPARSE if hook == "fp16" or (hook and script.placement) else ()
    kind = script.kinds[name] = script.choose([kind for kind in _NEW_KINDS if kind not in refused])
    script.write(f"net.layers[{name!r}] = LAYERS[{kind!r}](random_from(rank))")
    (script.frozen.add if kind == "frozen" else script.frozen.discard)(name)
