"""A step that cannot be right is an error that names its cause, and leaves no mixture behind."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.optimizers import Pair, Wide, batch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.fsdp import fully_shard

import brigade
from brigade import DistributedDataParallel as DDP

DIFFERENCES = {
    r"the update of a.bias is \(lr=0.01.* on rank 0 but \(lr=0.5.* on rank 1": lambda pair: (
        pair.ours.param_groups[0].update(lr=0.5)
    ),
    r"max_grad_norm is \(none\) on rank 0 but \(2\) on rank 1": lambda pair: setattr(
        pair.ours, "max_grad_norm", 2
    ),
    "a gradient for b.bias is on rank 0 but not on rank 1": lambda pair: setattr(
        pair.net.b.bias, "grad", None
    ),
    "a gradient for a.bias is on rank 0 but not on rank 1": lambda pair: pair.net.zero_grad(),
    "the gradient of c.weight .* on rank 1": lambda pair: pair.net.c.weight.grad.data.mul_(1.001),
    "the value of c.weight .* on rank 1": lambda pair: pair.net.c.weight.data.mul_(1.001),
    "state for c.weight .* edited.* on rank 1": lambda pair: pair.ours.state[pair.net.c.weight][
        "exp_avg"
    ][5, 5].add_(1),
    r"an overflow is \(not found\) on rank 0 but \(found\) on rank 1": lambda pair: setattr(
        pair.ours, "found_inf", torch.ones(())
    ),
}


@pytest.mark.any_device
@pytest.mark.parametrize("transport", ["auto", "gloo"])
def test_what_one_rank_does_alone_is_named_on_all(transport):
    def check():
        for words, change in DIFFERENCES.items():
            pair = Pair("AdamW")
            pair.step()
            pair.backward()
            if dist.get_rank() == 1:
                change(pair)
            before = [p.clone() for p in pair.net.parameters()]
            with pytest.raises(brigade.MismatchError, match=words):
                pair.ours.step()
            torch.testing.assert_close(list(pair.net.parameters()), before, rtol=0, atol=0)

    ranks.run(check, 3, env={"BRIGADE_TRANSPORT": transport})


def under_no_sync(model, loss):
    with model.no_sync():
        loss(model).backward()


def after_the_mean(model, loss):
    (loss(model) * 0).backward()
    if dist.get_rank() == 1:
        loss(model.module).backward()


def by_hand(model, loss):
    (model.module.weight.grad,) = torch.autograd.grad(loss(model.module), model.module.weight)


def by_a_hook_that_does_nothing(model, loss):
    model.register_comm_hook(None, noop_hook)
    loss(model).backward()


@pytest.mark.parametrize(
    "backward", [under_no_sync, after_the_mean, by_hand, by_a_hook_that_does_nothing]
)
def test_a_gradient_that_was_not_averaged_is_found_by_its_one_odd_element(backward):
    def check():
        model = DDP(nn.Embedding(100_000, 1))
        optimizer = brigade.optim.SGD(model.parameters(), 0.1)

        def loss(module):
            return module(torch.tensor([500 + dist.get_rank()])).sum()

        loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()
        backward(model, loss)
        with pytest.raises(brigade.MismatchError, match=r"gradient of weight .* were averaged"):
            optimizer.step()

    ranks.run(check, 2)


def test_gradients_that_the_script_has_averaged_itself_are_taken():
    def check():
        pair = Pair("AdamW")
        pair.step()
        with pair.model.no_sync():
            pair.backward()
        for net in pair.nets:
            for p in net.parameters():
                dist.all_reduce(p.grad)
        pair.ours.step()
        pair.follow()
        pair.assert_same_weights()

    ranks.run(check, 2)


def set_a_weight(p):
    nn.init.constant_(p[33:34, 33], 7)


def set_a_weights_data(p):
    p.data[33, 33] = 7


def set_a_gradients_data(p):
    p.grad.data[33, 33] = 7


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("edit", "dtype", "words"),
    [
        (set_a_weight, torch.float32, "the value of"),
        (set_a_weights_data, torch.bfloat16, "the value of"),
        (set_a_gradients_data, torch.float32, "the gradient of"),
        (set_a_weights_data, torch.float32, None),
    ],
)
def test_one_ranks_edit_of_one_element_is_refused_or_kept(edit, dtype, words):
    def check():
        model = DDP(net := Wide(dtype=dtype))
        optimizer = brigade.optim.AdamW(net.parameters())
        for step in range(2):
            optimizer.zero_grad()
            model(batch(step, dtype=dtype)).sum().backward()
            if step == 0:
                optimizer.step()
        if dist.get_rank() == 1:  # the element is in rank 0's slice
            edit(net.a.weight)
        if words:
            with pytest.raises(brigade.MismatchError, match=rf"{words} a\.weight"):
                optimizer.step()
        else:
            optimizer.step()
            assert (6.9 < net.a.weight[33, 33] < 7.1) == (dist.get_rank() == 1)

    ranks.run(check, 2)


def test_the_sample_moves_on_so_that_an_edit_to_a_few_weights_is_found_in_time():
    def check():
        pair = Pair("SGD", lr=0.0)
        pair.step()
        with pytest.raises(brigade.MismatchError, match=r"the value of a\.weight"):
            for _ in range(200):
                pair.net.a.weight.data[33, :30] = dist.get_rank()
                pair.backward()
                pair.ours.step()

    ranks.run(check, 2)


def test_join_is_refused_and_the_optimizer_works_again_afterwards():
    def check():
        pair = Pair("AdamW")
        with Join([pair.model]):
            pair.backward()
            with pytest.raises(brigade.UsageError, match="under Join"):
                pair.ours.step()
        pair.step()

    ranks.run(check, 2)


def test_a_step_inside_backward_is_refused():
    def check():
        pair = Pair("SGD")
        pair.net.d.bias.register_post_accumulate_grad_hook(lambda _: pair.ours.step())
        with pytest.raises(brigade.UsageError, match="cannot step during a backward"):
            pair.backward()

    ranks.run(check, 2)


@pytest.mark.parametrize(
    ("trouble", "error", "words"),
    [
        ("skips", brigade.MismatchError, "rank . is in optimizer step.*rank 1 is in bucket"),
        ("dies", brigade.PeerError, "rank 1 has died"),
        ("hangs", brigade.TimeoutError, "optimizer step.*rank 1 did not arrive"),
        ("dies in the update", brigade.PeerError, "optimizer update.*rank 1 has died"),
        ("raises in the update", brigade.PeerError, "rank 1 gave up.*ZeroDivisionError"),
    ],
)
def test_a_rank_in_trouble_is_named(trouble, error, words, tmp_path):
    def die(*_, **__):
        os.kill(os.getpid(), signal.SIGKILL)

    def check():
        pair = Pair("Muon")
        pair.step()
        pair.backward()
        if dist.get_rank() == 1:
            if trouble.endswith("update"):
                torch.addmm = die if trouble.startswith("dies") else lambda *_, **__: 1 / 0
            wait = (tmp_path / "over").read_text
            {"skips": pair.backward, "dies": die, "hangs": wait}.get(trouble, pair.ours.step)()
            return
        with pytest.raises(error, match=f"(?s){words}"):
            pair.ours.step()
        if trouble == "hangs":
            (tmp_path / "over").write_text("")
        pair.assert_same_state()  # so a script can still save
        torch.testing.assert_close(pair.net.state_dict(), pair.twin.state_dict())

    os.mkfifo(tmp_path / "over")
    outcomes = ranks.outcomes(check, 2, timeout=3 if trouble == "hangs" else 600)
    assert outcomes[0] is None


@pytest.mark.parametrize(
    ("options", "words"),
    [
        *(({"max_grad_norm": bad}, "positive number") for bad in (0, -1, torch.nan, "1", True)),
        ({"master_weights": "no"}, "must be a bool"),
        ({"differentiable": True, "max_grad_norm": 1}, "torch's own step"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(brigade.UsageError, match=words):
        brigade.optim.AdamW(Wide().parameters(), **options)


def test_a_group_cannot_have_a_limit_of_its_own():
    with pytest.raises(brigade.UsageError, match="for a whole optimizer"):
        brigade.optim.AdamW([{"params": Wide().parameters(), "max_grad_norm": 1}])


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_parameters_that_cannot_be_updated_are_refused_before_any_is():
    def refused(words, *others, kind="AdamW"):
        good = nn.Parameter(torch.ones(2, 2))
        optimizer = getattr(brigade.optim, kind)([good])
        optimizer.add_param_group({"params": others})
        for p in good, *others:
            p.grad = torch.ones_like(p) if p.grad is None else p.grad
        with pytest.raises(brigade.UsageError, match=words):
            optimizer.step()
        assert good.eq(1).all()

    refused("parameter 0 of group 1: it is on meta", nn.Parameter(torch.ones(2, device="meta")))
    refused("same address", nn.Parameter(torch.ones(1).expand(3)))
    refused("float8|Float8", nn.Parameter(torch.ones(2, dtype=torch.float8_e5m2)))
    refused("twice", *[nn.Parameter(torch.ones(2))] * 2)
    refused("only real matrices", nn.Parameter(torch.ones(2)), kind="Muon")
    (sparse := nn.Parameter(torch.ones(2))).grad = torch.ones(2).to_sparse()
    refused("SparseAdam", sparse)


def test_fsdp2s_parameters_are_refused():
    def check():
        model = fully_shard(Wide())
        model(batch(0)).sum().backward()
        with pytest.raises(brigade.UsageError, match=r"DTensor.* Use torch's optimizer"):
            brigade.optim.AdamW(model.parameters()).step()

    ranks.run(check, 2)
