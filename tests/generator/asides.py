"""Writes forwards and backwards that average nothing, on all ranks or on some."""

from generator import steps
from generator.forwards import Forward, begin, write_loss
from generator.script import WITH_BUFFERS, Stock

_WEIGHTS = [
    "p.detach()",
    "(p.detach() + rank).requires_grad_()",
    "nn.Parameter(p.detach() + rank)",
]


def evaluate(script):
    """A forward that records no gradients."""
    training = script.one_in(4)
    mode = "inference_mode" if not training and script.one_in(3) else "no_grad"
    alone = Stock.WRONG if script.layers(WITH_BUFFERS) else Stock.RIGHT
    ranks = script.some_ranks() if script.dare(3, alone) else script.ranks
    script.write(*["model.eval()"] * (not training))
    with script.on(ranks), script.block(f"with torch.{mode}():"):
        forward = Forward(
            ranks=ranks, grad=False, training=training, averages=False, checkpoints=()
        )
        script.write(f"job.note({begin(script, forward)})")
    script.write(*["model.train()"] * (not training))
    script.see()


def probe(script):
    """Forwards that record gradients. Ranks may run different numbers of them."""
    training = not script.one_in(4)
    uneven = script.dare(3, Stock.WRONG)
    script.write(*["model.eval()"] * (not training))
    counts = [0] * script.size
    for _ in range(script.choose([1, 2]) if uneven else 1):
        ranks = script.some_ranks() if uneven else script.ranks
        with script.on(ranks):
            forward = Forward(ranks=ranks, training=training, averages=False, input_grad=True)
            forward.checkpoints = ("checkpoint",)
            script.pick(_probes(script))(script, forward)
        counts = [count + (rank in ranks) for rank, count in enumerate(counts)]
    script.write(*["model.train()"] * (not training))
    script.see()
    if training and uneven and any(counts[1:]):  # those ranks wait for rank 0's next round
        steps.step(script, plain=True)


def _probes(script):
    probes = [_forward_only, _grad_of_input, _grad_of_parameters, _backward_to_input, _frozen]
    probes += [_other_weights] * 2 * (not script.scripted)
    return [(probe, Stock.RIGHT) for probe in probes] + [
        (_under_no_sync, Stock.WRONG if script.armed else Stock.WITHOUT_FLAG)
    ]


def _forward_only(script, forward):
    write_loss(script, forward)
    script.write("job.note(loss)")


def _grad_of_input(script, forward):
    write_loss(script, forward)
    script.write("job.note(*torch.autograd.grad(loss, x))")


def _grad_of_parameters(script, forward):
    write_loss(script, forward)
    script.write("job.note(*torch.autograd.grad(loss, trainable(net), allow_unused=True))")


def _backward_to_input(script, forward):
    write_loss(script, forward)
    script.write("loss.backward(inputs=[x])", "job.note(x.grad)")


def _frozen(script, forward):
    forward.checkpoints = ()
    with script.block("with frozen(net):"):
        write_loss(script, forward)
        inside = script.one_in(2)
        script.write(*["loss.backward()"] * inside)
    script.write(*["loss.backward()"] * (not inside), "job.note(x.grad)")


def _other_weights(script, forward):
    forward.call, forward.checkpoints = "functional_call(model, weights, {})", ()
    script.write(f"weights = {{n: {script.choose(_WEIGHTS)} for n, p in model.named_parameters()}}")
    write_loss(script, forward)
    script.write(
        "loss.backward()",
        "job.note(x.grad, *weights.values(), *(w.grad for w in weights.values()))",
    )


def _under_no_sync(script, forward):
    forward.sync, forward.averages = False, True
    write_loss(script, forward)
    script.write("loss.backward()")
    script.armed -= set(forward.ranks)
    script.equal_gradients = False


def bypass(script):
    """A backward that goes around the wrapper, on ranks where no forward waits for one."""
    script.stock |= Stock.WITHOUT_FLAG
    idle = [rank for rank in script.ranks if rank not in script.armed]
    ranks = [script.choose(idle)] if script.one_in(2) else idle
    with script.on(ranks):
        write_loss(script, Forward("net({})", ranks=ranks, wrapped=False, averages=False))
        script.write("loss.backward()")
    script.equal_gradients = False
    script.see()
