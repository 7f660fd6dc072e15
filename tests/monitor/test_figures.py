"""Every figure against float64, with torch's own wrappers and optimizers."""

import copy
import logging
import pickle

import pytest
import torch
import torch.distributed as dist
from support import monitoring, ranks
from support.monitoring import STATE_KINDS, Known, by_kind, expect_records, known_gradient, logged
from torch import nn
from torch.utils.checkpoint import checkpoint

import brigade
from brigade.monitor import Adapter, Moments, Shard, register_adapter, register_metric

EVERYTHING = ("grad", *STATE_KINDS)


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh(ranks.DEVICE, (dist.get_world_size(),))
    fully_shard(model.a, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def zero(groups):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(groups, torch.optim.Adam)


def with_comm_hook(model):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    wrapper = brigade.DistributedDataParallel(model)
    wrapper.register_comm_hook(None, allreduce_hook)
    return wrapper


class Outer:
    def __init__(self, groups):
        self.optimizer = torch.optim.Adam(groups)
        self.step, self.zero_grad = self.optimizer.step, self.optimizer.zero_grad


class CallsItsBase(torch.optim.Adam):
    def step(self):
        return super().step()


SETUPS = {
    "brigade": (brigade.DistributedDataParallel, lambda g: torch.optim.Adam(g, foreach=False)),
    "foreach": (brigade.DistributedDataParallel, lambda g: torch.optim.AdamW(g, foreach=True)),
    "fused": (brigade.DistributedDataParallel, lambda g: torch.optim.AdamW(g, fused=True)),
    "comm hook": (with_comm_hook, Outer),
    "stock": (nn.parallel.DistributedDataParallel, CallsItsBase),
    "ZeroRedundancyOptimizer": (brigade.DistributedDataParallel, zero),
    "FSDP2": (sharded, torch.optim.AdamW),
    "by hand": (lambda model: model, torch.optim.Adam),
}


def build(setup):
    wrap, make_optimizer = SETUPS[setup]
    model = Known()
    wrapper = wrap(model)
    optimizer = make_optimizer(model.groups())

    def train(step):
        optimizer.zero_grad()
        wrapper(step).backward()
        for parameter in model.parameters() if setup == "by hand" else ():
            dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)
        if setup != "by hand":
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return wrapper, optimizer, train


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.any_device
def test_each_setup_gives_the_whole_tensors_figures_and_the_same_weights(size, tmp_path):
    def work():
        for setup in SETUPS:
            print(setup)
            model, optimizer, train = build(setup)
            with logged() as lines:
                monitor = brigade.Monitor(model, optimizer, out=tmp_path / setup, watch=EVERYTHING)
                clip = None if setup == "by hand" else 1
                monitoring.expect_training(monitor, train, tmp_path / setup, clip)
            assert lines == []
            twin, _, train = build(setup)
            for step in (1, 2, 3):
                train(step)
            for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
                assert torch.equal(*(getattr(p, "_local_tensor", p) for p in (ours, theirs)))

    ranks.run(work, size)


def test_replicas_of_shards_count_once(tmp_path):
    def work():
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh(ranks.DEVICE, (2, 2), mesh_dim_names=("replicate", "shard"))
        model = fully_shard(nn.Linear(5, 3), mesh=mesh)
        optimizer = torch.optim.Adam(model.parameters())
        monitor = brigade.Monitor(model, optimizer, watch=["grad", "exp_avg"])
        model(torch.randn(2, 5) + dist.get_rank()).square().sum().backward()
        optimizer.step()
        whole = {
            name: {
                "grad": p.grad.full_tensor(),
                "exp_avg": optimizer.state[p]["exp_avg"].full_tensor(),
            }
            for name, p in model.named_parameters()
        }
        expect_records(monitor.latest(), by_kind(whole))

    ranks.run(work, 4)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
        self.sparse = nn.Embedding(10, 3, sparse=True)
        self.complex = nn.Parameter(torch.randn(3, dtype=torch.cfloat))
        self.scalar = nn.Parameter(torch.tensor(2.0, dtype=torch.float64))
        self.short = nn.Parameter(torch.randn(70, dtype=torch.bfloat16))
        self.empty = nn.Parameter(torch.zeros(0))
        self.twice = nn.Linear(4, 4)
        self.unused = nn.Linear(2, 2)
        self.frozen = nn.Linear(2, 2).requires_grad_(False)

    def forward(self, x):
        y = self.conv(x).mean((2, 3))
        for _ in range(2):
            y = checkpoint(self.twice, y, use_reentrant=True)
        rest = self.sparse(torch.tensor([1, 1, 5 + monitoring.place()[0]])).square().sum()
        rest = rest + self.complex.abs().sum() + self.short.square().sum() + self.empty.sum()
        return y.square().sum() * self.scalar + rest


