"""Writes what goes on around training: monitors, forks, copies, handlers and looks at torch."""

from generator.forwards import Forward, begin
from generator.script import WITH_BUFFERS

_OF_GRADIENTS = ["grad", "local_grad", "noise_scale"]
_OF_MODULES = ["activation", "activation_grad"]
_OF_UPDATES = ["param", "delta", "exp_avg", "update", "direction"]
_MONITORS = [{}, {}, {"every": 2}, {"out": True}, {"targets": "layers.a"}, {"spike": 1.1}]
_FACTS = [
    "dist.get_backend()",
    "dist.get_backend() in (dist.Backend.GLOO, dist.Backend.NCCL)",
    "dist.get_backend_config()",
    "dist.get_backend(model.process_group)",
    "dist.group.WORLD.name()",
    "of_a_new_group(dist.get_backend)",
    "of_a_new_group(dist.get_backend, backend='gloo')",
    "of_a_new_group(dist.get_process_group_ranks, backend='gloo')",
    "isinstance(model, nn.parallel.DistributedDataParallel)",
    "type(model) == nn.parallel.DistributedDataParallel",
    "list(model.state_dict())",
    "[name for name, _ in model.named_modules()]",
]
_FACTS_OF_OPTIMIZERS = [
    "type(optimizer), type(optimizer.state)",
    "[type(entry) for entry in optimizer.state.values()]",
    "optimizer.state_dict()['param_groups'], optimizer.defaults",
    "sorted(vars(optimizer))",
    "optimizer",
]


def monitor(script, optimizer=None, **options):
    """In place of the last one. No result may depend on it."""
    kinds = _OF_GRADIENTS + _OF_MODULES * (not script.scripted)
    kinds += _OF_UPDATES * (optimizer is not None)
    watch = sorted({script.choose(kinds) for _ in range(script.choose([1, 2, 4]))})
    options |= {"watch": watch, **script.choose(_MONITORS)}
    arguments = "".join(f", {name}={value!r}" for name, value in options.items())
    script.write(f"job.monitor(model, {optimizer}{arguments})")


def observe(script):
    """What `brigade run` must leave as it is under torchrun."""
    facts = _FACTS + _FACTS_OF_OPTIMIZERS * 2 * (script.optimizer is not None)
    script.write(f"job.show([repr(({script.choose(facts)}))], kind='Fact')")


def fork(script):
    """The child reads its tensors only as the script ends, and must find those of the fork."""
    looks = ["[p.grad for p in net.parameters()]", "[*net.parameters(), *job.views()]"]
    if script.optimizer is not None:
        looks += ["optimizer.state_dict()['state']", "optimizer.state"]
    with script.on(script.some_ranks() if script.one_in(2) else script.ranks):
        script.write(f"job.fork(lambda: {script.choose(looks)})")


def may_copy(script):
    """No process group can be copied, and the copy of a scripted layer has no leaves."""
    has_group = "group" in script.options or script.options.get("hook", "builtin") != "builtin"
    return not (has_group or script.scripted or script.layers({"scripted"}))


def run_a_copy(script):
    """As of an average of the weights. On stock, one with buffers must run on all ranks."""
    script.write("net.y = None", "twin = job.copy(model)")
    alone = not script.layers(WITH_BUFFERS) and not script.one_in(3)
    ranks = script.some_ranks() if alone else script.ranks
    with script.on(ranks), script.block(script.choose([None, "with torch.no_grad():"])):
        forward = Forward("twin.eval()({})", ranks, wrapped=False, training=False, checkpoints=())
        forward.averages, forward.blind = False, True
        script.write(f"job.note({begin(script, forward)})")


def sum_in_a_handler(script):
    script.write(f"job.note(*job.sums_with_a_handler({script.some_ranks()}))")
