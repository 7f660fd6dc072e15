"""The monitor's oracle in float64, and a model whose gradients are known."""

import contextlib
import csv
import gc
import importlib.util
import logging
import math
import multiprocessing
import traceback

import pytest
import torch
import torch.distributed as dist
from support import ranks
from torch import nn

STATE_KINDS = ("param", "exp_avg", "exp_avg_sq", "update", "ratio", "direction")


def expect_figures(record, tensor, eps=1e-8, tolerance=2e-6):
    values = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    values = values.detach().to_dense().double().flatten()
    finite = values[values.isfinite()]
    nothing = torch.tensor(math.nan)
    expected = {
        "min": finite.min() if len(finite) else nothing,
        "max": finite.max() if len(finite) else nothing,
        "mean": finite.mean(),
        "norm": finite.norm(),
    }
    size = finite.abs().mean().nan_to_num().item()
    for figure, value in expected.items():
        close = pytest.approx(value.item(), rel=tolerance, abs=tolerance * size, nan_ok=True)
        assert record[figure] == close, (figure, value.item(), record)
    zeros = (values.abs() < eps).double().mean().item()
    assert record.zero_fraction == pytest.approx(zeros, abs=1e-12, nan_ok=True), (zeros, record)
    assert (record.nans, record.infs) == (values.isnan().sum(), values.isinf().sum()), record


def expect_records(records, tensors, rank=None, whole=True, **options):
    """`tensors` is by kind and name, and nothing else of those kinds and that rank is recorded."""
    found = {(r.kind, r.name): r for r in records if r.kind in tensors and r.rank == rank}
    assert len(found) == sum(r.kind in tensors and r.rank == rank for r in records)
    for kind, by_name in tensors.items():
        for name, tensor in by_name.items():
            assert (kind, name) in found, (kind, name, list(found))
            record = found.pop((kind, name))
            assert record.shape == tuple(tensor.shape), record
            expect_figures(record, tensor, **options)
        if whole:
            reals = [torch.view_as_real(t) if t.is_complex() else t for t in by_name.values()]
            everything = torch.cat([t.to_dense().double().flatten() for t in reals])
            expect_figures(found.pop((kind, "(all)")), everything, **options)
    assert not found


def derived(exp_avg, exp_avg_sq, gradient, step, betas, eps):
    m, v = exp_avg.double(), exp_avg_sq.double()
    mean, root = m / (1 - betas[0] ** step), (v / (1 - betas[1] ** step)).sqrt()
    return {
        "exp_avg": m,
        "exp_avg_sq": v,
        "update": mean / (root + eps),
        "ratio": mean / root,
        "direction": (gradient.sign() == m.sign()).double(),
    }


def by_kind(by_name):
    kinds = {kind: None for tensors in by_name.values() for kind in tensors}
    return {k: {name: t[k] for name, t in by_name.items() if k in t} for k in kinds}


def read_csv(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def expect_histograms(folder, step, tensors):
    rows = [row for row in read_csv(folder / "histograms.csv") if row["step"] == str(step)]
    found = {(r["kind"], r["name"]): [int(r[f"bin_{i}"]) for i in range(31)] for r in rows}
    edges = torch.linspace(-1.45, 1.45, 30, dtype=torch.float64)
    for kind in ("update", "ratio"):
        everything = torch.cat([tensor.flatten() for tensor in tensors[kind].values()])
        for name, tensor in {**tensors[kind], "(all)": everything}.items():
            bins = torch.bucketize(tensor[tensor.isfinite()], edges, right=True)
            assert found.pop((kind, name)) == bins.bincount(minlength=31).tolist(), (kind, name)
    assert not found


@contextlib.contextmanager
def logged(level=logging.WARNING):
    """The monitor's lines, as they come."""
    lines = []
    handler = logging.Handler(level)
    handler.emit = lambda record: lines.append(record.getMessage())
    logger = logging.getLogger("brigade.monitor")
    before = logger.level
    logger.setLevel(level)
    logger.addHandler(handler)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before)


def place():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


# No size divides by 2 or 3, so shards are padded, and cut through parameters.
SHAPES = {"a": (37, 29), "b": (1,), "c": (101,), "d": (5, 7, 11), "e": (13, 5)}
# With round betas a momentum could cancel to nothing, and its sign would be that of the rounding.
GROUPS = [
    {"names": "ad", "lr": 0.01, "betas": (0.8913, 0.999), "eps": 1e-8, "weight_decay": 0.0},
    {"names": "bce", "lr": 0.02, "betas": (0.7131, 0.95), "eps": 0.03, "weight_decay": 0.0},
]


