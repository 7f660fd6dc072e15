"""The optimizer's state as it is saved, loaded and copied, and the memory that it takes."""

import collections
import copy
import ctypes
import gc
import io
import os
import pickle
import re
import select
import sys
import weakref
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


@pytest.mark.any_device
def test_a_checkpoint_may_be_overwritten_once_it_is_loaded():
    def check():
        pair = Pair("AdamW")
        pair.step()
        checkpoint = loaded(saved(pair.ours.state_dict()))
        pair.step()
        pair.theirs.load_state_dict(copy.deepcopy(checkpoint))
        pair.ours.load_state_dict(checkpoint)
        for entry in checkpoint["state"].values():
            entry["exp_avg"].fill_(7)
        pair.step()
        pair.assert_same_state()

    ranks.run(check, 2)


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


def test_the_state_is_a_defaultdict_of_plain_dicts_that_pickles_as_one():
    pair = Pair("AdamW", wrap=lambda net: net)
    pair.step()
    assert isinstance(pair.ours.state, collections.defaultdict)
    for clone in copy.copy, copy.deepcopy, dict, lambda state: pickle.loads(pickle.dumps(state)):
        pair.step()
        entries = list(clone(pair.ours.state).values())
        assert {type(entry) for entry in entries} == {dict}
        torch.testing.assert_close(loaded(saved(entries)), list(pair.theirs.state.values()))
        del entries


def test_a_checkpoint_carries_the_options_and_one_without_them_still_shows_master_weights():
    def make(**options):
        return brigade.optim.AdamW(net.parameters(), **options)

    net = Wide(dtype=torch.bfloat16)
    net(batch(0, dtype=torch.bfloat16)).sum().backward()
    assert make().state_dict() == torch.optim.AdamW(net.parameters()).state_dict()
    (first := make(master_weights=True, max_grad_norm=0.5)).step()
    new = loaded(saved(first.state_dict()))
    old = {key: new[key] for key in ("state", "param_groups")}
    for checkpoint, given, limit in (new, None, 0.5), (new, 2, 0.5), (old, 2, 2):
        (second := make(max_grad_norm=given)).load_state_dict(checkpoint)
        assert (second.master_weights, second.max_grad_norm) == (True, limit)
        torch.testing.assert_close(second.state_dict()["state"], new["state"], rtol=0, atol=0)
    with pytest.raises(brigade.UsageError, match="later release"):
        second.load_state_dict(new | {"brigade": {"version": {3: {}}}})


def test_distributed_checkpoint_loads_one_that_has_no_options(tmp_path):
    def check():
        net = Wide()
        net(batch(0)).sum().backward()
        (theirs := torch.optim.AdamW(net.parameters())).step()
        dcp.save(theirs.state_dict(), checkpoint_id=tmp_path)
        ours = brigade.optim.AdamW(net.parameters(), max_grad_norm=0.01)
        ours.step(), ours.step()
        dcp.load(found := ours.state_dict(), checkpoint_id=tmp_path)
        ours.load_state_dict(found)
        torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])
        assert ours.max_grad_norm == 0.01

    ranks.run(check, 1)


def test_an_optimizer_that_its_parameters_hook_names_is_freed():
    def trial():
        (p := torch.ones(2, requires_grad=True)).grad = torch.ones(2)
        (optimizer := brigade.optim.AdamW([p])).step()
        p.register_hook(lambda grad: grad * optimizer.defaults["lr"])
        return weakref.ref(optimizer)

    alive = trial()
    gc.collect()
    assert alive() is None


@pytest.mark.any_device
def test_the_last_states_of_an_arena_do_not_keep_all_its_memory():
    def taken():
        if torch.get_default_device().type == "cuda":
            return torch.cuda.memory_allocated()
        spans = re.findall(r"^(\w+)-(\w+) .*memfd:", Path("/proc/self/maps").read_text(), re.M)
        return sum(int(end, 16) - int(start, 16) for start, end in spans)

    def check():
        pair, sizes = Pair("AdamW"), []
        pair.train(2)
        for layer in "abcd":  # each time, one small state stays behind
            for net, optimizer in zip(pair.nets, pair.optimizers, strict=True):
                getattr(net, layer).bias.requires_grad_(False)
                for p in net.parameters():
                    if p.requires_grad:
                        del optimizer.state[p]
            pair.train(2)
            sizes.append(taken())
        assert sizes[-1] - sizes[0] < pair.net.a.weight.nbytes
        pair.assert_same_state()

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
