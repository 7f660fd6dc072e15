""" "raise" and "skip" guard what each update reads, however it got there."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.monitoring import Known, expect_records, logged
from torch import nn

import brigade

WRAPPERS = brigade.DistributedDataParallel, nn.parallel.DistributedDataParallel
SGD = torch.optim.SGD


def spoil(tensor):
    """On the last rank alone, and leaving no trace in the tensor's version."""
    if dist.get_rank() == dist.get_world_size() - 1:
        tensor.grad.data.view(-1)[0] = math.nan


def edit(model, optimizer, extra):
    model(1).backward()
    spoil(model.module.c.weight)
    optimizer.step()


def edit_in_a_later_hook(model, optimizer, extra):
    model(1).backward()
    with optimizer.register_step_pre_hook(lambda *_: spoil(model.module.c.weight)):
        optimizer.step()


def earlier_backward(model, optimizer, extra):
    model(1, {"c": math.nan}).backward()
    kept = model.module.c.weight.grad.clone()
    model.zero_grad()
    model(2).backward()
    model.module.c.weight.grad += kept
    optimizer.step()


def new_optimizer(model, optimizer, extra):
    model(1, {"c": math.nan} if dist.get_rank() else None).backward()
    SGD(model.parameters()).step()


def new_optimizer_without_backward(model, optimizer, extra):
    model.module.c.weight.grad = torch.ones_like(model.module.c.weight)
    spoil(model.module.c.weight)
    SGD(model.parameters()).step()


def optimizer_of_the_other_parameters(model, optimizer, extra):
    model(1, {"e": math.inf}).backward()
    SGD(model.module.e.parameters()).step()


def tensor_of_the_optimizers_own(model, optimizer, extra):
    (model(1) + extra.sum()).backward()
    spoil(extra)
    optimizer.step()


def learning_rate(model, optimizer, extra):
    model(1).backward()
    optimizer.param_groups[0]["lr"] = math.nan
    try:
        optimizer.step()
    finally:
        optimizer.param_groups[0]["lr"] = 0.1


def edit_after_unscaling(model, optimizer, extra):
    scaler = torch.amp.GradScaler(ranks.DEVICE, 4)
    scaler.scale(model(1)).backward()
    scaler.unscale_(optimizer)
    spoil(model.module.c.weight)
    scaler.step(optimizer)
    scaler.update()


class Sharpness(torch.optim.Optimizer):
    """As SAM does, it moves the weights by the gradients before it calls its closure."""

    def step(self, closure):
        for p in self.param_groups[0]["params"]:
            p.data += 0 if p.grad is None else p.grad
        closure()


def move_before_the_closure(model, optimizer, extra):
    model(1, {"c": math.nan}).backward()
    Sharpness(model.parameters(), {}).step(model.zero_grad)


SCRIPTS = [
    edit,
    edit_in_a_later_hook,
    earlier_backward,
    new_optimizer,
    new_optimizer_without_backward,
    optimizer_of_the_other_parameters,
    tensor_of_the_optimizers_own,
    learning_rate,
    edit_after_unscaling,
    move_before_the_closure,
]


@pytest.mark.parametrize("mode", ["raise", "skip"])
@pytest.mark.any_device
def test_no_rank_updates_from_a_nan(mode):
    def work():
        for wrap in WRAPPERS:
            for script in SCRIPTS:
                print(wrap, script.__name__)
                model, extra, alerts = wrap(net := Known()), nn.Parameter(torch.ones(2)), []
                optimizer = SGD([*list(net.parameters())[:-1], extra], lr=0.1)
                with brigade.Monitor(model, optimizer, on_nonfinite=mode, on_alert=alerts.append):
                    before = copy.deepcopy([*net.parameters(), extra])
                    if mode == "raise":
                        with pytest.raises(brigade.NonFiniteError):
                            script(model, optimizer, extra)
                    else:
                        script(model, optimizer, extra)
                    assert all(map(torch.equal, before, [*net.parameters(), extra]))
                    assert [alert.kind for alert in alerts] == ["nonfinite"]
                    model.zero_grad()
                    extra.grad = None
                    model(1).backward()
                    optimizer.step()
                    assert not torch.equal(before[0], net.a.weight)
                assert not optimizer._optimizer_step_pre_hooks

    ranks.run(work, 2)