@pytest.mark.parametrize("wrapped", [False, True])
def test_odd_parameters_and_missing_gradients(wrapped):
    def work():
        model = Odd()
        wrapper = brigade.DistributedDataParallel(model) if wrapped else model
        dense = [p for name, p in model.named_parameters() if name != "sparse.weight"]
        optimizer = torch.optim.Adam(dense)
        with logged() as lines:
            monitor = brigade.Monitor(wrapper, optimizer, watch=EVERYTHING)
            for step in (1, 2, 3):
                if step == 2:
                    model.frozen.requires_grad_(True)
                model.zero_grad()
                loss = wrapper(torch.randn(2, 3, 5, 5) + monitoring.place()[0])
                (loss + model.frozen.bias.sum()).backward()
                optimizer.step()
                tensors = {name: {"param": p} for name, p in model.named_parameters()}
                for name, p in model.named_parameters():
                    if p.grad is not None:
                        tensors[name]["grad"] = p.grad
                    if (state := optimizer.state.get(p)) and not p.is_complex():
                        moments = state["exp_avg"], state["exp_avg_sq"], p.grad, int(state["step"])
                        tensors[name] |= monitoring.derived(*moments, (0.9, 0.999), 1e-8)
                expected = by_kind(tensors)
                plain = {kind: expected.pop(kind) for kind in ("grad", "param")}
                expect_records(monitor.latest(), plain)
                real = [r for r in monitor.latest() if r.name not in ("complex", "(all)")]
                expect_records(real, expected, whole=False)
        types = {r.name: r.dtype for r in monitor.latest() if r.kind == "grad"}
        assert [types[n] for n in ("short", "scalar", "(all)")] == ["bfloat16", "float64", "mixed"]
        return lines

    lines = ranks.run(work, 2)[0] if wrapped else work()
    assert len(lines) == 2
    assert "the gradient is missing for unused.weight and 1 more" in lines[0]
    assert "Adam's state is missing for sparse.weight" in lines[1]


@pytest.mark.any_device
def test_local_gradients_cover_the_micro_batches_and_need_no_optimizer():
    def work():
        model = brigade.DistributedDataParallel(Known(), bucket_tensors=2)
        monitor = brigade.Monitor(model.module, watch=["local_grad", "grad"], eps=0.05)
        for step in (1, 2):
            model.zero_grad()
            with model.no_sync():
                model(10).backward()
            model(step).backward()
            own = [
                {
                    f"{n}.weight": known_gradient(n, 10, r) + known_gradient(n, step, r)
                    for n in "abcde"
                }
                for r in range(3)
            ]
            assert {record.step for record in monitor.latest()} == {step}
            for rank in range(3):
                expect_records(monitor.latest(), {"local_grad": own[rank]}, rank, eps=0.05)
            mean = {name: sum(theirs[name] for theirs in own) / 3 for name in own[0]}
            expect_records(monitor.latest(), {"grad": mean}, eps=0.05)

    ranks.run(work, 3)


