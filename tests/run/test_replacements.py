"""What `brigade run` puts in place, on forked ranks."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.monitoring import read_csv
from support.oracle import Net, data
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import brigade
from brigade._group import backend_of
from brigade._run.replace import replace

SETTINGS = {"several": True, "wrapper": {}, "monitor": None, "optim": False}


def under_run(script, start=True, **settings):
    def be_rank():
        replace(SETTINGS | settings)
        if start:
            dist.init_process_group("gloo")
        return script()

    return ranks.run_as_under_torchrun(be_rank)


def wrap(net, **options):
    return torch.nn.parallel.DistributedDataParallel(net, **options)


def backward(model, step=0, dtype=torch.float64):
    model(data(dist.get_rank(), step, dtype=dtype)).square().sum().backward()


def norms(folder):
    """Of the gradient of a.weight, by step."""
    rows = (row for row in read_csv(folder / "stats.csv") if row["name"] == "a.weight")
    return {int(row["step"]): float(row["norm"]) for row in rows}


@pytest.mark.parametrize("backend", [None, "GLOO", "cpu:gloo"])
def test_groups_have_the_names_that_they_have_on_stock(backend):
    def script(ours):
        if ours:
            replace(SETTINGS)
        dist.init_process_group(backend)
        groups = [dist.group.WORLD, dist.new_group(), dist.new_group(backend="gloo")]
        groups += [dist.new_subgroups(1)[0], dist.init_device_mesh("cpu", (2, 1)).get_group(0)]
        dist.monitored_barrier(groups[2], wait_all_ranks=True)
        assert {backend_of(group) is not None for group in groups} == {ours}
        names = [(dist.get_backend(one), dist.get_backend_config(one)) for one in groups]
        return names, groups[2].name()

    assert ranks.run_as_under_torchrun(script, True) == ranks.run_as_under_torchrun(script, False)


@pytest.mark.parametrize(
    ("backend", "config", "name"),
    [
        ("nccl", "cuda:nccl", "nccl"),
        ("cpu:gloo,cuda:nccl", "cpu:gloo,cuda:nccl", "nccl"),
        ("mpi", "cpu:mpi,cuda:mpi", "mpi"),
    ],
)
def test_backends_that_this_torch_could_not_start_have_their_names_too(backend, config, name):
    def script():
        dist.init_process_group(backend)
        for group in dist.group.WORLD, dist.new_group():
            assert dist.get_backend(group) == backend
            assert (dist.get_backend_config(group), group.name()) == (config, name)
            assert backend_of(group).options._timeout == timedelta(minutes=30)
            dist.all_reduce(total := torch.ones(1), group=group)
            assert total == 2
        with pytest.raises(AssertionError, match="Unknown"), pytest.warns(match="capability"):
            dist.new_group(backend="glue")

    under_run(script, start=False)


def test_a_start_that_follows_init_names_the_group():
    def script():
        brigade.init()
        dist.init_process_group("gloo")
        brigade.init()
        return [
            (dist.get_backend(g), bool(backend_of(g))) for g in (dist.group.WORLD, dist.new_group())
        ]

    assert ranks.run_as_under_torchrun(script) == [[("gloo", True)] * 2] * 2


def test_the_commands_options_override_those_of_any_wrapper():
    def script():
        models = wrap(Net(), bucket_cap_mb=5), brigade.DistributedDataParallel(Net(), None, None)
        brigade.patch(bucket_splits=[1])
        return [len(model.plan().buckets) for model in (*models, wrap(Net()))]

    assert under_run(script, wrapper={"bucket_tensors": 2}) == [[4, 4, 4]] * 2


@pytest.mark.parametrize("hooked", [False, True])
def test_the_monitor_counts_a_step_for_each_update(hooked, tmp_path):
    """With accumulation, two optimizers, a stranger's, and a new one halfway."""

    def script():
        model, expected = wrap(net := Net()), {}
        if hooked:
            model.register_comm_hook(None, allreduce_hook)
        stranger = torch.optim.SGD(Net().parameters())
        for step in range(1, 5):
            if step % 2:
                optimizers = [torch.optim.AdamW(part.parameters()) for part in net.children()]
            backward(model, step)
            stranger.step()
            backward(model, -step)
            expected[step] = net.a.weight.grad.norm().item()
            torch.nn.utils.clip_grad_norm_(net.parameters(), 0.01)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return expected

    expected = under_run(script, monitor=str(tmp_path))[0]
    assert norms(tmp_path) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("outer", [False, True])
