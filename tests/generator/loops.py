"""Writes training loops around one optimizer: how it is made, wrapped, stepped and changed."""

import dataclasses

from generator import states, steps, surroundings
from generator.forwards import Forward, write_loss
from generator.script import by_rank

# A large eps keeps rounding from deciding the sign of an update.
_KINDS = [
    ("AdamW", "lr=0.1, eps=0.1"),
    ("SGD", "lr=0.25, momentum=0.5"),
    ("Adam", "lr=0.1, eps=0.1, amsgrad=True, weight_decay=0.25"),
    ("AdamW", "lr=0.1, eps=0.1, fused=True"),
    ("Adam", "lr=ONE / 8, eps=0.1, maximize=True, foreach=False"),
    ("SGD", "lr=0.25, momentum=0.5, nesterov=True, weight_decay=0.25, foreach=False"),
    ("SGD", "lr=0.25, momentum=0.5, dampening=0.25, foreach=True"),
    ("SGD", "lr=0.25"),
    ("Muon", "lr=0.1"),
    ("RMSprop", "lr=0.1, eps=0.1"),
]
_EDITS = [
    "for p in dense(net): p.grad.mul_(0.5)",
    "for p in dense(net): p.grad = p.grad * 0.5",
    "for p in dense(net): set_last(p.grad, 0.5)",
    "for p in trainable(net): p.detach().mul_(0.5)",
    "for p in trainable(net): set_last(p.detach(), 0.5)",
    "for group in optimizer.param_groups: group['lr'] = group['lr'] * 0.5",
    "for p in dense(net): set_last(p.grad.data, 0.5)",
    "for p in trainable(net): set_last(p.data, 0.5)",
    "for p in dense(net): p.data.add_(p.grad * 0.125)",
]
_LOOKS = [
    "optimizer.state_dict",
    "lambda: [box[key].sum() for box, key in moments(optimizer.state)]",
    "lambda: saved(optimizer.state_dict())",
]
_NANS = [
    "set_last(weight.grad, torch.nan)",
    "set_last(weight.grad.data, torch.inf)",
    "set_last(through_numpy(weight.grad), torch.nan)",
    "weight.grad = weight.grad / 0",
]


@dataclasses.dataclass(eq=False)
class Optimizer:
    kind: str
    arguments: str
    sharded: bool  # brigade.optim's
    groups: int
    layers: int
    scheduled: bool = False
    wrapped: bool = False  # its own step, which a scheduler then cannot wrap
    outside: bool = False  # whether it has a tensor that the model has not

    def form(self):
        """A checkpoint fits the optimizers of its form."""
        return self.kind, self.arguments, self.groups, self.layers, self.outside

    def seeding(self):
        """A line that fills the state by hand, as a resume from another format does."""
        keys = {"SGD": ["momentum_buffer"], "Muon": ["momentum_buffer"], "RMSprop": ["square_avg"]}
        adams = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * ("amsgrad" in self.arguments)]
        device = "p.device" if "fused" in self.arguments else "'cpu'"
        count = f", step=torch.tensor(3.0, device={device})" * (self.kind not in ("SGD", "Muon"))
        entry = f"{{key: torch.full_like(p, 0.25) for key in {keys.get(self.kind, adams)}}}"
        return f"for p in owned(optimizer): optimizer.state[p].update({entry}{count})"


def make_optimizer(script):
    """The first, or another in its place, which may go on from a checkpoint of the last."""
    last, plain = script.optimizer, not script.layers({"odd"})
    fits = last is not None and not last.outside and last.layers == len(script.kinds)
    resumes = fits and script.one_in(2)
    script.write(*["job.patches.close()"] * (last is not None))
    if resumes:
        kind, arguments, groups = last.kind, last.arguments, last.groups
        script.write("checkpoint = saved(optimizer.state_dict())")
    else:
        kinds = [pair for pair in _KINDS if plain or "fused" not in pair[1]]
        # Muon rounds to bf16, which would magnify the rounding of narrower types than fp64.
        kinds = [pair for pair in kinds if pair[0] != "Muon" or script.kinds["a"] == "dense"]
        kind, arguments = script.choose(kinds)
        groups = 1 if kind == "Muon" else script.choose([1, 1, 2])
    sharded = script.command is None and kind != "RMSprop" and not script.one_in(5)
    script.optimizer = Optimizer(kind, arguments, sharded, groups, len(script.kinds))
    maker = f"{'job' if sharded else 'torch'}.optim.{kind}"
    if script.one_in(8):
        maker = f"subclass_of({maker})"
    parameters = (
        "matrices(net)" if kind == "Muon" else ["net.parameters()", "by_decay(net)"][groups - 1]
    )
    script.write(f"optimizer = {maker}({parameters}, {arguments})")
    script.write(*["optimizer.load_state_dict(checkpoint)"] * resumes)


