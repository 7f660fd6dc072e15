"""Checkpoints, and scripts that read or edit `optimizer.state`."""

import collections
import copy
import ctypes
import io
import os
import pickle
import re
import select
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import ranks
from support.optimizers import KINDS, Pair, Wide, batch
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import brigade


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def loaded(raw):
    return torch.load(io.BytesIO(raw), weights_only=True)


@pytest.mark.any_device
@pytest.mark.parametrize("kind", KINDS)
def test_one_rank_saves_after_its_peers_have_exited_and_other_numbers_of_ranks_resume(kind):
    def save():
        pair, pids = Pair(kind), [None] * 3
        pair.train(2)
        dist.all_gather_object(pids, os.getpid())
        peers = [os.pidfd_open(pid) for pid in pids[:2]] if dist.get_rank() == 2 else []
        dist.barrier()
        if not peers:
            return None
        assert all(select.select([peer], [], [], 60)[0] for peer in peers)
        dist.destroy_process_group()
        pair.assert_same_state()
        return saved([pair.net.state_dict(), *(o.state_dict() for o in pair.optimizers)])

    def resume(raw):
        (weights, ours, theirs), pair = loaded(raw), Pair(kind)
        for net in pair.nets:
            net.load_state_dict(weights)
        pair.ours.load_state_dict(theirs)
        pair.theirs.load_state_dict(ours)
        pair.train(2)
        pair.assert_same_state()

    raw = ranks.run(save, 3)[2]
    for size in 1, 2:
        ranks.run(resume, size, raw)


@pytest.mark.any_device
def test_a_state_dict_of_one_rank_is_a_snapshot_and_may_be_loaded_by_it_alone():
    def check():
        pair = Pair("AdamW")
        pair.step()
        if dist.get_rank() == 1:
            pair.assert_same_state()
            kept = pair.ours.state_dict()
            then = copy.deepcopy(kept["state"])
            pair.ours.load_state_dict(kept)
        pair.train(2)
        pair.assert_same_state()
        if dist.get_rank() == 1:
            torch.testing.assert_close(kept["state"], then, rtol=0, atol=0)

    ranks.run(check, 2)


@pytest.mark.parametrize("reads_first", [False, True])
def test_reading_the_state_changes_neither_a_snapshot_nor_a_loaded_checkpoint(reads_first):
    pair = Pair("AdamW", wrap=lambda net: net)
    pair.step()
    held = [pair.ours.state[pair.net.a.weight]] if reads_first else []
    kept = pair.ours.state_dict()
    then = copy.deepcopy(kept["state"])
    for _ in range(2):
        held.append(pair.ours.state[pair.net.a.weight]["exp_avg"])
        pair.step()
        torch.testing.assert_close(kept["state"], then, rtol=0, atol=0)
        pair.ours.load_state_dict(kept)
        pair.theirs.load_state_dict(copy.deepcopy(kept))


def test_one_rank_may_look_for_a_state_that_sgd_does_not_have():
    def check():
        pair = Pair("SGD", momentum=0)
        pair.step()
        if dist.get_rank() == 0:
            assert pair.ours.state[pair.net.a.weight] == {}
        pair.train(2)

    ranks.run(check, 2)


def test_the_count_of_steps_is_exact_under_a_default_type_of_16_bits():
    def check():
        torch.set_default_dtype(torch.bfloat16)
        (p := torch.ones(2, requires_grad=True)).grad = torch.ones(2)
        optimizer = brigade.optim.Adam([p])
        for _ in range(259):
            optimizer.step()
        assert optimizer.state_dict()["state"][0]["step"].item() == 259

    ranks.run(check, 1)


def test_a_step_that_ends_in_ctrl_c_is_in_the_state():
    def check():
        pair = Pair("AdamW")
        pair.step()
        pair.backward()
        pair.ours.state[pair.net.a.weight]["step"] += 0

        def interrupt(frame, event, function):
            if event == "c_return" and function.__name__ == "step":
                raise KeyboardInterrupt

        sys.setprofile(interrupt)
        with pytest.raises(KeyboardInterrupt):
            pair.ours.step()
        pair.follow()
        pair.assert_same_state()

    ranks.run(check, 2)


def zero_in_place(optimizer, p):
    optimizer.state[p]["exp_avg"][:40].zero_()


def assign(optimizer, p):
    optimizer.state[p]["exp_avg_sq"] = torch.ones_like(p).t()
    optimizer.state[p]["step"] += 5


def through_a_state_dict(optimizer, _):
    optimizer.state_dict()["state"][0]["exp_avg"].mul_(3)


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


def test_edits_to_the_state_count_as_in_torch():
    def check():
        pair = Pair("AdamW")
        pair.step()
        for edit in (
            zero_in_place,
            assign,
            through_a_state_dict,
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
            [o.state[n.a.weight], o.state[n.b.weight]["exp_avg"], entry]
            for n, o, entry in zip(pair.nets, pair.optimizers, early, strict=True)
        ]
        for _ in range(2):
            pair.step()
            torch.testing.assert_close(*held)
            for _, moment, _ in held:
                moment.mul_(2)

    ranks.run(check, 2)