def test_the_monitor_follows_a_scaler_that_overflows_at_first(outer, tmp_path):
    class Outer:
        def __init__(self, inner):
            self.param_groups, self.step = inner.param_groups, inner.step

    def script():
        model, expected = wrap(net := Net(dtype=torch.float32)), {}
        optimizer, scaler = torch.optim.AdamW(net.parameters()), torch.amp.GradScaler("cpu")
        given = Outer(optimizer) if outer else optimizer
        for overflows in True, True, False, True, False:
            optimizer.zero_grad()
            loss = model(data(dist.get_rank(), dtype=torch.float32)).sum()
            scaler.scale(loss * (torch.inf if overflows else 1)).backward()
            if not overflows:
                expected[len(expected) + 1] = net.a.weight.grad.norm().item() / scaler.get_scale()
            scaler.step(given)
            scaler.update()
        return expected

    expected = under_run(script, monitor=str(tmp_path))[0]
    assert norms(tmp_path) == pytest.approx(expected, rel=1e-5)
    assert not (tmp_path / "alerts.csv").exists() or not read_csv(tmp_path / "alerts.csv")


def test_each_model_gets_a_folder(tmp_path):
    def script():
        nets = Net(), Net(), Net()
        alone = dist.new_group([1])
        models = [wrap(nets[0]), wrap(nets[1])]
        if dist.get_rank() == 1:
            models.append(wrap(nets[2], process_group=alone))
        for steps, model in enumerate(models, 1):
            optimizer = torch.optim.Adam(model.parameters())
            for step in range(steps):
                backward(model, step)
                optimizer.step()
        del models
        backward(again := wrap(nets[0]))
        torch.optim.Adam(again.parameters()).step()

    under_run(script, monitor=str(tmp_path))
    folders = tmp_path, tmp_path / "model-2", tmp_path / "rank-1/model-3"
    assert [len(norms(folder)) for folder in folders] == [2, 2, 3]


def train(model, optimizer, steps=3):
    for step in range(steps):
        optimizer.zero_grad()
        backward(model, step)
        optimizer.step()


@pytest.mark.parametrize("alone", [False, True])
def test_a_second_wrapper_for_validation_changes_nothing(alone, tmp_path):
    def script():
        optimizer = torch.optim.Adam((model := wrap(net := Net())).parameters())
        group = dist.new_group([0]) if alone else None
        for _ in range(2):
            if not alone or dist.get_rank() == 0:
                with torch.no_grad():
                    wrap(net, process_group=group)(data(0))
            train(model, optimizer)

    under_run(script, optim=True, monitor=str(tmp_path))
    assert list(norms(tmp_path)) == [1, 2, 3, 4, 5, 6]


def test_each_of_two_scalers_counts_for_its_own_model(tmp_path):
    def script():
        models = [wrap(Net(dtype=torch.float32)) for _ in range(2)]
        optimizers = [torch.optim.SGD(model.parameters()) for model in models]
        scalers = [torch.amp.GradScaler("cpu", scale) for scale in (256.0, 4.0)]
        for model, scaler in zip(models, scalers, strict=True):
            scaler.scale(model(data(dist.get_rank(), dtype=torch.float32)).sum()).backward()
        for optimizer, scaler in zip(optimizers, scalers, strict=True):
            scaler.step(optimizer)
            scaler.update()
        return [model.module.a.weight.grad.norm().item() for model in models]

    expected = under_run(script, monitor=str(tmp_path))[0]
    assert [norms(tmp_path)[1], norms(tmp_path / "model-2")[1]] == pytest.approx(expected, rel=1e-5)
