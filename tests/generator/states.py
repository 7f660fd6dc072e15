"""Writes what scripts do to an optimizer's state: they take hold of it, and use it then or later.

brigade.optim's `state_dict()` is a snapshot, whose edits count when the state is next read or
stepped, and it copies what it loads. `job.snapshot` has torch's optimizer do likewise, where it is
the oracle.
"""

import dataclasses

_PLACES = [
    "optimizer.state",
    "list(optimizer.state.values())",
    "dict(optimizer.state)",
    "{str(i): optimizer.state[p] for i, p in enumerate(owned(optimizer))}",
    "[optimizer.state[net.layers.a.weight]]",
    "[optimizer.state.get(p, {}) for p in owned(optimizer)]",
]
_PARTS = [
    *["{}"] * 6,
    "[box[key] for box, key in moments({})]",
    "[box[key].data for box, key in moments({})]",
    "[box[key][None] for box, key in moments({})]",
    "[through_numpy(box[key]) for box, key in moments({})]",
    "[through_storage(box[key]) for box, key in moments({})]",
]
_COPIES = ["copy.deepcopy({})", "saved({})", "pickled({})"]
_EDITS = [
    "for box, key in moments({}): box[key].mul_(0.5)",
    "for box, key in moments({}): box[key].data.mul_(0.5)",
    "for box, key in moments({}): through_numpy(box[key]).mul_(0.5)",
    "for box, key in moments({}): box[key] = box[key] * 0.5",
    "for box, key in moments({}): box[key] = torch.zeros_like(box[key])",
    "for box, key in moments({}): box[key].data = box[key] * 0.5",
    "for box, key in moments({}): set_last(box[key], 0.5)",
    "for box, key in counts({}): box[key] += 2",
    "for box, key in counts({}): box[key] = box[key] + 2",
]
_COLLECTIVE = "for box, key in moments({}): job.sum_in_place(box[key])"
_REPLACEMENTS = [
    "optimizer.state.clear()",
    "optimizer.state = collections.defaultdict(dict)",
    "optimizer.state = collections.defaultdict(dict, optimizer.state)",
    "optimizer.state.pop(net.layers.a.weight, None)",
    "optimizer.state[net.layers.a.weight] = {}",
    "optimizer.state[net.layers.a.weight].clear()",
    "optimizer.__setstate__({'state': optimizer.state})",
    "for p, entry in optimizer.state.items(): optimizer.state[p] = moved(entry, p.device)",
    "for entry in optimizer.state.values(): entry.update(moved(entry, 'cpu'))\n"
    "for p, entry in optimizer.state.items(): entry.update(moved(entry, p.device))",
]


@dataclasses.dataclass
class Held:
    """A variable of the script's."""

    name: str
    editable: bool = True
    loads_into: object = None  # if it is a checkpoint: the optimizers that it fits
    state_of: object = None  # if it is the very `state` of this optimizer


def hold(script):
    """Takes some of the state, or a copy, and perhaps edits that at once."""
    optimizer, held = script.optimizer, Held(f"held{len(script.held)}")
    source = script.choose(["optimizer.state_dict()", *[None] * 2]) or script.choose(_PLACES)
    is_checkpoint = source == "optimizer.state_dict()"
    is_snapshot = is_checkpoint and optimizer.sharded
    if is_copy := script.one_in(3):
        whole = [f"{how.format('optimizer')}.state_dict()" for how in _COPIES[::2]]
        copies = _COPIES[::2] if source == "optimizer.state" else _COPIES  # a defaultdict
        source = script.choose([how.format(source) for how in copies] + whole * is_checkpoint)
    elif (part := script.choose(_PARTS)) != "{}":
        source, is_checkpoint = part.format(source), False
    held.loads_into = optimizer.form() if is_checkpoint else None
    held.state_of = optimizer if source == "optimizer.state" else None
    if script.one_in(8):
        source = f"in_thread(lambda: {source})"
    script.write(f"{held.name} = {source}")
    if script.one_in(3):
        _edit(script, held)
        if is_snapshot and not is_copy and script.held:  # for the entries that are held
            script.write("list(optimizer.state.values())")
    if is_snapshot and not is_copy:
        script.write(f"{held.name} = job.snapshot({held.name})")
        held.editable = False
    script.held.append(held)


def use(script):
    """Of what the script has taken before."""
    held = script.choose(script.held[::-1])
    uses = [show] + [_edit] * held.editable
    uses += [_load] * 3 * (held.loads_into == script.optimizer.form())
    uses += [_put_back] * 3 * (held.state_of is script.optimizer)
    script.choose(uses)(script, held)


def show(script, held):
    name = held.name if held.loads_into is None else f"{held.name}['state']"
    script.write(f"job.show({name}, kind='HeldState')")


def show_state(script):
    script.write("job.show(optimizer.state_dict()['state'], kind='State')")


def _edit(script, held):
    # A layer that is not averaged has a state only on the ranks that have used it.
    may_lack_state = script.graphs_differed and script.layers({"ignored", "expert"})
    if not script.uneven and not may_lack_state and script.one_in(8):
        return script.write(_COLLECTIVE.format(held.name))
    with script.on(all_or_some(script)):
        script.write(script.choose(_EDITS).format(held.name))


def _load(script, held):
    given = script.choose(["job.snapshot({})" if script.optimizer.sharded else "{}", *_COPIES])
    script.write(f"optimizer.load_state_dict({given.format(held.name)})")


def _put_back(script, held):
    script.write(f"optimizer.state = {held.name}")


def edit(script):
    """Without keeping anything."""
    _edit(script, Held(script.choose(_PLACES)))


def replace(script):
    if script.one_in(4):  # sets it aside
        script.held.append(held := Held(f"held{len(script.held)}", state_of=script.optimizer))
        script.write(f"{held.name} = optimizer.state", _REPLACEMENTS[1])
        return
    with script.on(all_or_some(script)):
        script.write(*script.choose([*_REPLACEMENTS, script.optimizer.seeding()]).split("\n"))


def all_or_some(script, one_in=5):
    """The ranks for an edit. With only some, their weights differ from then on."""
    if "check_replicas_every" in script.options or not script.one_in(one_in):
        return script.ranks
    script.uneven = True
    return script.some_ranks()