def generator(seed):
    return torch.Generator(torch.get_default_device()).manual_seed(seed)


def known_gradient(name, step, rank, shape=None):
    """Its mean over 2 or 3 ranks is exact in 16 bits. Some elements are always 0."""
    shape = shape or SHAPES[name]
    seeded = generator(step * 1000 + ord(name))
    signs = torch.randint(-1, 2, shape, generator=seeded)
    sizes = torch.randint(1, 12, (3, *shape), generator=seeded)[rank]
    alive = torch.arange(math.prod(shape)).view(shape) % 7 != 3
    return (signs * sizes * alive * 3 / 256).double()


class Term(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name
        seeded = generator(ord(name))
        self.weight = nn.Parameter(torch.randint(-64, 64, SHAPES[name], generator=seeded) / 64)

    def forward(self, total, step, poison):
        gradient = known_gradient(self.name, step, place()[0])
        if poison.get(self.name) is not None:
            gradient.view(-1)[0] = poison[self.name]
        return total + (self.weight * gradient.to(self.weight.dtype)).float().sum()


class Known(nn.Module):
    """`poison` puts a value into this rank's gradient of the terms that it names."""

    def __init__(self):
        super().__init__()
        for name in SHAPES:
            self.add_module(name, Term(name))

    def forward(self, step, poison=None):
        total = torch.zeros(())
        for term in self.children():
            total = term(total, step, poison or {})
        return total

    def groups(self):
        return [
            {"params": [self.get_submodule(name).weight for name in group["names"]]}
            | {key: value for key, value in group.items() if key != "names"}
            for group in GROUPS
        ]


class Reference:
    """Adam on the whole of Known, in one process, with the gradients' norm clipped to `clip`."""

    def __init__(self, clip=None, steps=0):
        self.clip = clip
        self.steps = steps
        self.weights = {name: Term(name).weight.detach().double() for name in SHAPES}
        self.moments = dict.fromkeys(SHAPES, (0, 0))

    def step(self, data):
        size = place()[1]
        self.steps += 1
        means = {n: sum(known_gradient(n, data, r) for r in range(size)) / size for n in SHAPES}
        norm = torch.cat([mean.flatten() for mean in means.values()]).norm()
        factor = min(1, self.clip / (norm + 1e-6)) if self.clip else 1
        found = {}
        for name, mean in means.items():
            (group,) = (group for group in GROUPS if name in group["names"])
            (m, v), (beta1, beta2), g = self.moments[name], group["betas"], mean * factor
            m, v = self.moments[name] = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g * g
            kinds = derived(m, v, mean, self.steps, group["betas"], group["eps"])
            self.weights[name] = self.weights[name] - group["lr"] * kinds["update"]
            found[f"{name}.weight"] = {"grad": mean, "param": self.weights[name], **kinds}
        return by_kind(found)


def expect_training(monitor, train, folder, clip=None, steps=3, tolerance=2e-5, head_start=0):
    """`train(step)` takes a step of Known."""
    reference = Reference(clip, head_start)
    for step in range(1, steps + 1):
        train(step)
        expected = reference.step(step)
        assert {record.step for record in monitor.latest()} == {step}
        expect_records(monitor.latest(), expected, tolerance=tolerance)
    monitor.flush()
    if place()[0] == 0:
        expect_histograms(folder, steps, expected)


def after_importing(modules, jobs, prepare=None, env=None):
    """Runs each of `jobs`, which are by name, on ranks forked from one process that has imported.

    A job is the arguments of `ranks.run`. Returns each one's traceback, or None.
    """

    def host():
        for module in modules:
            importlib.import_module(module)
        if prepare is not None:
            prepare()
        gc.freeze()  # or each collection in a rank would copy all that was imported
        ranks._server, ranks._Output = multiprocessing.get_context("fork"), list
        failures = dict.fromkeys(jobs)
        for name, job in jobs.items():
            try:
                ranks.run(*job)
            except BaseException:
                failures[name] = traceback.format_exc()
        return failures

    for module in modules:
        if importlib.util.find_spec(module.partition(".")[0]) is None:
            pytest.skip(f"{module} is not installed")
    return ranks.run(host, 1, backend=None, env=env, deadline=550)[0]


def passes(failure):
    if failure is not None:
        pytest.fail(failure.partition("\nThe above exception")[0], pytrace=False)
