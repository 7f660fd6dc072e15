"""NaNs, infinities and spikes."""

import math

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.monitoring import Known, logged, read_csv
from torch import nn

import brigade


def fully_sharded(model):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=dist.init_device_mesh(ranks.DEVICE, (dist.get_world_size(),)))


WRAPPERS = {
    "brigade": brigade.DistributedDataParallel,
    "stock": nn.parallel.DistributedDataParallel,
    "FSDP2": fully_sharded,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.any_device
def test_a_nan_stops_all_ranks_before_the_update_and_names_its_origin(wrapper, tmp_path):
    def work():
        model = WRAPPERS[wrapper](Known())
        optimizer = torch.optim.Adam(model.parameters())
        alerts = []
        options = {"watch": "param", "targets": "e", "every": 100, "on_alert": alerts.append}
        brigade.Monitor(model, optimizer, out=tmp_path, on_nonfinite="raise", **options)

        def weights():
            return [getattr(p, "_local_tensor", p).detach().clone() for p in model.parameters()]

        def step(poisons):
            optimizer.zero_grad()
            model(1, poisons.get(dist.get_rank())).backward()
            model(2).backward()  # by now every rank's own gradient has it
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # and now every parameter's
            optimizer.step()

        step({})
        before = weights()
        with logged() as lines:
            with pytest.raises(brigade.NonFiniteError, match="rank 2"):
                step({2: {"a": math.nan, "c": math.nan}})
            with pytest.raises(FloatingPointError):
                step({0: {"b": math.inf}, 1: {"d": math.inf}})
        assert all(map(torch.equal, before, weights()))
        step({})
        assert not any(map(torch.equal, before[:1], weights()))
        return lines, [(a.step, a.kind, a.name, a.ranks) for a in alerts]

    hint = " If forward made it, watching activation names the module."
    expected = [
        f"step 2: rank 2 produced a NaN, first in the gradient of c.weight.{hint}",
        f"step 2: rank 0 and rank 1 produced an infinity, first in the gradient of d.weight.{hint}"
        " The count leaves out 1 earlier step that was skipped.",
    ]
    alerts = [(2, "nonfinite", "c.weight", (2,)), (2, "nonfinite", "d.weight", (0, 1))]
    assert ranks.run(work, 3) == [(expected, alerts), ([], alerts), ([], alerts)]
    assert [row["message"] for row in read_csv(tmp_path / "alerts.csv")] == expected


def test_other_origins_are_told_apart():
    def work():
        def alert_of(wrap, edit=None, hook=None, poison=None):
            model = Known()
            wrapper = wrap(model)
            optimizer, alerts = torch.optim.SGD(model.parameters()), []
            with brigade.Monitor(wrapper, optimizer, on_alert=alerts.append):
                if hook and dist.get_rank() == 1:
                    model.c.weight.register_hook(hook)
                wrapper(1, poison).backward()
                if edit and dist.get_rank() == 1:
                    model.d.weight.grad[0] = edit
                optimizer.step()
            (alert,) = alerts
            return alert.name, alert.ranks, str(alert)

        for wrap in (WRAPPERS["stock"], WRAPPERS["brigade"]):
            assert alert_of(wrap, hook=lambda grad: grad * math.nan)[:2] == ("c.weight", (1,))
        assert alert_of(WRAPPERS["stock"], edit=math.inf)[:2] == ("d.weight", (1,))
        name, culprits, message = alert_of(
            lambda model: brigade.DistributedDataParallel(model, average=False), poison={"b": 3e38}
        )
        assert (name, culprits) == ("b.weight", ()) and "overflowed" in message

    ranks.run(work, 2)


def test_a_join_is_monitored_without_hanging(tmp_path):
    def work():
        for wrap in (WRAPPERS["stock"], WRAPPERS["brigade"]):
            model = wrap(Known())
            optimizer, alerts = torch.optim.Adam(model.parameters()), []
            monitor = brigade.Monitor(
                model, optimizer, watch=["grad", "update"], on_alert=alerts.append
            )
            with model.join():
                for step in range(1, 2 + 2 * dist.get_rank()):
                    model(step, {"c": math.nan} if step == 3 else None).backward()
                    optimizer.step()
            assert len(monitor.latest()) == 12
            assert [(a.step, a.ranks) for a in alerts] == [(3, (1,))] * dist.get_rank()

    ranks.run(work, 2)


def train(factors, **options):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    optimizer, alerts = torch.optim.SGD(model.parameters(), lr=0), []
    with logged() as lines, brigade.Monitor(model, optimizer, on_alert=alerts.append, **options):
        for factor in factors:
            optimizer.zero_grad()
            (model[0].weight.sum() * factor + model[1].weight.sum()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            model.apply(lambda layer: getattr(layer, "reset_parameters", lambda: None)())
    return alerts, [line for line in lines if "is missing" not in line]


def test_a_spike_is_found_after_a_nan_and_behind_clipping():
    factors = [1, 2, 1, 2, 1, math.nan, 2, 1, 500, 1, 9]
    alerts, lines = train(factors, every=50)
    assert [(a.step, a.kind, a.name) for a in alerts] == [
        (6, "nonfinite", "0.weight"),
        (9, "spike", "0.weight"),
    ]
    assert "its norm is 1e+03, which is 350 times its running mean" in lines[1]
    assert [a.kind for a in train(factors, spike=None)[0]] == ["nonfinite"]


def test_a_lasting_nan_reaches_the_callback_at_each_step_and_the_log_seldom():
    alerts, lines = train([math.nan] * 25)
    assert [alert.step for alert in alerts] == list(range(1, 26))
    assert [line.partition(":")[0] for line in lines] == ["step 1", "step 10"]


def test_a_nan_that_no_loss_scale_cures_is_an_alarm():
    model = Known()
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler(ranks.DEVICE, 4)
    with brigade.Monitor(model, optimizer, on_nonfinite="raise"):
        with pytest.raises(brigade.NonFiniteError, match=r"step 1: rank 0 .* b\.weight"):
            for _ in range(10):
                optimizer.zero_grad()
                scaler.scale(model(1, {"b": math.nan})).backward()
                scaler.step(optimizer)
                scaler.update()
        assert scaler.get_scale() == 0.5
