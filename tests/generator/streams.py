"""Writes what only scripts on GPUs do: side streams, asynchronous metrics and a loss scale."""

from generator import gradients, steps
from generator.forwards import Forward, write_loss


def step_aside(script):
    with script.block("with cards.aside(number=1):"):
        steps.step(script)


def read_aside(script):
    """A side stream is still to read the gradients when the next backward has begun."""
    script.write(f"copies = CopiesAside(dense({script.part()}))", "model.zero_grad()")
    script.equal_gradients = True
    steps.simple_step(script)
    script.write("job.note(*copies.result())")


def step_with_a_metric(script):
    """Its allreduce is under way beside the buckets, and is awaited on any stream."""
    gradients.clear(script)
    write_loss(script, Forward(may_sync=True))
    script.write(f"metric = job.start_sum(loss.detach() * job.data(), strided={script.one_in(2)})")
    steps.averaged(script)
    script.write(f"job.note(metric(aside={script.one_in(2)}))")
    script.see()


def scaled_step(script):
    script.write("model.zero_grad()")
    write_loss(script, Forward(may_sync=True))
    overflows = script.one_in(3)
    factor = f" * (torch.inf if rank == {script.choose(script.ranks)} else 1)" if overflows else ""
    with script.block("with job.muted():" if overflows else None):
        steps.averaged(script, f"job.scaler.scale(loss{factor}).backward()")
    script.write("job.scaled_descent(net)", "model.zero_grad()")
    script.see()
