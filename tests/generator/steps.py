"""Writes training steps: forwards and backwards that all ranks run, and that end in a mean."""

from generator import gradients
from generator.forwards import Forward, begin, write_loss
from generator.optimizers import OPTIMIZERS
from generator.script import SPARSE, Stock, by_rank


def step(script, plain=False):
    """With `plain`, it starts with a forward of the wrapper, and averages once."""
    if script.sums or not script.one_in(4):
        gradients.clear(script)
    script.pick(_shapes(script, plain))(script)
    script.see()
    if script.one_in(2):
        if any("job.optimize" in line for line in script.lines) and script.one_in(3):
            script.write("job.resume()")
        script.write(script.choose(_updates(script)))


def _updates(script):
    """An optimizer that the script has used is the likeliest, as it has a state."""
    names = [name for name in OPTIMIZERS if "sgd" in name or not script.layers(SPARSE)]
    lines = [f"job.optimize(net, {name!r})" for name in names]
    used = [line for line in lines if any(line in written for written in script.lines)]
    return ["descend(net)"] * 3 + lines + used * 8


def simple_step(script):
    """It clears nothing, so that it also shows what was in the gradients."""
    single(script)
    script.see()


def _shapes(script, plain):
    shapes = [(single, Stock.RIGHT)] * 2 + [(_in_eval_mode, Stock.RIGHT)]
    shapes += [(accumulated, Stock.WRONG if script.armed else Stock.RIGHT)] * 2
    if plain:
        return shapes
    shapes += [
        (_two_forwards, Stock.WITHOUT_FLAG),
        (_two_backwards, Stock.WRONG),
        (_retained, Stock.WRONG),
        (_penalised, Stock.RIGHT),
        (_to_parameters, Stock.RIGHT),
    ]
    if not script.scripted and "a" in script.trained():
        shapes.append((_functional, Stock.RIGHT))
    if script.options.get("subclass"):
        shapes += [(_armed_by_subclass, Stock.WITHOUT_FLAG)] * 5
    if len(script.armed) == script.size:
        shapes += [(_around_the_wrapper, Stock.WITHOUT_FLAG)] * 2
    return shapes


def averaged(script, backward="loss.backward()"):
    script.write(backward, "job.averaged(net)")
    script.buffers.round()
    script.armed.clear()
    script.equal_gradients = True


def _local(script, backward):
    """A backward of what was computed under no_sync(). An armed stock DDP would average it."""
    script.write(backward)
    script.stock |= Stock.WRONG if script.armed else Stock.RIGHT
    script.armed.clear()


def single(script):
    write_loss(script, Forward(may_be_empty=True, may_sync=not script.joining))
    averaged(script)


def _in_eval_mode(script):
    script.write("model.eval()")
    write_loss(script, Forward(training=False))
    averaged(script)
    script.write("model.train()")


def accumulated(script):
    for _ in range(script.choose([1, 1, 2])):
        if script.one_in(2):
            write_loss(script, Forward(sync=False))
            _local(script, "loss.backward()")
        else:
            with script.block("with model.no_sync():"):
                _local(script, f"loss_of({begin(script, Forward(sync=False))}).backward()")
        if script.one_in(4):
            gradients.keep(script)
    single(script)


def _two_forwards(script):
    syncs = script.choose([(True, True), (True, False), (False, True)])
    for name, sync in zip(("first", "second"), syncs, strict=True):
        write_loss(script, Forward(sync=sync, reentrant_on_stock=Stock.WRONG), name)
    loss = script.choose(["(first + second)", "first" if syncs[0] else "second"])
    averaged(script, f"{loss}.backward()")


def _two_backwards(script):
    syncs = script.choose([(True, True), (False, True), (True, False)])
    losses = list(zip(("first", "second"), syncs, strict=True))
    for name, sync in losses:
        write_loss(script, Forward(sync=sync), name)
    if script.one_in(2):
        losses.reverse()
    for name, sync in sorted(losses, key=lambda loss: loss[1]):
        armed_later = name == "first" and script.options.get("average", True)
        (averaged if sync or armed_later else _local)(script, f"{name}.backward()")


def _retained(script):
    write_loss(script, Forward())
    averaged(script, "loss.backward(retain_graph=True)")
    if script.one_in(2):
        gradients.clear(script)
    averaged(script)


def _penalised(script):
    write_loss(script, Forward(input_grad=True, checkpoints=("checkpoint",)))
    script.write("(slope,) = torch.autograd.grad(loss, x, create_graph=True)")
    averaged(script, "(loss + slope.square().sum()).backward()")


def _to_parameters(script):
    layer = script.choose(script.trained()) if script.dare(2, Stock.WRONG) else None
    write_loss(script, Forward(through=layer, checkpoints=("checkpoint",)))
    part = "net" if layer is None else f"net.layers.{layer}"
    averaged(script, f"loss.backward(inputs=trainable({part}))")


def _functional(script):
    """Layer a's bias is computed from the parameter, or cut off from it."""
    bias = "detach()" if script.dare(2, Stock.NEEDS_FLAG) else "mul(0.5)"
    script.write(f'weights = {{"module.layers.a.bias": net.layers.a.bias.{bias}}}')
    others = [name for name in script.trained() if name != "a"]
    if bias == "detach()" and not others and script.layers({"tied"}):  # which may have frozen it
        script.write("weights.clear()")
    call = "functional_call(model, weights, {})"
    write_loss(script, Forward(call, checkpoints=(), through=(others or ["a"])[0]))
    averaged(script)


def _armed_by_subclass(script):
    how = script.choose(["train_step", "arm", *["manual_step"] * (not script.scripted)])
    if how == "arm":
        write_loss(script, Forward(sync=False))
        script.write("model.arm()")
        averaged(script)
    else:
        forward = Forward(f"model.{how}({{}})", sync=False, wrapped=how == "manual_step")
        averaged(script, begin(script, forward))


def _around_the_wrapper(script):
    write_loss(script, Forward("net({})", wrapped=False))
    averaged(script)


def failing_step(script):
    script.stock |= Stock.WRONG
    guilty = script.ranks if script.one_in(4) else script.some_ranks()
    script.write("model.zero_grad()")
    write_loss(script, Forward(guilty=guilty))
    script.write(f"with job.failing({guilty}):", "    loss.backward()")
    script.write(
        *["cards.settle()"] * any("side:" in line or "aside" in line for line in script.lines)
    )
    if script.layers(SPARSE) or script.one_in(2):
        script.write("model.zero_grad()")
    else:
        script.write(
            "model.zero_grad(set_to_none=False)",
            "for p in trainable(net):",
            "    if p.grad is None:",
            "        p.grad = torch.zeros_like(p, dtype=p.grad_dtype)",
        )
    script.armed.clear()
    script.equal_gradients = True


def uneven_inputs(script, update="descend(net)"):
    """Steps under Join, for which stock is the only oracle."""
    script.for_stock = script.joining = True
    counts = [script.choose([1, 0, 2, 3]) for _ in script.ranks]
    counts[0] += not any(counts)
    divide = ", divide_by_initial_world_size=False" * script.one_in(2)
    with (
        script.block(f"with job.join(model{divide}):"),
        script.block(f"for _ in range({by_rank(counts)}):"),
    ):
        script.write("model.zero_grad()")
        script.choose([single, accumulated])(script)
        script.see()
        script.write(update)
    script.joining = False
    script.see()
    script.write("model.zero_grad()")