def extend(script):
    """Adds a scheduler, a group, or something that runs with each step."""
    optimizer = script.optimizer
    wrapped = [
        "optimizer",
        *["type(optimizer)", f"torch.optim.{optimizer.kind}"][: 2 - optimizer.sharded],
    ]
    choice = script.choose(["scheduler", "group", "hook", *wrapped])
    if choice == "scheduler" and not optimizer.wrapped:
        script.write("scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.75)")
        optimizer.scheduled = True
    elif choice == "group" and not optimizer.outside and not optimizer.scheduled:
        script.write("outside = nn.Parameter(job.data())")
        script.write("optimizer.add_param_group({'params': [outside]})")
        optimizer.outside = True
    elif choice in wrapped:
        script.write(f"job.patches.enter_context(step_wrapped({choice}, lambda: halve(net)))")
        optimizer.wrapped |= choice == "optimizer"
    else:
        when = script.choose(["pre", "post"])
        script.write(f"optimizer.register_step_{when}_hook(lambda *_: halve(net))")


def train(script):
    for _ in range(script.choose([1, 1, 2])):
        script.choose([_step] * 6 + [_step_with_closure, _scaled_step, _watched_step])(script)
    if script.optimizer.scheduled:
        script.write("scheduler.step()")
    if script.one_in(4):
        states.show_state(script)


def last_step(script):
    """It shows whatever the rules have left behind."""
    _step(script)
    for held in script.held:
        states.show(script, held)
    states.show_state(script)


def _step(script):
    _clear(script)
    script.choose([steps.single] * 3 + [steps.accumulated])(script)
    if script.one_in(4):
        with script.on(states.all_or_some(script, one_in=2)):
            script.write(script.choose(_EDITS))
    if script.one_in(8):
        states.hold(script)
    _update(script, script.choose(["optimizer.step"] * 7 + ["lambda: in_thread(optimizer.step)"]))


def _clear(script):
    script.write(script.choose(["net.zero_grad()", "net.zero_grad(set_to_none=False)"]))
    script.write(*["outside.grad = job.data()"] * script.optimizer.outside)


def _update(script, call, clears=False):
    if script.uneven:
        call += ", alike=False" + ", refusable=True" * script.optimizer.sharded
    script.write(f"job.update(net, {call})")
    script.write(*["job.note(outside)"] * script.optimizer.outside)
    script.write(*["net.zero_grad()"] * clears)
    script.see()


def _step_with_closure(script):
    if script.uneven:  # an oracle that leaves a refused step out would miss the closure
        return _step(script)
    with script.block("def closure():"):
        _clear(script)
        steps.single(script)
        script.write("return loss")
    _update(script, "lambda: job.note(optimizer.step(closure))")


def _scaled_step(script):
    if script.layers({"odd"}) or script.placement == "pair":
        return _step(script)
    _clear(script)
    write_loss(script, Forward())
    steps.averaged(script, "job.scaler.scale(loss).backward()")
    script.write(*["job.scaler.unscale_(optimizer)"] * script.one_in(2))
    # A fused optimizer of brigade's unscales as it updates, and leaves .grad as it is.
    _update(script, "lambda: job.scaler.step(optimizer)", clears=script.optimizer.sharded)
    script.write("job.scaler.update(0.25)")


def _watched_step(script):
    """A thread or a signal's handler reads the state, at any moment of the step."""
    _clear(script)
    how = script.choose(["beside_a_thread", "under_signals"])
    with script.block(f"with job.disturbed({how}({script.choose(_LOOKS)})):"):
        steps.single(script)
        _update(script, "optimizer.step")


def uneven_inputs(script):
    """brigade.optim refuses these."""
    script.uneven = True
    steps.uneven_inputs(script, "job.update(net, optimizer.step, alike=False)")


def skip_on_some_ranks(script):
    """They leave a step out, which brigade.optim refuses."""
    _clear(script)
    steps.single(script)
    script.uneven = True
    with script.on(script.some_ranks()):
        _update(script, "optimizer.step")


def monitor(script):
    script.on_nonfinite = script.choose(["raise", "skip", "warn"])
    surroundings.monitor(script, "optimizer", on_nonfinite=script.on_nonfinite)


def spoil(script):
    """A step with a NaN in a gradient. A monitor stops the update, or else the script does."""
    if script.command is None and script.on_nonfinite is None:
        monitor(script)
    guilty = script.some_ranks() if script.one_in(2) else script.ranks
    factor = by_rank([float("nan") if rank in guilty else 1 for rank in script.ranks])
    poisoned = f"(loss * {factor.replace('nan', 'torch.nan')}).backward()"
    ways = ["backward", "edit", "earlier backward", *["outside"] * 3 * script.optimizer.outside]
    way = script.choose(ways)
    script.write(
        "net.zero_grad()", f"weight = {'outside' if way == 'outside' else 'net.layers.a.weight'}"
    )
    script.write(*["outside.grad = job.data()"] * script.optimizer.outside)
    with script.block("with job.spoiling():"):
        write_loss(script, Forward(through="a"))
        steps.averaged(script, poisoned if "backward" in way else "loss.backward()")
        if way == "earlier backward":
            script.write("earlier = weight.grad.clone()", "net.zero_grad()")
            write_loss(script, Forward(through="a"))
            steps.averaged(script)
            script.write("weight.grad += earlier")
        elif way != "backward":
            with script.on(guilty):
                script.write(script.choose(_NANS))
        if script.on_nonfinite in ("raise", "skip"):
            script.write(f"job.stopped(optimizer, {script.on_nonfinite!r})")
    script.write("net.zero_grad()")
    script.see()
