"""What a script may do with a model whose activations are watched."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from support import jit, ranks
from support.monitoring import expect_records, logged
from torch import func, nn
from torch.fx.experimental.proxy_tensor import make_fx

import brigade

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::FutureWarning")

X = torch.linspace(-9, 9, 8).view(2, 4)
WATCH = ["grad", "activation", "activation_grad"]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))


def per_sample_gradients(model):
    def loss(weights, x):
        return func.functional_call(model, weights, x).square().sum()

    weights = {name: p.detach() for name, p in model.named_parameters()}
    return func.vmap(func.grad(loss), (None, 0))(weights, X)["0.weight"]


def on_meta(model):
    weights = {name: p.to("meta") for name, p in model.named_parameters()}
    return torch.tensor(func.functional_call(model, weights, X.to("meta")).shape)


def saved_and_loaded(model):
    jit.save(jit.script(model), file := io.BytesIO())
    return jit.load(io.BytesIO(file.getvalue()))(X)


TRANSFORMS = {
    "jvp": lambda model: func.jvp(model, (X,), (X,))[1],
    "vmap": lambda model: func.vmap(model)(X),
    "grad": lambda model: func.grad(lambda x: model(x).sum())(X),
    "jacrev": lambda model: func.jacrev(model)(X),
    "functionalize": lambda model: func.functionalize(model)(X),
    "per sample": per_sample_gradients,
    "meta": on_meta,
}
COPIES = {
    "export": lambda model: torch.export.export(model, (X,), strict=False).module()(X),
    "strict export": lambda model: torch.export.export(model, (X,), strict=True).module()(X),
    "make_fx": lambda model: make_fx(model)(X)(X),
    "symbolic_trace": lambda model: torch.tensor(len(torch.fx.symbolic_trace(model).graph.nodes)),
    "script": saved_and_loaded,
    "script within": lambda model: jit.script(nn.Sequential(nn.ReLU(), model))(X),
    "trace": lambda model: jit.trace(model, X)(X),
    "deepcopy": lambda model: copy.deepcopy(model)(X),
    "pickle": lambda model: pickle.loads(pickle.dumps(model))(X),
}


@pytest.mark.parametrize("use", [*TRANSFORMS, *COPIES])
def test_a_use_of_the_model_gives_its_result_and_leaves_the_figures_alone(use):
    model, twin, function = network(), network(), (TRANSFORMS | COPIES)[use]
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with logged() as lines, brigade.Monitor(model, optimizer, watch=WATCH) as monitor:
        assert torch.equal(function(model), function(twin))
        model(torch.ones(4)).sum().backward()
        optimizer.step()
    outputs = {str(end): twin[: end + 1](torch.ones(4)) for end in range(3)}
    gradients = torch.autograd.grad(
        [twin[int(name) + 1 :](output).sum() for name, output in outputs.items()],
        list(outputs.values()),
    )
    expected = {
        "activation": outputs,
        "activation_grad": dict(zip(outputs, gradients, strict=True)),
    }
    expect_records(monitor.latest(), expected, rank=0, whole=False)
    assert ["leave out a call of 0" in line for line in lines] == [True] * (use in TRANSFORMS)


def test_batched_gradients_pass_through_the_hooks():
    def work():
        model = network()
        optimizer = torch.optim.SGD(model.parameters())
        with brigade.Monitor(model, optimizer, watch=WATCH) as monitor:
            y, weight = model(torch.ones(4)), model[0].weight
            (rows,) = torch.autograd.grad(y, weight, torch.eye(3), True, is_grads_batched=True)
            y.sum().backward()
            optimizer.step()
        torch.testing.assert_close(rows.sum(0), weight.grad)
        assert [r.mean for r in monitor.latest() if (r.kind, r.name) == (WATCH[2], "2")] == [1, 1]

    ranks.run(work, 2)


def test_copies_and_pickles_have_nothing_of_the_monitor_but_keep_the_scripts_hooks():
    model, script = network(), torch.jit._recursive.create_script_module
    with brigade.Monitor(model, watch=WATCH), brigade.Monitor(model, watch=WATCH):
        pickled, copied = pickle.dumps(model), copy.deepcopy(copy.deepcopy(model))
        model[0].register_forward_hook(print)
        assert list(copy.deepcopy(model)[0]._forward_hooks.values()) == [print]
    assert b"brigade" not in pickled
    assert torch.jit._recursive.create_script_module is script
    assert vars(model).keys() == vars(network()).keys()
    for twin in (pickle.loads(pickled), copied):
        assert torch.equal(jit.script(twin)(X), network()(X))


def test_a_model_that_an_earlier_release_pickled_with_the_monitors_hooks_still_runs():
    stored = (Path(__file__).parent / "monitored-1.pickle").read_bytes()
    assert b"_ignoring" in stored
    model = pickle.loads(stored)
    for twin in model, pickle.loads(pickle.dumps(model)):
        assert len(twin[0]._forward_hooks) == 1
        assert torch.equal(twin(X), X.relu())


def test_scripted_parts_have_gradients_and_no_activations():
    model = network()
    model[0] = jit.script(model[0])
    with logged() as lines, brigade.Monitor(model, watch=["grad", "activation"]) as monitor:
        model(X).sum().backward()
    assert [r.name for r in monitor.latest() if r.kind == "activation"] == ["1", "2"]
    expect_records(monitor.latest(), {"grad": {n: p.grad for n, p in model.named_parameters()}})
    assert len(lines) == 1 and "TorchScript modules, such as 0," in lines[0]
    with pytest.raises(brigade.UsageError, match="no module outside TorchScript"):
        brigade.Monitor(jit.script(network()), watch="activation")


def test_a_compiled_model_still_has_activations():
    model = network()
    with brigade.Monitor(model, watch="activation") as monitor:
        torch.compile(model, backend="eager")(X).sum().backward()
    expected = {str(end): network()[: end + 1](X) for end in range(3)}
    expect_records(monitor.latest(), {"activation": expected}, rank=0, whole=False)


def test_a_model_that_was_compiled_before_the_monitor_came_has_activations():
    compiled = torch.compile(network(), backend="eager")
    compiled(X).sum().backward()
    with brigade.Monitor(compiled, watch="activation") as monitor:
        compiled(X).sum().backward()
    assert [record.name for record in monitor.latest()] == ["0", "1", "2"]