def kibibytes_of_this_rank():
    """Shared pages count as a part for each process that has touched them."""
    ctypes.CDLL(None).malloc_trim(0)
    return int(re.findall(r"^Pss:\s+(\d+)", Path("/proc/self/smaps_rollup").read_text(), re.M)[0])


def test_a_rank_holds_its_share_of_the_state_and_no_copy_once_it_has_been_read_or_loaded():
    def check():
        model = brigade.DistributedDataParallel(Wide(1500))
        whole = 2 * sum(p.nbytes for p in model.parameters()) / 1024
        model(batch(0, 1500)).sum().backward()
        optimizer = brigade.optim.AdamW(model.parameters())
        before = kibibytes_of_this_rank()

        def expect_a_third():
            optimizer.step()
            dist.barrier()
            assert 0.25 < (kibibytes_of_this_rank() - before) / whole < 0.4
            dist.barrier()

        expect_a_third()
        assert all(entry["exp_avg"].any() for entry in optimizer.state.values())
        expect_a_third()
        state = optimizer.state_dict()
        for entry in state["state"].values():
            entry["exp_avg"].mul_(2)
        optimizer.load_state_dict(state)
        del state, entry
        expect_a_third()

    ranks.run(check, 3)


@pytest.mark.any_device
def test_master_weights_and_their_moments_are_loaded_with_all_their_bits():
    def check():
        first, second = (
            Pair("AdamW", Wide(dtype=torch.bfloat16), master_weights=True) for _ in "12"
        )
        first.train(2)
        second.net.load_state_dict(first.net.state_dict())
        second.ours.load_state_dict(loaded(saved(first.ours.state_dict())))
        second.steps = first.steps
        for pair in first, second:
            pair.backward()
            pair.ours.step()
        states = (pair.ours.state_dict()["state"] for pair in (first, second))
        torch.testing.assert_close(*states, rtol=0, atol=0)

        plain = torch.optim.AdamW(first.net.parameters())
        plain.load_state_dict(first.ours.state_dict())
        plain.step()

    ranks.run(check, 2)


def test_a_copy_or_a_pickle_has_the_state_and_the_options():
    def check():
        pair = Pair("AdamW", max_grad_norm=0.05)
        pair.train(2)
        for clone in copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value)):
            pair.net, pair.ours = clone((pair.net, pair.ours))
            pair.optimizers = pair.ours, pair.theirs
            pair.model = brigade.DistributedDataParallel(pair.net)
            pair.step()
            pair.assert_same_state()

    ranks.run(check, 2)


def test_the_state_follows_a_model_that_is_converted():
    def check():
        pair = Pair("AdamW", tolerance=1e-5)
        pair.train(2)
        for net in pair.nets:
            net.float()
        pair.theirs.load_state_dict(pair.theirs.state_dict())  # which converts torch's
        pair.train(2)
        pair.assert_same_state()

    ranks.run(check, 2)


@pytest.mark.parametrize("kind", ["AdamW", "Muon"])
def test_distributed_checkpoint_saves_and_resumes_at_another_size(kind, tmp_path):
    def both(pair):
        weights, state = get_state_dict(pair.model, pair.ours)
        return {"weights": weights, "state": state}

    def save():
        pair = Pair(kind)
        pair.train(2)
        dcp.save(both(pair), checkpoint_id=tmp_path)
        return saved([pair.twin.state_dict(), pair.theirs.state_dict()])

    def resume(raw):
        pair = Pair(kind)
        for owner, state in zip((pair.twin, pair.theirs), loaded(raw), strict=True):
            owner.load_state_dict(state)
        dcp.load(found := both(pair), checkpoint_id=tmp_path)
        set_state_dict(
            pair.model,
            pair.ours,
            model_state_dict=found["weights"],
            optim_state_dict=found["state"],
        )
        pair.train(2)
        pair.assert_same_state()

    ranks.run(resume, 2, ranks.run(save, 3)[0])


def test_a_forked_child_saves_the_state_or_learns_that_it_is_too_late():
    def check():
        pair = Pair("AdamW")
        pair.step()
        for late in False, True:
            go, tell = os.pipe()
            if (child := os.fork()) == 0:
                os.read(go, 1)
                try:
                    pair.assert_same_state()
                except brigade.Error as error:
                    os._exit(2 if "has not completed" in str(error) else 1)
                except BaseException:
                    os._exit(1)
                os._exit(0)
            if late:
                pair.step()
            os.write(tell, b".")
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2 * late

    ranks.run(check, 2)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (
            lambda entry: entry.update(exp_avg=torch.ones(3)),
            r"exp_avg .* \[70, 70\] has shape \[3\]",
        ),
        (lambda entry: entry.update(exp_avg_sq="text"), "exp_avg_sq .* has 'text'"),
        (lambda entry: entry.pop("exp_avg_sq"), "lacks exp_avg_sq"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_before_anything_changes(spoil, words):
    pair = Pair("AdamW", wrap=lambda net: net)
    pair.step()
    pair.backward()
    spoil(pair.ours.state[pair.net.b.weight])
    with pytest.raises(brigade.UsageError, match=words):
        pair.ours.step()
    pair.assert_same_weights()
