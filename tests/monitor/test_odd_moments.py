"""Optimizers whose moments are not one plain number for each element."""

import pytest
import torch
from support import monitoring, ranks
from support.monitoring import expect_records, logged
from torch import nn

import brigade
from brigade.monitor import register_metric

KINDS = ("exp_avg", "exp_avg_sq", "update", "ratio", "direction")


class Opaque(torch.Tensor):
    """Keeps 8-bit codes and a scale, and has no memory of its own."""

    @staticmethod
    def __new__(cls, values):
        self = torch.Tensor._make_wrapper_subclass(cls, values.shape)
        self.scale = values.abs().max() / 127
        self.codes = (values / self.scale).round().to(torch.int8)
        return self

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError(function)


class Quantized(Opaque):
    def dequantize(self):
        return self.codes * self.scale


class NeedsATable(Opaque):
    def dequantize(self, table):
        return table[self.codes]


def same(moment):
    return moment


# How m and v are stored, and the kinds that can still be given.
FORMS = {
    "low rank": (lambda m: m[:2], lambda v: v[:2], ()),
    "transposed": (lambda m: m.T, lambda v: v.T, ()),
    "uint8": (lambda m: (m * 99).abs().byte(), lambda v: (v * 99).byte(), ()),
    "float8": (lambda m: m.to(torch.float8_e4m3fn), lambda v: v.to(torch.float8_e5m2), ()),
    "opaque": (Opaque, Opaque, ()),
    "v by row": (same, lambda v: v.mean(1, keepdim=True), ("exp_avg", "direction")),
    "one v": (same, torch.sum, ("exp_avg", "direction")),
    "m as signs": (lambda m: m > 0, same, ("exp_avg_sq",)),
    "quantized": (Quantized, Quantized, ("exp_avg", "exp_avg_sq", "direction")),
    "sparse": (torch.Tensor.to_sparse, torch.Tensor.to_sparse, KINDS),
}


class Storing(torch.optim.Optimizer):
    """Adam's first step, with the moments of matrices in another form."""

    def __init__(self, parameters, store_m=same, store_v=same):
        super().__init__(parameters, {"betas": (0.9, 0.99), "eps": 1e-8})
        self.stores = store_m, store_v

    def step(self):
        for p in self.param_groups[0]["params"]:
            store_m, store_v = self.stores if p.dim() == 2 else (same, same)
            m, v = 0.1 * p.grad, 0.01 * p.grad**2
            self.state[p] = {"step": 1, "exp_avg": store_m(m), "exp_avg_sq": store_v(v)}


def train(model, optimizer, **options):
    with logged() as lines, brigade.Monitor(model, optimizer, **options) as monitor:
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.linspace(-1, 2, 4)).square().sum().backward()
            optimizer.step()
    # Storing's step is not Adam's, which has a warning of its own.
    return monitor.latest(), [line for line in lines if "Adam's formula" not in line]


def plain(moment):
    return moment.dequantize() if isinstance(moment, Quantized) else moment.to_dense()


@pytest.mark.parametrize("watch", [KINDS, ("exp_avg",), ("exp_avg_sq",), ("update",)], ids=",".join)
@pytest.mark.parametrize("form", FORMS)
def test_a_kind_has_its_true_figures_or_is_named_in_one_warning(form, watch):
    *stores, given = FORMS[form]
    model = nn.Linear(4, 3)
    optimizer = Storing(model.parameters(), *stores)
    records, lines = train(model, optimizer, watch=watch)

    for kind in watch:
        expected = {}
        for name, p in model.named_parameters():
            if name == "bias" or kind in given:
                state = optimizer.state[p]
                m = plain(state["exp_avg"]) if kind != "exp_avg_sq" else p.grad
                v = plain(state["exp_avg_sq"]) if kind not in ("exp_avg", "direction") else p.grad
                expected[name] = monitoring.derived(m, v, p.grad, 1, (0.9, 0.99), 1e-8)[kind]
        expect_records(records, {kind: expected}, whole=kind in given)
    left_out = [kind for kind in watch if kind not in given]
    assert len(lines) == bool(left_out)
    for line in lines:
        what, _, kinds = line.partition(", so that parameter has no record of ")
        assert "quantized, low-rank" in what and what.endswith("for weight")
        assert kinds.partition(".")[0].replace(" or", ",").split(", ") == left_out


def test_the_first_rank_tells_of_what_another_could_not_read():
    def work():
        model = brigade.DistributedDataParallel(nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 9)))
        records, lines = train(model, Storing(model.parameters(), Opaque, Opaque), watch=KINDS)
        assert {record.name for record in records} == {"0.bias", "1.bias"}
        return lines

    (line,), nothing = ranks.run(work, 2)
    assert "for 0.weight and 1 more" in line and nothing == []


def test_a_metric_gets_the_values_and_never_the_codes():
    register_metric("doubled", lambda m: 2 * m, of="exp_avg")
    model = nn.Linear(4, 3, bias=False)
    optimizer = Storing(model.parameters(), Quantized)
    records, _ = train(model, optimizer, watch="doubled")
    expected = 2 * plain(optimizer.state[model.weight]["exp_avg"])
    expect_records(records, {"doubled": {"weight": expected}})
    records, lines = train(model, Storing(model.parameters(), Opaque), watch="doubled")
    assert records == [] and "no record of doubled" in lines[0]


def test_adafactor_has_no_moments_and_the_warning_names_every_kind():
    model = nn.Linear(4, 3)
    records, lines = train(model, torch.optim.Adafactor(model.parameters()), watch=["grad", *KINDS])
    assert {record.kind for record in records} == {"grad"}
    assert len(lines) == 1 and "exp_avg, exp_avg_sq, update, ratio or direction." in lines[0]


@pytest.mark.parametrize(
    ("state", "group"),
    [({"step": torch.ones(3)}, {}), ({}, {"betas": (None, 0.9)}), ({}, {"eps": torch.ones(2)})],
)
def test_constants_that_are_no_single_numbers_leave_out_only_the_update(state, group):
    model = nn.Linear(4, 3)
    optimizer = Storing(model.parameters())
    optimizer.param_groups[0] |= group
    optimizer.register_step_post_hook(
        lambda *_: [s.update(state) for s in optimizer.state.values()]
    )
    for _ in range(2):  # the second monitor resumes from that state
        records, lines = train(model, optimizer, watch=["exp_avg", "update"])
        assert {record.kind for record in records} == {"exp_avg"}
        assert "no record of update" in lines[0]


def test_a_frozen_weight_of_an_unknown_class_is_left_out():
    model = nn.Linear(4, 3)
    model._parameters["packed"] = NeedsATable(torch.ones(5))
    records, lines = train(model, torch.optim.SGD([model.weight, model.bias]), watch="param")
    assert [record.name for record in records] == ["weight", "bias"]
    assert "for packed, so that parameter has no record of param" in lines[0]
