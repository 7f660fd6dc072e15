"""Models that change after their monitor was made."""

import math

import pytest
import torch
import torch.distributed as dist
from support import monitoring, ranks
from support.monitoring import expect_records, logged
from torch import nn
from torch.nn.utils import prune

import brigade

WRAPPERS = {
    "brigade": brigade.DistributedDataParallel,
    "stock": nn.parallel.DistributedDataParallel,
    "none": lambda model: model,
}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))


def inputs(model, step):
    x = torch.randn(2, 4, generator=monitoring.generator(10 * step + monitoring.place()[0]))
    return x.to(next(model.parameters()).dtype)


def resize(model):
    for name, shape in {"weight": (7, 5), "bias": (7,)}.items():
        if dist.is_initialized():  # a wrapper holds autograd's node, which knows the old shape
            setattr(model[-1], name, nn.Parameter(torch.randn(shape)))
        else:
            getattr(model[-1], name).data = torch.randn(shape)


def reload(model):
    model.load_state_dict({k: v.clone() for k, v in model.state_dict().items()}, assign=True)


CHANGES = {
    "append": lambda model: model.append(nn.Linear(3, 2)),
    "insert": lambda model: model.insert(0, nn.Linear(4, 4)),  # the others get other names
    "replace": lambda model: model.__setitem__(2, nn.Linear(5, 3)),
    "replace all": reload,
    "resize": resize,
    "remove": lambda model: model.pop(2),
    "convert": lambda model: model.double(),
    "rename": lambda model: prune.identity(model[2], "weight"),
    "lazy": lambda model: model.append(nn.LazyLinear(2))(torch.ones(4)),
    "unfreeze": lambda model: model.requires_grad_(True),
}


class Job:
    """Trains two steps, and then changes the model as a script would."""

    def __init__(self, wrapper, change, optimizes=True, **options):
        self.model, self.wrapper = network(), wrapper
        self.model[0].bias.requires_grad_(change != "unfreeze")
        self.wrapped = WRAPPERS[wrapper](self.model)
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.monitor = brigade.Monitor(
            self.wrapped, self.optimizer if optimizes else None, **options
        )
        self.steps = 0
        self.step()
        self.step()
        self.model.zero_grad()
        torch.manual_seed(1)
        CHANGES[change](self.model)
        if change in ("resize", "convert"):
            self.optimizer.state.clear()
        known = {p for group in self.optimizer.param_groups for p in group["params"]}
        if new := [p for p in self.model.parameters() if p not in known]:
            self.optimizer.add_param_group({"params": new, "betas": (0.7, 0.9)})
        if wrapper == "stock":  # it averages only what it was made with
            self.wrapped._remove_autograd_hooks()
            self.wrapped = WRAPPERS[wrapper](self.model)

    def step(self):
        """Returns the averaged gradients as they were before clipping."""
        self.steps += 1
        self.model.zero_grad()
        self.wrapped(inputs(self.model, self.steps)).square().sum().backward()
        named = [(n, p) for n, p in self.model.named_parameters() if p.grad is not None]
        for _, p in named if self.wrapper == "none" and dist.is_initialized() else ():
            dist.all_reduce(p.grad, dist.ReduceOp.AVG)
        gradients = {name: p.grad.clone() for name, p in named}
        if self.wrapper != "none" or not dist.is_initialized():
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.01)
        self.optimizer.step()
        return gradients


def on_ranks(work, wrapper):
    return work("none") if wrapper == "alone" else ranks.run(work, 2, wrapper)


@pytest.mark.parametrize("wrapper", [*WRAPPERS, "alone"])
def test_the_figures_are_those_of_the_model_as_it_is_now(wrapper):
    def work(wrapper):
        for change in CHANGES:
            print(change)
            job = Job(wrapper, change, watch=["grad", "param", "exp_avg", "update"])
            for _ in range(2):
                expected = {"grad": job.step(), "param": {}, "exp_avg": {}, "update": {}}
                groups = {p: group for group in job.optimizer.param_groups for p in group["params"]}
                for name, p in job.model.named_parameters():
                    m, v, step = map(job.optimizer.state[p].get, ("exp_avg", "exp_avg_sq", "step"))
                    kinds = monitoring.derived(m, v, p.grad, int(step), groups[p]["betas"], 1e-8)
                    expected["param"][name] = p
                    expected["exp_avg"][name], expected["update"][name] = m, kinds["update"]
                expect_records(job.monitor.latest(), expected, tolerance=2e-5)
                dtype = "float64" if change == "convert" else "float32"
                assert {record.dtype for record in job.monitor.latest()} == {dtype}
            job.monitor.close()

    on_ranks(work, wrapper)