@pytest.mark.any_device
def test_grad_scalers_scale_is_divided_out_and_its_overflows_are_no_alarm(tmp_path):
    def work():
        for setup in ("brigade", "fused", "stock", "FSDP2"):
            for unscales in (False, True):
                print(setup, unscales)
                model, optimizer, _ = build(setup)
                scaler = torch.amp.GradScaler(ranks.DEVICE, init_scale=1024, growth_interval=2)
                alerts = []
                options = {"eps": 0.05, "on_nonfinite": "raise", "on_alert": alerts.append}
                monitor = brigade.Monitor(model, optimizer, watch=EVERYTHING, **options)
                reference = monitoring.Reference(1 if unscales else None)
                for data in range(1, 6):
                    overflows = data in (1, 4)
                    optimizer.zero_grad()
                    poison = {"c": torch.inf} if overflows and dist.get_rank() == 1 else None
                    scaler.scale(model(data, poison)).backward()
                    if unscales:
                        scaler.unscale_(optimizer)
                        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                    scaler.step(optimizer)
                    scaler.update()
                    if not overflows:
                        expected = reference.step(data)
                        expect_records(monitor.latest(), expected, eps=0.05, tolerance=2e-5)
                    assert {r.step for r in monitor.latest()} == {reference.steps} - {0}
                assert alerts == []
                monitor.close()
        assert not hasattr(torch.amp.GradScaler.scale, "__wrapped__")

    ranks.run(work, 2)


def test_another_models_scaler_is_not_taken_for_ours():
    model, other = Known(), nn.Linear(2, 2)
    optimizer, theirs = torch.optim.Adam(model.groups()), torch.optim.SGD(other.parameters())
    scaler, reference = torch.amp.GradScaler(ranks.DEVICE), monitoring.Reference()
    with brigade.Monitor(model, optimizer) as monitor:
        for step in (1, 2):
            scaler.scale(other(torch.ones(2)).sum()).backward()
            scaler.step(theirs)
            scaler.update()
            optimizer.zero_grad()
            model(step).backward()
            optimizer.step()
            expect_records(monitor.latest(), {"grad": reference.step(step)["grad"]})


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.any_device
def test_activations_cover_each_training_call_once(reentrant):
    def work():
        model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(inplace=True), nn.Linear(6, 3))
        twin = copy.deepcopy(model).double()
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        scaler = torch.amp.GradScaler(ranks.DEVICE, init_scale=8)
        monitor = brigade.Monitor(
            model, optimizer, watch=["activation", "activation_grad"], every=2
        )
        data = torch.randn(2, 2, 2, 5, 4)  # by rank and micro-batch
        for step in (1, 2):
            with torch.no_grad():
                model(torch.randn(7, 4))
            for x in data[dist.get_rank()] * step:
                x = x.clone().requires_grad_()
                y = model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)
                scaler.scale(y.square().sum()).backward()
            scaler.step(optimizer)
            scaler.update()

        for rank in (0, 1):
            outputs = [twin[0](data[rank].double() * 2)]
            outputs += [outputs[0].relu()]
            outputs += [twin[2](outputs[1])]
            gradients = torch.autograd.grad(outputs[2].square().sum(), outputs)
            for kind, tensors in {"activation": outputs, "activation_grad": gradients}.items():
                found = [r for r in monitor.latest() if (r.kind, r.rank) == (kind, rank)]
                assert [(r.name, r.shape) for r in found] == [
                    (str(index), tensor.shape[1:]) for index, tensor in enumerate(tensors)
                ]
                for record, tensor in zip(found, tensors, strict=True):
                    monitoring.expect_figures(record, tensor)

    ranks.run(work, 2)


def test_a_monitored_model_can_be_copied_pickled_and_released():
    model = nn.Sequential(nn.Linear(4, 6))
    optimizer = torch.optim.SGD(model.parameters())
    monitor = brigade.Monitor(model, optimizer, watch=["activation", "grad"])
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin(torch.full((4,), 1e6)).sum().backward()
    model(torch.zeros(4)).sum().backward()
    optimizer.step()
    assert max(record.max for record in monitor.latest()) <= 1
    monitor.close()
    assert not model[0]._forward_hooks and not model[0].weight._post_accumulate_grad_hooks
    assert not optimizer._optimizer_step_pre_hooks


