"""Alerts name their cause, and a step with a NaN can be skipped."""

import copy
import functools
import math

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.monitoring import Known, logged
from support.troubles import Sleepy
from torch import nn

import brigade

WRAPPERS = {
    "brigade": brigade.DistributedDataParallel,
    "stock": nn.parallel.DistributedDataParallel,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_spike_names_the_ranks_whose_own_gradients_made_it(wrapper):
    def work():
        def spike(factors, backwards=1):
            model = WRAPPERS[wrapper](Known())
            optimizer, alerts = torch.optim.SGD(model.parameters(), lr=0), []
            with brigade.Monitor(model, optimizer, on_alert=alerts.append, watch=[]):
                for step in range(8):
                    optimizer.zero_grad()
                    (model(step) * (factors[dist.get_rank()] if step == 7 else 1)).backward()
                    for _ in range(1, backwards):  # which find it in every rank's gradient
                        model(step).backward()
                    optimizer.step()
            (alert,) = alerts
            return alert

        assert "It came from rank 1, whose own gradient is " in spike([1, 200, 1]).message
        assert spike([1, 1, 600], backwards=3).ranks == (2,)
        assert spike([10_000, 1, 500]).ranks == (0, 2)
        everyone = spike([40, 50, 60])
        assert everyone.ranks == (0, 1, 2) and "learning rate" in everyone.message

    ranks.run(work, 3)


class Masked(Sleepy):
    def __init__(self):
        super().__init__()
        self.mask = nn.Threshold(-1e9, 0)

    def forward(self, x):
        scores = self.mask(x.masked_fill(torch.arange(8) == 0, -math.inf) * 1)
        return super().forward(scores)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_nan_made_in_forward_names_its_module_and_rank_at_any_step(wrapper):
    def work():
        def alerts_of(plant, data=1.0, loss=torch.sum, every=1):
            module = Masked()
            model, alerts, mine = WRAPPERS[wrapper](module), [], dist.get_rank() == 1
            optimizer = torch.optim.SGD(model.parameters())
            options = {"watch": "activation", "every": every, "on_alert": alerts.append}
            with logged() as lines, brigade.Monitor(model, optimizer, **options):
                for step in range(1, 6):
                    now = step == 3 and mine
                    if now and plant:
                        hook = module.norm.register_forward_hook(plant, prepend=True)
                    optimizer.zero_grad()
                    output = model(torch.randn(4, 8) * (data if now else 1))
                    (loss if now else torch.sum)(output).backward()
                    optimizer.step()
                    if now and plant:
                        hook.remove()
            assert [alert.step for alert in alerts] == [3, 4, 5]
            assert lines == [alerts[0].message] * (dist.get_rank() == 0)  # one event
            assert alerts[0].ranks == (1,)
            return alerts[0].name, alerts[0].message

        for every in (1, 100):
            assert alerts_of(lambda *args: args[2] * math.nan, every=every) == (
                "norm",
                "step 3: rank 1 produced a NaN in forward, first in the output of norm.",
            )
        assert "an infinity in forward" in alerts_of(lambda *args: args[2] * math.inf)[1]
        assert alerts_of(None, data=math.nan)[1].endswith("first in the input of mask.")
        name, message = alerts_of(None, loss=lambda output: (output - 99).sqrt().sum())
        assert name.startswith("out.") and "look at the loss" in message

    ranks.run(work, 2)


OPTIMIZERS = {
    "AdamW": torch.optim.AdamW,
    "fused": functools.partial(torch.optim.Adam, fused=True),
    "SGD": functools.partial(torch.optim.SGD, momentum=0.9, weight_decay=0.1),
    "ours": functools.partial(brigade.optim.AdamW, max_grad_norm=1),
    "our SGD": functools.partial(brigade.optim.SGD, momentum=0.9, weight_decay=0.1),
}


def optimizers_for(name, model):
    if name in OPTIMIZERS:
        return [OPTIMIZERS[name](model.parameters())]
    matrices = [p for p in model.parameters() if p.dim() == 2]
    others = [p for p in model.parameters() if p.dim() != 2]
    return [brigade.optim.Muon(matrices), torch.optim.AdamW(others)]


@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.any_device
def test_a_skipped_step_is_as_if_its_batch_had_never_come(closure):
    def train(name, batches, monitored):
        model = brigade.DistributedDataParallel(Known())
        optimizers, alerts = optimizers_for(name, model), []
        if monitored:
            options = {"on_nonfinite": "skip", "on_alert": alerts.append}
            monitor = brigade.Monitor(model, optimizers, **options)
        for batch in batches:

            def backward(batch=batch):
                model.zero_grad()
                loss = model(batch, {"c": math.nan} if batch == 0 == dist.get_rank() else None)
                loss.backward()
                return loss

            assert (optimizers[0].step(backward) if closure else backward()) is not None
            for optimizer in optimizers[closure:]:
                optimizer.step()
            assert all(p.grad is not None for p in model.parameters())
        if monitored:
            assert [(a.step, a.ranks) for a in alerts] == [(1, (0,)), (3, (0,)), (3, (0,))]
            assert "skipped" in alerts[0].message and monitor.latest()[0].step == 3
        return copy.deepcopy((model.state_dict(), [o.state_dict()["state"] for o in optimizers]))

    def work():
        for name in [*OPTIMIZERS, "Muon with AdamW"]:
            expected = train(name, [1, 2, 3], False)
            found = train(name, [0, 1, 2, 0, 0, 3], True)
            torch.testing.assert_close(found, expected, rtol=0, atol=0)

    ranks.run(work, 2)


def test_skipping_ends_after_ten_in_a_row_and_tells_of_spoilt_buffers():
    model = Sleepy(buffers=True)
    optimizer, alerts = torch.optim.AdamW(model.parameters()), []
    with brigade.Monitor(model, optimizer, on_nonfinite="skip", on_alert=alerts.append):

        def step(factor):
            optimizer.zero_grad()
            model(torch.randn(4, 8) * factor).sum().backward()
            optimizer.step()

        for factor in [*[math.nan] * 10, 1, *[math.nan] * 10]:
            step(factor)
        with pytest.raises(brigade.NonFiniteError, match="The 10 steps before it were skipped"):
            step(math.nan)
    assert "does not undo the NaN in the buffer norm.running_mean of rank 0" in alerts[0].message
    assert all(p.isfinite().all() for p in model.parameters())


def test_skip_is_refused_where_it_could_not_be_kept():
    class Foreign:
        def step(self):
            pass

    for optimizer in (None, Foreign()):
        with pytest.raises(brigade.UsageError, match='"skip" works on optimizers'):
            brigade.Monitor(Known(), optimizer, on_nonfinite="skip")


def test_skip_holds_back_all_optimizers_where_a_scaler_would_stop_only_one():
    model, scaler = Known(), torch.amp.GradScaler("cpu", 4)
    optimizers, before = optimizers_for("two", model), copy.deepcopy(model.state_dict())
    with brigade.Monitor(model, optimizers, on_nonfinite="skip"):
        for poisoned in "ac":
            model.zero_grad()
            scaler.scale(model(1, {poisoned: math.inf})).backward()
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_wrapper_that_may_move_weights_itself_refuses_skip_and_warns_of_delta():
    class Lookahead:
        def __init__(self, optimizer):
            self.optimizer = optimizer

    model = Known()
    optimizer = Lookahead(torch.optim.SGD(model.parameters()))
    with pytest.raises(brigade.UsageError, match="Lookahead"):
        brigade.Monitor(model, optimizer, on_nonfinite="skip")
    with logged() as lines:
        brigade.Monitor(model, optimizer, watch="delta").close()
    assert len(lines) == 1 and "Lookahead" in lines[0]


def test_a_spike_in_one_of_two_wrappers_groups_is_blamed_within_that():
    def work():
        group, _ = dist.new_subgroups(2)
        model, alerts = brigade.DistributedDataParallel(Sleepy(), process_group=group), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        with brigade.Monitor(
            model, optimizer, process_group=dist.group.WORLD, on_alert=alerts.append
        ):
            for step in range(8):
                optimizer.zero_grad()
                factor = 500 if (step, dist.get_rank()) == (6, 3) else 1
                (model(torch.ones(4, 8)).sum() * factor).backward()
                optimizer.step()
        dist.barrier()
        return [alert.ranks for alert in alerts]

    assert ranks.run(work, 4) == [[], [], [(3,)], [(3,)]]


@pytest.mark.parametrize("by", ["monitor", "scaler", "scaler in a fused step"])
def test_an_alert_says_how_many_skipped_steps_its_number_leaves_out(by):
    model, alerts = Known(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0, fused="fused" in by)
    scaler = torch.amp.GradScaler("cpu", 2.0**10, enabled=by != "monitor")
    with brigade.Monitor(model, optimizer, on_nonfinite="skip", on_alert=alerts.append):
        for batch in range(1, 21):
            optimizer.zero_grad()
            factor = {3: math.inf, 5: math.inf, 20: 1000}.get(batch, 1)
            scaler.scale(model(1) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
    assert (alerts[-1].kind, alerts[-1].step) == ("spike", 18)
    assert alerts[-1].message.endswith("The count leaves out 2 earlier steps that were skipped.")
    if by == "monitor":
        assert "leaves out" not in alerts[0].message and "1 earlier step that" in alerts[1].message
