"""bucket_cap_mb="auto", plan(), plan= and record_profile."""

import copy
import csv
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.oracle import data
from torch import nn

import brigade

SAVED = Path(__file__).with_name("plan-1.json")


def network(width=6):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 2)).double()


def batch(step, rank):
    return data(step, rank, shape=(3, 4))


def train_beside_one_process(wrapper, alone, steps):
    """Gradients are cleared every third step only, so some live in their slots as plans change."""
    size = dist.get_world_size()
    for step in steps:
        wrapper(batch(step, dist.get_rank())).square().sum().backward()
        (sum(alone(batch(step, r)).square().sum() for r in range(size)) / size).backward()
        for ours, theirs in zip(wrapper.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad)
        if step % 3 == 2:
            wrapper.zero_grad()
            alone.zero_grad()


@pytest.mark.parametrize("transport", ["shm", "gloo"])
@pytest.mark.any_device
def test_auto_switches_without_disturbing_a_gradient_and_its_plan_can_be_reused(
    transport, tmp_path
):
    def work():
        model, alone = network(), network()
        model[0].bias.register_hook(lambda _: time.sleep(0.02))
        wrapper = brigade.DistributedDataParallel(model, bucket_cap_mb="auto")
        train_beside_one_process(wrapper, alone, range(3))
        assert wrapper.plan().estimate is None
        train_beside_one_process(wrapper, alone, range(3, 7))
        plan = wrapper.plan()
        plan.save(tmp_path / "plan.json")
        for given in (plan, tmp_path / "plan.json"):
            again = copy.deepcopy(brigade.DistributedDataParallel(network(), plan=given))
            train_beside_one_process(again, network(), range(2))
            assert again.plan() == plan
        return plan

    plans = ranks.run(work, 3, env={"BRIGADE_TRANSPORT": transport})
    assert plans[0] == plans[1] == plans[2]
    assert plans[0].estimate["backward_seconds"] >= 0.02
    assert "ms/MiB" in str(plans[0])


def test_a_plan_of_format_1_is_read_and_outlives_an_unfreezing():
    def work():
        saved = brigade.DistributedDataParallel(network(), plan=SAVED).plan()
        assert saved.buckets == [["2.bias", "2.weight", "0.bias"], ["0.weight"]]

        model = network()
        model[0].requires_grad_(False)
        plan = brigade.DistributedDataParallel(copy.deepcopy(model), bucket_tensors=1).plan()
        wrapper = brigade.DistributedDataParallel(model, plan=plan)
        model.requires_grad_(True)
        train_beside_one_process(wrapper, network(), range(2))
        assert wrapper.plan().buckets == [["2.bias"], ["2.weight"], ["0.weight", "0.bias"]]

    ranks.run(work, 2)


def test_a_bad_plan_is_refused_with_its_cause(tmp_path):
    (tmp_path / "cut").write_text(SAVED.read_text()[:99])
    (tmp_path / "new").write_text(SAVED.read_text().replace('"version": 1', '"version": 2'))

    def work():
        for width, options, words in [
            (7, {"plan": SAVED}, "0.weight has 28 elements here but 24 in the plan"),
            (6, {"plan": tmp_path / "cut"}, "cut is not a plan that brigade saved"),
            (6, {"plan": tmp_path / "new"}, "format 2.*Upgrade"),
            (6, {"plan": tmp_path / "none"}, "none: No such file"),
            (6, {"plan": 3}, "what plan.. returned"),
            (6, {"plan": SAVED, "bucket_cap_mb": "auto"}, "bucket_cap_mb and plan were given"),
        ]:
            with pytest.raises(brigade.UsageError, match=words):
                brigade.DistributedDataParallel(network(width), **options)
        wrapper = brigade.DistributedDataParallel(network(), bucket_cap_mb="auto")
        with pytest.raises(brigade.UsageError, match="'auto' would have no effect"):
            wrapper.register_comm_hook(None, lambda state, bucket: None)

    ranks.run(work, 1)


def test_a_recorded_profile_has_shapes_and_times_and_leaves_the_model_alone(tmp_path):
    model = nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6, affine=True))
    model[0].weight.register_hook(lambda _: time.sleep(0.02))
    brigade.record_profile(model, lambda: model(torch.randn(3, 4)).sum(), tmp_path / "p.csv")

    title, *lines = (tmp_path / "p.csv").read_text().splitlines()
    rows = list(csv.DictReader(lines))
    assert title == "# brigade profile 1"
    assert [(row["name"], row["shape"], row["normalization"]) for row in rows] == [
        ("0.weight", "6x4", "0"),
        ("1.weight", "6", "1"),
        ("1.bias", "6", "1"),
    ]
    assert float(rows[0]["ready_ms"]) >= float(rows[1]["ready_ms"]) + 20
    assert model[0].weight.grad is None
    assert model[1].num_batches_tracked == 0
