"""The true update, several optimizers, and the gradient noise scale."""

import functools
import math

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.monitoring import Known, expect_figures, expect_records, logged
from torch import nn

import brigade
from brigade._monitor import state


def fully_sharded(model):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=dist.init_device_mesh(ranks.DEVICE, (dist.get_world_size(),)))


def weights_of(module):
    named = module.named_parameters()
    return {n: getattr(p, "full_tensor", p.detach)().detach().double().clone() for n, p in named}


def muon_with_adamw(package, parameters):
    parameters = list(parameters)
    return [
        package.Muon([p for p in parameters if p.dim() == 2], lr=0.1),
        package.AdamW([p for p in parameters if p.dim() != 2], lr=0.1),
    ]


CASES = {
    "RAdam": (brigade.DistributedDataParallel, lambda ps: [torch.optim.RAdam(ps, lr=0.1)]),
    "SGD": (nn.parallel.DistributedDataParallel, lambda ps: [torch.optim.SGD(ps, lr=0.1)]),
    "FSDP2": (fully_sharded, lambda ps: [torch.optim.AdamW(ps, lr=0.1)]),
    "Muon": (brigade.DistributedDataParallel, functools.partial(muon_with_adamw, torch.optim)),
    "ours": (brigade.DistributedDataParallel, functools.partial(muon_with_adamw, brigade.optim)),
}


@pytest.mark.any_device
def test_delta_is_the_true_change_under_any_optimizer():
    def work():
        for wrap, make in CASES.values():
            module = Known()
            nn.init.zeros_(module.b.weight)
            model = wrap(module)
            optimizers = make(model.parameters())
            monitor = brigade.Monitor(model, optimizers, watch="delta")
            for step in (1, 2):
                before = weights_of(module)
                model.zero_grad()
                model(step).backward()
                for optimizer in optimizers:
                    optimizer.step()
                delta = {name: now - before[name] for name, now in weights_of(module).items()}
                records = monitor.latest()
                assert {record.step for record in records} == {step}
                expect_records(records, {"delta": delta})
                ratios = {r.name: r for r in records if r.kind == "delta_ratio"}
                for tensors in (before, delta):
                    tensors["(all)"] = torch.cat([t.flatten() for t in tensors.values()])
                assert ratios.keys() == {name for name, old in before.items() if old.any()}
                for name, record in ratios.items():
                    expect_figures(record, delta[name] / before[name].norm(), eps=1e-12)
            monitor.close()

    ranks.run(work, 3)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (torch.optim.RAdam, "RAdam"),
        (functools.partial(torch.optim.AdamW, amsgrad=True), "AdamW with amsgrad"),
        (torch.optim.AdamW, None),
        (brigade.optim.AdamW, None),
    ],
)
def test_adams_formula_under_another_optimizer_comes_with_one_warning(make, name):
    model = Known()
    optimizer = make(model.parameters())
    with logged() as lines, brigade.Monitor(model, optimizer, watch=["update", "ratio"]):
        for step in (1, 2):
            model(step).backward()
            optimizer.step()
    assert len(lines) == bool(name)
    assert all(f"that of {name}." in line and 'watch "delta"' in line for line in lines)


@pytest.mark.parametrize("wrap", [lambda model: model, brigade.DistributedDataParallel])
def test_an_optimizer_that_sits_a_step_out_hides_no_nan(wrap):
    def work():
        model = wrap(Known())
        first, second = optimizers = muon_with_adamw(torch.optim, model.parameters())
        monitor = brigade.Monitor(model, optimizers, on_nonfinite="raise")
        for number, stepping in enumerate([[first], [first], [second, first], [first]], 1):
            model.zero_grad()
            model(number).backward()
            for optimizer in stepping:
                optimizer.step()
        model(5, {"c": math.nan}).backward()
        with pytest.raises(brigade.NonFiniteError, match="step 5"):
            second.step()
        monitor.close()

    ranks.run(work, 1)


def test_several_optimizers_under_a_scaler_have_unscaled_figures(monkeypatch):
    monkeypatch.setitem(state.metrics, "same", state.Metric("grad", torch.clone))
    model, scaler = Known(), torch.amp.GradScaler("cpu", 64)
    optimizers = muon_with_adamw(torch.optim, model.parameters())
    with brigade.Monitor(model, optimizers, watch=["grad", "same"], scaler=scaler) as monitor:
        # An overflow stops the second optimizer, then the first, and then both.
        for poison in [{"c": math.inf}, {"a": math.inf}, {"a": math.inf, "c": math.inf}, {}]:
            model.zero_grad()
            scaler.scale(model(1, poison)).backward()
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    expect_records(monitor.latest(), {"grad": gradients, "same": gradients})
    assert monitor.latest()[0].step == 3


def estimate_noise(spread, steps, accumulate=False, bad_step=None, **options):
    """The gradient is 1 in each element, and a rank's batch adds noise of that spread."""
    torch.manual_seed(dist.get_rank())
    model = brigade.DistributedDataParallel(nn.Linear(500, 1, bias=False), **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with logged() as lines, brigade.Monitor(model, optimizer, watch="noise_scale") as monitor:
        for step in range(steps):
            optimizer.zero_grad()
            for _ in range(1 + accumulate):
                factor = 1000 if (step, dist.get_rank()) == (bad_step, 1) else 1
                model(factor * (1 + spread * torch.randn(500))).backward()
            optimizer.step()
    return [(r.name, r.kind, r.mean) for r in monitor.latest()], lines


@pytest.mark.parametrize("size", [2, 3])
def test_the_noise_scale_is_the_known_one(size):
    def work():
        for spread, average in [(0.5, True), (3, True), (3, False)]:
            records, _ = estimate_noise(spread, 200, average=average)
            assert records == [("(all)", "noise_scale", pytest.approx(spread**2, rel=0.1))]
        ((*_, scale),), _ = estimate_noise(0.5, 200, bad_step=50)
        assert scale == pytest.approx(0.25, rel=0.3)

    ranks.run(work, size)


def test_a_noise_scale_that_cannot_be_known_is_left_out_with_the_reason():
    records, lines = ranks.run(lambda: estimate_noise(1, 3, accumulate=True), 2)[0]
    assert records == [] and len(lines) == 1 and "under no_sync()" in lines[0]
    records, lines = ranks.run(lambda: estimate_noise(1, 3), 1)[0]
    assert records == [] and len(lines) == 1 and "several ranks" in lines[0]


def test_a_step_that_only_close_ends_has_no_figures_that_the_ranks_would_have_to_merge():
    def work():
        model = brigade.DistributedDataParallel(Known())
        optimizers = muon_with_adamw(torch.optim, model.parameters())
        with brigade.Monitor(model, optimizers, watch=["grad", "delta"]) as monitor:
            model(1).backward()
            optimizers[1].step()
        assert {record.kind for record in monitor.latest()} == {"grad"}

    ranks.run(work, 2)
