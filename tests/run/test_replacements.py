"""What `brigade run` puts in place, on forked ranks."""

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.monitoring import read_csv
from support.oracle import Net, data
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import brigade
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


def test_every_backend_that_a_script_names_is_brigade():
    def script():
        groups = [dist.new_group(None, None, name) for name in ("gloo", "nccl", "cpu:gloo", None)]
        dist.monitored_barrier()
        dist.monitored_barrier(groups[0], 20, wait_all_ranks=True)
        mesh = dist.init_device_mesh("cpu", (2, 1))
        return {dist.get_backend(group) for group in (None, *groups, mesh.get_group(0))}

    assert under_run(script) == [{"brigade"}] * 2


def test_the_commands_options_override_those_of_any_wrapper():
    def script():
        models = wrap(Net(), bucket_cap_mb=5), brigade.DistributedDataParallel(Net(), None, None)
        brigade.patch(bucket_splits=[1])
        return [len(model.plan().buckets) for model in (*models, wrap(Net()))]

    assert under_run(script, wrapper={"bucket_tensors": 2}) == [[4, 4, 4]] * 2


def test_ranks_that_train_alone_are_warned_of_early(capfd):
    def script():
        optimizer = torch.optim.SGD(Net().parameters())
        for _ in range(30):
            optimizer.step()

    under_run(script, start=False)
    assert capfd.readouterr().err.count("without starting a process group") == 1


@pytest.mark.parametrize("calls", [0, 1])
def test_a_collective_is_noted_though_its_group_is_destroyed(calls, tmp_path, monkeypatch):
    monkeypatch.setenv("_BRIGADE_RUN_NOTES", str(tmp_path / "notes"))

    def script():
        group = dist.new_group()
        for _ in range(calls):
            dist.all_reduce(torch.ones(1), group=group)
        dist.destroy_process_group(group)

    under_run(script)
    assert (tmp_path / "notes").read_text().split().count("collective") == 2 * calls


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


def test_ranks_that_only_send_and_receive_have_met(tmp_path, monkeypatch):
    monkeypatch.setenv("_BRIGADE_RUN_NOTES", str(tmp_path / "notes"))

    def script():
        (dist.recv if dist.get_rank() else dist.send)(torch.ones(1), 1 - dist.get_rank())

    under_run(script)
    assert "collective" in (tmp_path / "notes").read_text().split()


def test_a_helper_process_of_a_healthy_job_may_train_alone(tmp_path, monkeypatch, capfd):
    (tmp_path / "notes").write_text("ranks\n")
    monkeypatch.setenv("_BRIGADE_RUN_NOTES", str(tmp_path / "notes"))
    under_run(lambda: [torch.optim.SGD(Net().parameters()).step() for _ in range(30)], start=False)
    assert "warning" not in capfd.readouterr().err