def test_a_closure_and_gradients_set_by_hand():
    model, reference = Known(), monitoring.Reference()
    optimizer = torch.optim.Adam(model.groups())
    with brigade.Monitor(model, optimizer, watch=EVERYTHING) as monitor:
        optimizer.step(lambda: model(1).backward())
        expect_records(monitor.latest(), reference.step(1), tolerance=2e-5)
        for name, term in model.named_children():
            term.weight.grad = known_gradient(name, 2, 0).float()
        optimizer.step()
        expect_records(monitor.latest(), reference.step(2), tolerance=2e-5)


def test_an_optimizer_without_moments_gives_gradients_and_parameters_and_one_warning():
    model = Known()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    with logged(logging.INFO) as lines, brigade.Monitor(model, optimizer, watch=EVERYTHING) as m:
        for step in (1, 2, 3):
            model(step).backward()
            optimizer.step()
    assert {record.kind for record in m.latest()} == {"grad", "param"}
    assert lines[0] == "SGD is read by TorchAdapter"
    assert len(lines) == 2 and "Adam's state is missing" in lines[1]


def test_a_users_adapter_and_metric(tmp_path):
    def work():
        class Striped:
            """Each rank keeps the moments of one stripe, and the step count is the group's."""

            def __init__(self, model):
                self.adam = torch.optim.Adam(model.groups())

            def step(self):
                self.adam.step()

        class Derived(Striped):
            pass

        class StripedAdapter(Adapter):
            def shard(self, p):
                rank, size = monitoring.place()
                return Shard(p.numel() * rank // size, p.numel() * (rank + 1) // size, p.shape)

            def cut(self, p, tensor):
                return tensor.flatten()[self.shard(p).start : self.shard(p).stop]

            def gradient(self, p):
                return self.cut(p, p.grad)

            def master(self, p):
                return self.cut(p, p)

            def moments(self, p):
                adam = self.optimizer.adam
                (group,) = (g for g in adam.param_groups if any(p is q for q in g["params"]))
                m, v = (self.cut(p, adam.state[p][key]) for key in ("exp_avg", "exp_avg_sq"))
                return Moments(m, v, int(adam.state[p]["step"]), group["betas"], group["eps"])

        register_adapter(Striped, StripedAdapter)
        register_metric("size", torch.Tensor.abs_)
        register_metric("middle", torch.median, of="param")
        model = nn.parallel.DistributedDataParallel(Known())
        optimizer = Derived(model.module)

        def train(step):
            model.zero_grad()
            model(step).backward()
            optimizer.step()

        with brigade.Monitor(
            model, optimizer, out=tmp_path, watch=[*EVERYTHING, "size"]
        ) as monitor:
            monitoring.expect_training(monitor, train, tmp_path)
        sizes = {name: p.grad.abs() for name, p in model.module.named_parameters()}
        expect_records(monitor.latest(), {"size": sizes})
        assert "step" not in vars(optimizer)

        with brigade.Monitor(model, optimizer.adam, watch="middle", targets="c") as monitor:
            train(4)
        assert [r.mean for r in monitor.latest()] == [model.module.c.weight.median()]
        brigade.Monitor(model, optimizer, watch="middle", targets="c")
        with pytest.raises(brigade.UsageError, match=r"c\.weight is sharded"):
            train(5)

    ranks.run(work, 3)


def test_the_step_count_may_be_the_groups():
    class CountsInGroups(torch.optim.Adam):
        def step(self):
            for group in self.param_groups:
                for p in group["params"] if "step" in group else ():
                    self.state[p]["step"] = torch.tensor(group["step"])
            super().step()
            for group in self.param_groups:
                group["step"] = max(self.state[p].pop("step").item() for p in group["params"])

    model, reference = Known(), monitoring.Reference()
    torch.optim.Adam(model.parameters())  # from now on, Adam's own step runs the hooks too
    optimizer = CountsInGroups(model.groups())
    with brigade.Monitor(model, optimizer, watch=EVERYTHING) as monitor:
        for step in (1, 2):
            model.zero_grad()
            model(step).backward()
            optimizer.step()
            expect_records(monitor.latest(), reference.step(step), tolerance=2e-5)
