"""brigade's optimizers beside torch's, given the same gradients."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.optimizers import KINDS, Pair, Wide, batch
from support.oracle import assert_equal_on_all_ranks
from torch import nn

import brigade
from brigade import DistributedDataParallel as DDP

OPTIONS = [
    ("AdamW", {}),
    ("AdamW", {"amsgrad": True, "betas": (0.5, 0.6), "maximize": True, "fused": True}),
    ("AdamW", {"lr": torch.tensor(0.02), "betas": (torch.tensor(0.5), torch.tensor(0.75))}),
    ("Adam", {"weight_decay": 0.1, "eps": 0.01, "foreach": True}),
    ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("SGD", {"momentum": 0}),
    ("SGD", {"dampening": 0.3, "weight_decay": 0.1, "maximize": True}),
    ("SGD", {"nesterov": True}),
    ("Muon", {}),
    ("Muon", {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3}),
]


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("size", "transport"), [(1, "auto"), (2, "auto"), (3, "auto"), (2, "gloo")]
)
def test_every_argument_means_what_it_does_in_torch(size, transport):
    def check():
        for kind, options in OPTIONS:
            for clip in (None, 0.05):
                pair = Pair(kind, max_grad_norm=clip, **options)
                assert isinstance(pair.ours, getattr(torch.optim, kind))
                pair.train(3)
                pair.assert_same_state()

    ranks.run(check, size, env={"BRIGADE_TRANSPORT": transport})


def test_it_works_with_no_process_group():
    pair = Pair("AdamW", wrap=lambda net: net, max_grad_norm=0.05)
    pair.train(2)
    pair.assert_same_state()


@pytest.mark.parametrize("size", [1, 2])
def test_several_threads_give_the_bits_of_one(size):
    def train(threads):
        model = DDP(Wide(600))
        optimizer = brigade.optim.AdamW(model.parameters(), max_grad_norm=0.01)
        for step in range(2):
            model(batch(step, 600)).square().mean().backward()
            torch.set_num_threads(threads + dist.get_rank() * (threads > 1))
            optimizer.step()
            torch.set_num_threads(1)
        return list(model.parameters())

    ranks.run(lambda: torch.testing.assert_close(train(3), train(1), rtol=0, atol=0), size)


@pytest.mark.any_device
@pytest.mark.parametrize("kind", KINDS)
def test_groups_schedulers_and_parameters_that_sometimes_have_no_gradient(kind):
    def check():
        pair = Pair(kind, parameters=lambda net: [{"params": [net.a.weight], "lr": 0.03}])
        schedulers = [torch.optim.lr_scheduler.CyclicLR(o, 0.01, 0.05, 2) for o in pair.optimizers]
        pair.step()
        for net, optimizer in zip(pair.nets, pair.optimizers, strict=True):
            optimizer.add_param_group({"params": [net.b.weight, net.c.weight], "weight_decay": 0.5})
        for path in ("ab", "abc", "c", "abc"):
            pair.step(path)
            for scheduler, optimizer in zip(schedulers, pair.optimizers, strict=True):
                added = optimizer.param_groups.pop()  # the scheduler knows only the first
                scheduler.step()
                optimizer.param_groups.append(added)
        pair.assert_same_state()

    ranks.run(check, 3)


@pytest.mark.parametrize(
    ("kind", "name", "values"), [("SGD", "momentum", (0, 0.5, 0, 0.9)), ("Adam", "lr", (0.1, 0))]
)
def test_a_hyperparameter_may_change_what_the_state_holds(kind, name, values):
    def check():
        pair = Pair(kind, **({"dampening": 0.5} if kind == "SGD" else {}))
        for value in values:
            for optimizer in pair.optimizers:
                optimizer.param_groups[0][name] = value
            pair.step()
            pair.assert_same_state()

    ranks.run(check, 2)


def test_closures_and_hooks_run_once_each():
    def check():
        pair, calls = Pair("AdamW"), []
        pair.ours.register_step_pre_hook(lambda *_: calls.append("before"))
        pair.ours.register_step_post_hook(lambda *_: calls.append("after"))

        def closure():
            calls.append("closure")
            pair.backward()
            return "the loss"

        with torch.no_grad():
            assert pair.ours.step(closure) == "the loss"
        pair.theirs.step()
        pair.assert_same_weights()
        assert calls == ["before", "closure", "after"]

    ranks.run(check, 2)


@pytest.mark.any_device
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("clip", "unscale"), [(None, False), (0.05, False), (0.05, True)])
def test_grad_scaler_unscales_and_skips(kind, clip, unscale):
    def check():
        pair = Pair(kind, max_grad_norm=clip)
        scaler = torch.amp.GradScaler(torch.get_default_device().type, init_scale=1024.0)
        for step in range(4):
            overflows, scale = step == 1, scaler.get_scale()
            factor = torch.inf if overflows and dist.get_rank() == 1 else 1
            pair.backward(loss=lambda loss, factor=factor: scaler.scale(loss * factor))
            for p in pair.twin.parameters():
                p.grad /= scale
            if unscale:
                scaler.unscale_(pair.ours)
            scaler.step(pair.ours)
            scaler.update()
            if not overflows:
                pair.follow()
            pair.assert_same_weights()
        assert scaler.get_scale() == 512
        pair.assert_same_state()

    ranks.run(check, 2)


@pytest.mark.any_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", KINDS)
def test_master_weights_are_those_of_a_model_in_fp32(kind, dtype):
    def check():
        pair = Pair(kind, Wide(dtype=dtype), master_weights=True, lr=1e-4, max_grad_norm=100.0)
        pair.train(3)
        with torch.no_grad():  # the master copy must not bring the old values back
            for net in pair.nets:
                net.a.weight[3] = 0.5
        pair.train(2)
        for ours, theirs in zip(pair.parameters(0), pair.parameters(1), strict=True):
            master = pair.ours.state[ours]["master_weight"]
            torch.testing.assert_close(master, theirs.detach(), rtol=1e-5, atol=1e-7)
            assert torch.equal(master.to(dtype), ours)

    ranks.run(check, 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_without_master_weights_16_bits_are_as_in_torchs_fused_kernel(dtype):
    def check():
        pair = Pair("AdamW", Wide(dtype=dtype), fused=True, eps=0.01)
        pair.train(2)
        assert pair.ours.state[pair.net.a.weight]["exp_avg"].dtype == dtype

    ranks.run(check, 2)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        new = functools.partial(torch.randn, dtype=torch.float64)
        shared, columns = new(5000), new(70, 140)
        tensors = [
            new(70, 60).t(),
            new(4, 30, 5, 7).contiguous(memory_format=torch.channels_last),
            new(140, 60)[::2],
            *(columns[:, :70], columns[:, 70:], columns[:3]),
            *(shared[:3000], shared[2000:]),
            torch.randn(3000, dtype=torch.complex128),
            new(2500).float(),
            *(new(()), new(0), new(1, 1)),
        ]
        self.values = nn.ParameterList(tensors)
        self.tied = self.values[0]

    def forward(self, x, path):
        return sum((p * x[0, 0] - 0.5).abs().square().sum() for p in [*self.values, self.tied])


@pytest.mark.parametrize("kind", ["AdamW", "SGD"])
@pytest.mark.parametrize("size", [1, 3])
def test_any_strides_and_types_and_weights_that_share_memory(kind, size):
    def check():
        pair = Pair(kind, Odd(), twin=Odd(), max_grad_norm=1.0, tolerance=1e-5)
        pair.train(2)
        pair.backward()
        first = pair.net.values[0]
        first.grad = first.grad.contiguous()
        pair.ours.step()
        pair.follow()
        pair.assert_same_weights()
        pair.assert_same_state()

    ranks.run(check, size)


def test_sgd_takes_sparse_gradients():
    def check():
        torch.manual_seed(0)
        net = nn.Embedding(900, 4, sparse=True)
        twin, model = copy.deepcopy(net), DDP(net)
        ours = brigade.optim.SGD(net.parameters(), 0.1, 0.9)
        theirs = torch.optim.SGD(twin.parameters(), 0.1, 0.9)
        for step in range(3):
            ours.zero_grad()
            model(torch.tensor([step, 899 - dist.get_rank()])).square().sum().backward()
            twin.weight.grad = net.weight.grad.clone()
            ours.step()
            theirs.step()
            ours.load_state_dict(copy.deepcopy(theirs.state_dict()))  # whose momentum is sparse
        torch.testing.assert_close(net.weight, twin.weight)

    ranks.run(check, 2)


def test_edits_that_every_rank_makes_count_and_the_gradients_are_not_rewritten():
    def check():
        pair = Pair("AdamW", max_grad_norm=0.05)
        pair.step()
        pair.backward()
        for net in pair.nets:
            net.a.weight.grad.data.mul_(30)
            net.b.weight.grad = torch.ones_like(net.b.weight)
            net.c.weight.grad = None
            net.a.weight.data.clamp_(-0.05, 0.05)
            net.b.weight.data = net.b.weight.data.t().contiguous().t() / 2
        before = pair.net.a.weight.grad.clone()
        pair.ours.step()
        pair.follow()
        pair.assert_same_weights()
        pair.assert_same_state()
        assert torch.equal(pair.net.a.weight.grad, before)

    ranks.run(check, 2)


def test_several_optimizers_and_wrappers_in_any_order():
    def check():
        first, second = Wide(), Wide()
        twins = copy.deepcopy([first, second])

        def make(package, a, b):
            rest = [a.a.bias, *b.parameters()]
            turned = rest[::-1] if dist.get_rank() == 1 else rest
            return package.Muon([a.a.weight, a.b.weight]), package.AdamW(turned)

        ours, theirs = make(brigade.optim, first, second), make(torch.optim, *twins)
        for step in range(4):
            if step % 2 == 0:  # the state outlives a wrapper
                models = DDP(first), DDP(second)
            first.zero_grad()
            second.zero_grad()
            models[1](models[0](batch(step))).square().mean().backward()
            pairs = list(
                zip(*(nn.ModuleList(n).parameters() for n in ((first, second), twins)), strict=True)
            )
            for p, twin in pairs:
                twin.grad = p.grad.clone()
            for optimizer in (*ours, *theirs):
                optimizer.step()
            for p, twin in pairs:
                torch.testing.assert_close(p, twin)
                assert_equal_on_all_ranks(p)

    ranks.run(check, 2)


@pytest.mark.parametrize("experts", ["ignored", "outside", "in pairs"])
def test_parameters_that_are_a_ranks_own_count_in_one_norm_for_the_job(experts):
    def check():
        rank, net, own = dist.get_rank(), Wide(), Wide()
        run, copies = own, 1
        if experts == "ignored":
            net.own = own
            net._ddp_params_and_buffers_to_ignore = [f"own.{n}" for n, _ in own.named_parameters()]
        elif experts == "in pairs":
            run, copies = DDP(own, process_group=dist.new_subgroups(2)[0]), 2
        model, shared = DDP(net), [p for n, p in net.named_parameters() if "own" not in n]
        everything = [*shared, *own.parameters()]
        optimizer = brigade.optim.SGD(everything, lr=1.0, max_grad_norm=0.01)
        for step in range(2):
            optimizer.zero_grad()
            (run(model(batch(step))).square().mean() * (rank + 1)).backward()
            squares = sum(p.grad.square().sum() for p in own.parameters()) / copies
            dist.all_reduce(squares)
            norm = (squares + sum(p.grad.square().sum() for p in shared)).sqrt()
            expected = [p.detach() - p.grad * 0.01 / (norm + 1e-6) for p in everything]
            optimizer.step()
            torch.testing.assert_close(optimizer.grad_norm, norm)
            torch.testing.assert_close(everything, expected)
            assert_equal_on_all_ranks(optimizer.grad_norm)

    ranks.run(check, 4)


def test_under_torchs_wrapper_each_rank_updates_all_as_one_process_does():
    stock = nn.parallel.DistributedDataParallel
    ranks.run(lambda: Pair("AdamW", wrap=stock, max_grad_norm=0.05).train(2), 2)


def test_a_step_is_a_write_that_autograd_sees():
    def check():
        pair = Pair("SGD")
        pair.backward()
        stale = pair.net(batch(0)).sum()
        pair.ours.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()

    ranks.run(check, 2)


def test_a_nan_in_the_norm_spreads_as_in_torch_unless_there_is_no_limit():
    for limit, spreads in (1.0, True), (torch.inf, False):
        a, b = (nn.Parameter(torch.ones(3)) for _ in range(2))
        optimizer = brigade.optim.SGD([a, b], 0.5, max_grad_norm=limit)
        a.grad, b.grad = torch.full((3,), torch.nan), torch.ones(3)
        optimizer.step()
        assert optimizer.grad_norm.isnan()
        assert b.isnan().all() if spreads else b.tolist() == [0.5] * 3


def test_a_differentiable_step_is_torchs():
    slopes = []
    for package in torch.optim, brigade.optim:
        start, calls = torch.tensor([1.0, 2.0], requires_grad=True), []
        weight = start.clone()
        weight.grad = start.square()
        optimizer = package.SGD([weight], 0.1, 0.9, differentiable=True)
        optimizer.register_step_pre_hook(lambda *_, calls=calls: calls.append(1))
        optimizer.step()
        slopes.append(torch.autograd.grad(weight.sum(), start))
        assert calls == [1]
    torch.testing.assert_close(*slopes)


def test_a_compiled_step_runs():
    def check():
        pair = Pair("AdamW")
        step = torch.compile(lambda: pair.ours.step(), backend="eager")
        for _ in range(2):
            pair.backward()
            step()
            pair.follow()
        pair.assert_same_weights()

    ranks.run(check, 2)