@pytest.mark.parametrize("optimizes", [True, False])
@pytest.mark.parametrize("wrapper", [*WRAPPERS, "alone"])
def test_a_nan_in_a_changed_model_is_stopped_at_once_on_a_step_that_is_not_recorded(
    wrapper, optimizes
):
    def work(wrapper):
        rank, size = monitoring.place()
        for change in CHANGES:
            print(change)
            job = Job(wrapper, change, optimizes, every=100, on_nonfinite="raise")
            name, parameter = list(job.model.named_parameters())[-1]
            before = [p.detach().clone() for p in job.model.parameters()]
            if rank == size - 1:
                parameter.register_hook(lambda gradient: gradient * math.nan)
            with pytest.raises(brigade.NonFiniteError) as error:
                job.step()
            assert f"step 3: rank {size - 1} produced a NaN" in str(error.value)
            assert f"gradient of {name}" in str(error.value)
            assert all(map(torch.equal, before, job.model.parameters()))
            job.monitor.close()

    on_ranks(work, wrapper)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_parameter_that_is_replaced_between_backward_and_the_step_has_no_gradient(wrapper):
    def work():
        model = network()
        wrapped, optimizer = WRAPPERS[wrapper](model), torch.optim.SGD(model.parameters())
        with brigade.Monitor(wrapped, optimizer) as monitor:
            wrapped(torch.ones(4)).sum().backward()
            model[0].bias = nn.Parameter(torch.zeros(5))
            model[2].weight = nn.Parameter(torch.zeros(9, 5))
            optimizer.step()
        kept = {"0.weight": model[0].weight.grad, "2.bias": model[2].bias.grad}
        expect_records(monitor.latest(), {"grad": kept})

    ranks.run(work, 2)


def test_one_rank_alone_may_add_a_parameter_that_is_not_averaged():
    def work():
        for wrapper in ("brigade", "none"):
            model = network()
            model._ddp_params_and_buffers_to_ignore = ["expert"]
            wrapped, optimizer = WRAPPERS[wrapper](model), torch.optim.SGD(model.parameters())
            with brigade.Monitor(wrapped, optimizer, on_nonfinite="raise"):
                if dist.get_rank() == 1:
                    model.expert = nn.Parameter(torch.zeros(3))
                    model.expert.sqrt().sum().backward()
                wrapped(torch.ones(4)).sum().backward()
                with pytest.raises(brigade.NonFiniteError, match=r"rank 1 .*expert"):
                    optimizer.step()

    ranks.run(work, 2)


def test_a_new_wrapper_is_followed():
    def work():
        model = network()
        optimizer = torch.optim.SGD(model.parameters())
        monitor = brigade.Monitor(WRAPPERS["brigade"](model), optimizer, watch="local_grad")
        wrapped = WRAPPERS["brigade"](model)
        for step in (1, 2):
            wrapped(inputs(model, step)).sum().backward()
            optimizer.step()
        assert {(r.step, r.rank) for r in monitor.latest()} == {(2, 0), (2, 1)}

    ranks.run(work, 2)


def test_the_whole_copies_of_fsdp_are_not_taken_for_new_parameters():
    def work():
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(network(), mesh=dist.init_device_mesh("cpu", (2,)))
        model.set_reshard_after_backward(False)
        shards = dict(model.named_parameters())
        optimizer = torch.optim.SGD(shards.values())
        monitor = brigade.Monitor(model, optimizer)
        model(inputs(model, 1)).sum().backward()
        optimizer.step()
        whole = {name: p.grad.full_tensor() for name, p in shards.items()}
        expect_records(monitor.latest(), {"grad": whole})

    ranks.run(work, 2)


@pytest.mark.parametrize("change", ["append", "insert", "replace", "remove"])
def test_activations_are_those_of_the_modules_that_the_model_has_now(change):
    job = Job("none", change, watch=["activation", "activation_grad"])
    outputs = [inputs(job.model, 3)]
    with torch.no_grad():
        for layer in job.model:
            outputs.append(layer(outputs[-1]))
    job.step()
    job.monitor.close()
    expected = {str(index): output for index, output in enumerate(outputs[1:])}
    expect_records(job.monitor.latest(), {"activation": expected}, rank=0, whole=False)
    assert [r.name for r in job.monitor.latest() if r.kind == "activation_grad"] == list(expected)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in job.model.modules())


def test_targets_are_matched_again():
    job = Job("none", "append", targets="*.bias")
    job.step()
    job.monitor.close()
    assert [r.name for r in job.monitor.latest()] == ["0.bias", "2.bias", "3.bias", "(all)"]
    with logged() as lines:
        job = Job("none", "remove", targets=["0", "2"])
        job.step()
        job.step()
    job.monitor.close()
    assert lines == ['the target "2" no longer matches anything. This is said once.']


def test_a_parameter_keeps_its_running_mean_when_others_come_before_it():
    model = nn.ParameterDict({"z": torch.ones(2)})
    optimizer, alerts = torch.optim.SGD(model.parameters(), lr=0), []
    with brigade.Monitor(model, optimizer, on_alert=alerts.append):
        for step in range(1, 9):
            if step == 7:
                model["a"] = torch.ones(2)
                model["z"] = model.pop("z")
            model.zero_grad()
            sum(p.sum() * (50 if step == 8 else 1) for p in model.values()).backward()
            optimizer.step()
    assert [(alert.step, alert.name) for alert in alerts] == [(8, "z")]
    assert "more parameter" not in alerts[0].message


def test_a_nan_in_the_first_backward_of_an_inserted_layer_is_blamed_on_that():
    def work():
        model, alerts = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), []
        with brigade.Monitor(model, on_alert=alerts.append):
            model.insert(1, nn.Linear(2, 2, bias=False))
            hidden = model[:2](torch.ones(2))
            hidden.register_hook(lambda gradient: gradient * math.nan)
            model[2](hidden).sum().backward()
        return alerts[0].name

    assert ranks.run(work, 2) == ["1.weight"] * 2
