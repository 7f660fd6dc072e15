"""A monitor keeps nothing alive, and `--monitor` asks nothing of a script."""

import copy
import gc
import math
import os
import pickle
import time
import types
import weakref

import pytest
import torch
import torch.distributed as dist
from run.test_replacements import under_run, wrap
from support import ranks
from support.monitoring import Known, read_csv
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

import brigade


def steps_in(folder):
    return [int(row["step"]) for row in read_csv(folder / "stats.csv") if row["name"] == "(all)"]


def train(model, optimizer, steps):
    for step in range(steps):
        model.zero_grad()
        model(step).backward()
        optimizer.step()


@pytest.mark.any_device
def test_a_monitor_that_was_dropped_lasts_as_long_as_its_model(tmp_path):
    def trial(wrapper, folder, with_optimizer):
        model = wrapper(net := Known())
        optimizer = torch.optim.Adam(net.parameters())
        brigade.Monitor(
            model,
            optimizer if with_optimizer else None,
            out=folder,
            watch=["grad", "activation_grad"],
            on_nonfinite="raise" if with_optimizer else "warn",
            on_records=lambda _: model,
        )
        net.a.register_forward_hook(lambda module, _, output: setattr(module, "kept", output * 1))
        gc.collect()
        train(model, optimizer, 2)
        return [weakref.ref(each) for each in (model, net, net.a.weight, optimizer)]

    def work():
        scale = torch.amp.GradScaler.scale
        gc.freeze()  # which makes the collections quick
        for number in range(6):
            wrappers = brigade.DistributedDataParallel, nn.parallel.DistributedDataParallel
            wrapper = (*wrappers, lambda net: net)[number // 2]
            references = trial(wrapper, tmp_path / str(number), number % 2)
            deadline = time.monotonic() + 10  # the last step may still be on its way from a GPU
            while any(each() is not None for each in references) and time.monotonic() < deadline:
                gc.collect()
                time.sleep(0.01)
            assert [reference() for reference in references] == [None] * 4, number
            assert torch.amp.GradScaler.scale is scale

    ranks.run(work, 2)
    assert [steps_in(folder) for folder in tmp_path.iterdir()] == [[1, 2]] * 6


@pytest.mark.parametrize("hooked", [False, True])
def test_brigade_run_frees_a_model_and_an_optimizer_as_they_are_dropped(hooked, tmp_path):
    def script():
        torch.optim.SGD(Known().parameters()).step()  # the first leaves cycles of torch's own
        gc.disable()
        model = wrap(net := Known())
        if hooked:
            model.register_comm_hook(None, allreduce_hook)
        train(model, optimizer := torch.optim.Adam(net.parameters()), 2)
        reference = weakref.ref(optimizer)
        del optimizer
        assert reference() is None
        del model
        train(model := wrap(net), torch.optim.Adam(net.parameters()), 2)
        references = weakref.ref(net), weakref.ref(net.a.weight)
        del model, net
        assert [reference() for reference in references] == [None, None]

        model = wrap(net := Known())
        net.trainer, reference = [model], weakref.ref(net)
        train(model, torch.optim.Adam(net.parameters()), 1)
        del model, net
        gc.collect()
        assert reference() is None

    under_run(script, monitor=str(tmp_path))
    assert (steps_in(tmp_path), steps_in(tmp_path / "model-2")) == ([1, 2, 3, 4], [1])


def test_brigade_run_leaves_no_mark_on_the_model_or_the_optimizer(tmp_path):
    def script():
        model = wrap(net := Known())
        train(model, optimizer := torch.optim.Adam(net.parameters()), 2)
        assert b"brigade" not in pickle.dumps((net, optimizer, copy.deepcopy((net, optimizer))))
        owners = model, optimizer, *net.modules()
        hooks = [p._backward_hooks or p._post_accumulate_grad_hooks for p in net.parameters()]
        sizes = [len(v) for one in owners for k, v in vars(one).items() if k.endswith("_hooks")]
        return [sorted(vars(one)) for one in owners], sizes, any(hooks)

    assert under_run(script, monitor=str(tmp_path)) == under_run(script)


@pytest.mark.parametrize("hooked", [False, True])
def test_under_brigade_run_one_rank_may_step_alone(hooked, tmp_path):
    """With a spike that all ranks see, and then one that only the first does."""

    def script():
        from brigade._monitor import board

        model = wrap(net := Known())
        if hooked:
            model.register_comm_hook(None, allreduce_hook)
        optimizer = torch.optim.SGD(net.parameters(), lr=0)
        for step in range(1, 11):
            model.zero_grad()
            (model(1) * (1000 if step in (8, 10) and dist.get_rank() else 1)).backward()
            board._PATIENCE = 20 if step == 8 else 0.1
            if dist.get_rank() == 0 or 1 < step < 9:
                optimizer.step()
            dist.all_reduce(total := torch.ones(1))
            assert total == 2

    under_run(script, monitor=str(tmp_path))
    assert steps_in(tmp_path) == list(range(1, 11))
    alerts = [(row["step"], row["ranks"]) for row in read_csv(tmp_path / "alerts.csv")]
    assert alerts == [("8", "[1]"), ("10", "[]")]


def test_a_child_of_a_rank_leaves_the_records_alone(tmp_path):
    def script():
        model = wrap(Known())
        train(model, optimizer := torch.optim.Adam(model.parameters()), 2)
        if (child := os.fork()) == 0:
            try:
                train(model.module, optimizer, 1)
                dist.distributed_c10d._world = dist.distributed_c10d._World()
                dist.distributed_c10d._update_default_pg(None)
                dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
                train(own := wrap(Known()), torch.optim.Adam(own.parameters()), 1)
                del own
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        train(model, optimizer, 1)
        return child

    children = under_run(script, monitor=str(tmp_path))
    assert steps_in(tmp_path) == [1, 2, 3]
    assert [steps_in(tmp_path / f"child-{child}") for child in children] == [[1], [1]]


@pytest.mark.parametrize("wrapper", [brigade.DistributedDataParallel, wrap])
@pytest.mark.any_device
def test_the_files_go_on_when_the_first_ranks_data_ends(wrapper, tmp_path):
    def work():
        model = wrapper(Known())
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        with brigade.Monitor(model, optimizer, out=tmp_path, on_nonfinite="warn") as monitor:
            for batches in [(0, 2, 4), (3, 1, 2), (1, 3, 2)]:
                with model.join():
                    for batch in range(batches[dist.get_rank()]):
                        model.zero_grad()
                        model(1, {"c": math.nan} if batch == 3 else None).backward()
                        optimizer.step()
                        monitor.log(rank=dist.get_rank())
                        nn.init.ones_(model.module.c.weight)

    ranks.run(work, 3)
    assert steps_in(tmp_path) == list(range(1, 11))
    logged = [(int(row["step"]), row["value"]) for row in read_csv(tmp_path / "scalars.csv")]
    assert logged == list(enumerate("1122000011", 1))
    assert [(r["step"], r["ranks"]) for r in read_csv(tmp_path / "alerts.csv")] == [("4", "[2]")]


def test_in_a_join_the_ranks_that_train_are_recorded_and_blamed():
    def work():
        model, alerts = brigade.DistributedDataParallel(Known()), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        options = {"watch": ["local_grad", "activation"], "on_alert": alerts.append}
        with brigade.Monitor(model, optimizer, **options) as monitor, model.join():
            for step in range(8 if dist.get_rank() else 1):
                model.zero_grad()
                (model(1) * (500 if (step, dist.get_rank()) == (7, 2) else 1)).backward()
                optimizer.step()
        return {(r.kind, r.rank) for r in monitor.latest()}, [alert.ranks for alert in alerts]

    recorded = {(kind, rank) for kind in ("local_grad", "activation") for rank in (1, 2)}
    assert ranks.run(work, 3)[1:] == [(recorded, [(2,)])] * 2


@pytest.mark.parametrize("with_optimizer", [True, False])
def test_the_steps_that_a_rank_has_shadowed_begin_none_of_its_own(with_optimizer, tmp_path):
    def work():
        model = brigade.DistributedDataParallel(Known())
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        given = optimizer if with_optimizer else None
        with brigade.Monitor(model, given, out=tmp_path, watch=["grad", "activation"]) as monitor:
            with model.join():
                train(model, optimizer, 1 + dist.get_rank())
            monitor.log(validation=1)
            with model.no_sync():
                model(0).backward()
            train(model, optimizer, 1)
        return {record.step for record in monitor.latest()}

    assert ranks.run(work, 2) == [{3}, {3}]
    assert [row["step"] for row in read_csv(tmp_path / "scalars.csv")] == ["2"]


@pytest.mark.parametrize("batches", [0, 1])
def test_a_resume_inside_a_join_has_the_first_ranks_count(batches, tmp_path):
    """Plain SGD keeps none, so only the rank that reads the folder knows it."""

    def work():
        model = brigade.DistributedDataParallel(Known())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for first in (3, batches):
            with brigade.Monitor(model, optimizer, out=tmp_path), model.join():
                train(model, optimizer, 3 if dist.get_rank() else first)

    ranks.run(work, 2)
    assert steps_in(tmp_path) == [1, 2, 3, 4, 5, 6]


def test_a_monitor_that_closes_inside_a_join_holds_up_no_peer():
    def work():
        model = wrap(Known())
        optimizer = torch.optim.SGD(model.parameters())
        with model.join(), brigade.Monitor(model, optimizer, on_nonfinite="raise") as monitor:
            train(model, optimizer, 1 + 2 * dist.get_rank())
        return monitor.latest()[0].step

    assert ranks.run(work, 2) == [1, 3]


def test_a_monitor_may_be_freed_while_torch_goes_through_its_global_hooks():
    def work():
        gc.freeze()
        gc.disable()
        registrations = nn.modules.module.register_module_parameter_registration_hook
        for register in registrations, register_optimizer_step_pre_hook:
            with register(lambda *_: (gc.collect(), None)[1]):
                brigade.Monitor(net := nn.Linear(2, 2), torch.optim.SGD(net.parameters()))
                optimizer, reference = torch.optim.SGD([torch.ones(1)]), weakref.ref(net)
                del net
                nn.Linear(2, 2)
                optimizer.step()
                assert reference() is None

    ranks.run(work, 1, backend=None)


def test_a_backward_that_goes_around_the_wrapper_is_no_step():
    def work():
        for wrapper in brigade.DistributedDataParallel, wrap:
            model = wrapper(net := Known())
            model.register_comm_hook(None, allreduce_hook)
            with brigade.Monitor(model) as monitor:
                for step in (1, 2, 3):
                    model(step).backward()
                    if dist.get_rank() == 1:
                        net(step).backward()
                    model.zero_grad()
                    assert {record.step for record in monitor.latest()} == {step}

    ranks.run(work, 2)


@pytest.mark.parametrize("hooked", [False, True])
def test_a_rank_whose_forward_uses_no_parameter_takes_the_step_too(hooked):
    class Optional(nn.Linear):
        def forward(self, x, skips):
            return types.SimpleNamespace(y=x * 2 if skips else super().forward(x))

    def work():
        model = brigade.DistributedDataParallel(Optional(2, 2))
        if hooked:
            model.register_comm_hook(None, allreduce_hook)
        with brigade.Monitor(model) as monitor:
            for step in (1, 2, 3):
                model.zero_grad()
                x = torch.ones(2, requires_grad=True)
                model(x, (step, dist.get_rank()) == (2, 1)).y.sum().backward()
                assert {record.step for record in monitor.latest()} == {step}
                assert monitor.latest()[0].norm == pytest.approx(model.module.weight.grad.norm())

    ranks.run(work, 2)
