"""Scripts that hold, edit or replace `optimizer.state`."""

import collections
import copy

import pytest
import torch
from support import ranks
from support.optimizers import Pair


def zero_in_place(optimizer, p):
    optimizer.state[p]["exp_avg"][:40].zero_()


def assign(optimizer, p):
    optimizer.state[p]["exp_avg_sq"] = torch.ones_like(p).t()
    optimizer.state[p]["step"] += 5


def through_a_state_dict(optimizer, _):
    optimizer.state_dict()["state"][0]["exp_avg"].mul_(3)


def through_a_state_dicts_data(optimizer, _):
    optimizer.state_dict()["state"][0]["exp_avg"].data[3, 3] = 1


def replace_in_a_state_dict(optimizer, p):
    state = optimizer.state_dict()["state"]
    state[0].update(exp_avg=torch.ones_like(p), step=torch.tensor(2.0))
    state[1].clear()
    assert optimizer.state[p]["exp_avg"].eq(1).all()


def edit_both_a_state_dict_and_an_alias(optimizer, p):
    alias, entry = optimizer.state[p]["exp_avg"], optimizer.state_dict()["state"][0]
    alias.mul_(2)
    entry["exp_avg_sq"].data.mul_(3)


def edit_the_state_dict_of_a_dropped_entry(optimizer, p):
    entry = optimizer.state_dict()["state"][0]
    optimizer.state[p] = copy.deepcopy(optimizer.state[p])
    entry["exp_avg"].fill_(7)


def move_as_lightning_did(optimizer, p):
    state = optimizer.state
    moved = {key: {k: v.clone() for k, v in entry.items()} for key, entry in state.items()}
    optimizer.state = type(state)(state.default_factory, moved)


def pop_and_put_back(optimizer, p):
    optimizer.state.update([optimizer.state.popitem(), (p, optimizer.state.pop(p))])


def rebuild(optimizer, _):
    optimizer.state = collections.defaultdict(dict, {**optimizer.state})


def delete(optimizer, p):
    del optimizer.state[p]


def empty(optimizer, p):
    optimizer.state[p] = {}


def clear(optimizer, _):
    optimizer.state.clear()


def replace(optimizer, _):
    optimizer.state = collections.defaultdict(dict)


def annotate(optimizer, p):
    optimizer.state[p]["mine"] = torch.ones(2)


@pytest.mark.any_device
def test_edits_to_the_state_count_as_in_torch():
    def check():
        pair = Pair("AdamW")
        pair.step()
        for edit in (
            zero_in_place,
            assign,
            through_a_state_dict,
            through_a_state_dicts_data,
            replace_in_a_state_dict,
            edit_both_a_state_dict_and_an_alias,
            edit_the_state_dict_of_a_dropped_entry,
            move_as_lightning_did,
            pop_and_put_back,
            rebuild,
            annotate,
            delete,
            empty,
            clear,
            replace,
        ):
            for net, optimizer in zip(pair.nets, pair.optimizers, strict=True):
                edit(optimizer, net.a.weight)
            pair.step("bcd")  # an edit waits for its parameter's next gradient
            pair.train(2)
            pair.assert_same_state()

    ranks.run(check, 2)


def test_an_entry_or_a_tensor_that_the_script_holds_stays_up_to_date():
    def check():
        pair = Pair("AdamW")
        assert pair.ours.state.get(pair.net.c.weight) is None
        assert not pair.ours.state
        early = [o.state[n.c.weight] for n, o in zip(pair.nets, pair.optimizers, strict=True)]
        pair.step()
        held = [
            [o.state[n.a.weight], o.state[n.b.weight]["exp_avg"].data[:50], entry]
            for n, o, entry in zip(pair.nets, pair.optimizers, early, strict=True)
        ]
        for _ in range(2):
            pair.step()
            torch.testing.assert_close(*held)
            for _, moment, _ in held:
                moment.mul_(2)

    ranks.run(check, 2)


@pytest.mark.any_device
def test_a_state_that_is_set_aside_waits_and_one_that_is_put_in_its_place_is_the_state():
    def check():
        pair = Pair("AdamW")
        pair.step()
        old, new = [o.state for o in pair.optimizers], [collections.defaultdict(dict) for _ in "12"]
        for states in new, old, new:
            pair.ours.state, pair.theirs.state = states
            snapshot = pair.ours.state_dict()["state"]
            then = copy.deepcopy(snapshot)
            pair.train(2)
            assert pair.ours.state is states[0]
            torch.testing.assert_close(snapshot, then, rtol=0, atol=0)
            for ours, theirs in old, new:
                torch.testing.assert_close(ours[pair.net.a.weight], theirs[pair.twin.a.weight])

    ranks.run(check, 2)