def test_the_error_names_the_rank_and_the_tensor():
    def work():
        model, extra = brigade.DistributedDataParallel(Known()), nn.Parameter(torch.ones(2))
        optimizer = SGD([{"params": model.parameters()}, {"params": [extra]}])
        brigade.Monitor(model, optimizer, on_nonfinite="raise")
        with pytest.raises(brigade.NonFiniteError) as error:
            tensor_of_the_optimizers_own(model, optimizer, extra)
        return str(error.value)

    words = "step 1: on rank 2, the update would read a NaN in the gradient of "
    assert ranks.run(work, 3) == [words + 'SGD.param_groups[1]["params"][0].'] * 3


@pytest.mark.parametrize("mode", ["raise", "skip"])
def test_every_call_of_a_closure_is_guarded(mode):
    model, calls = nn.Linear(4, 1), []
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1)

    def closure():
        calls.append(optimizer.zero_grad())
        loss = model(torch.eye(4)).square().sum() * (math.nan if len(calls) == 3 else 1)
        loss.backward()
        return loss

    with brigade.Monitor(model, optimizer, on_nonfinite=mode):
        if mode == "raise":
            with pytest.raises(brigade.NonFiniteError):
                optimizer.step(closure)
        else:
            optimizer.step(closure)
    assert len(calls) == 3 and model.weight.isfinite().all()


def test_an_update_that_the_script_has_repaired_goes_ahead():
    model, alerts = Known(), []
    optimizer, before = SGD(model.parameters()), model.c.weight.clone()
    with brigade.Monitor(model, optimizer, on_nonfinite="raise", on_alert=alerts.append):
        model(1, {"c": math.nan}).backward()
        model.c.weight.grad.nan_to_num_()
        optimizer.step()
    assert "has removed it" in alerts[0].message and not torch.equal(before, model.c.weight)


def test_a_second_optimizer_stops_after_ten_skips_in_a_row_and_not_in_all():
    model = Known()
    given, other = SGD(model.a.parameters()), SGD(model.c.parameters())

    def step(poison):
        model.zero_grad()
        model(1, {"c": poison}).backward()
        other.step()

    with brigade.Monitor(model, given, on_nonfinite="skip"):
        for poison in [*[math.nan] * 10, None, *[math.nan] * 10]:
            step(poison)
        with pytest.raises(brigade.NonFiniteError):
            step(math.nan)
    assert model.c.weight.isfinite().all()


def test_in_a_join_and_after_it_the_ranks_that_train_skip_together():
    def work():
        for wrap in WRAPPERS:
            model, alerts = wrap(Known()), []
            optimizer = SGD(model.parameters(), lr=0.1)
            brigade.Monitor(model, optimizer, on_nonfinite="skip", on_alert=alerts.append)

            def step(spoilt, model=model, optimizer=optimizer):
                model.zero_grad()
                before = model.module.a.weight.clone()
                edit(model, optimizer, None) if spoilt else (model(1).backward(), optimizer.step())
                assert torch.equal(before, model.module.a.weight) == spoilt

            with model.join():
                for spoilt in [False, True, False][: 3 if dist.get_rank() else 1]:
                    step(spoilt)
            step(True)
            assert [(a.step, a.ranks) for a in alerts] == [(2, (2,)), (3, (2,))][
                not dist.get_rank() :
            ]

    ranks.run(work, 3)


def test_the_records_go_on_under_later_optimizers():
    model = Known()
    first, *others = model.parameters()
    phases = [[SGD(model.parameters())], [torch.optim.Adam(model.parameters())]]
    phases.append([SGD([first], lr=0.5), torch.optim.Adam(others)])
    with logged(), brigade.Monitor(model, phases[0], watch="delta") as monitor:
        for step, optimizers in enumerate([*phases, phases[2], phases[0], phases[0]], 1):
            before = copy.deepcopy(model.state_dict())
            model(step).backward()
            for optimizer in optimizers:
                optimizer.step()
            assert {record.step for record in monitor.latest()} == {step}
            if step != 3:  # whose second optimizer came after the step had ended
                delta = {name: p - before[name] for name, p in model.named_parameters()}
                expect_records(monitor.latest(), {"delta": delta})
