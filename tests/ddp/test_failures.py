"""What cannot be done right is an error that names its cause, and nothing waits needlessly."""

import os
import resource
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.oracle import Net, assert_next_step_is_right, data
from torch import nn
from torch.distributed.tensor import distribute_module
from torch.utils.checkpoint import checkpoint

import brigade
from brigade import DistributedDataParallel as DDP


class Explode(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        raise ZeroDivisionError("in backward")


@pytest.mark.parametrize("transport", ["shm", "gloo"])
@pytest.mark.any_device
def test_when_backward_raises_every_rank_raises_and_the_next_step_is_right(transport):
    def plain(net, x):
        return net.d(net.c(Explode.apply(net.a(x))))

    def nested(net, x):
        return net.d(checkpoint(lambda x: net.c(Explode.apply(x)), net.a(x), use_reentrant=True))

    def at_once(net, x):
        return Explode.apply(net.a(x))

    def check():
        model = DDP(Net(), bucket_tensors=2)
        for path in (plain, nested, at_once):
            for guilty in ({1}, {0, 1, 2}):
                if dist.get_rank() in guilty:
                    with pytest.raises(ZeroDivisionError):
                        model(data(0), path).sum().backward()
                else:
                    with pytest.raises(brigade.RoundAborted, match="failed on rank 1"):
                        model(data(0)).sum().backward()
                dist.barrier()  # so the peers raised without any further call to the wrapper
                assert_next_step_is_right(model)

    ranks.run(check, 3, backend="gloo", env={"BRIGADE_TRANSPORT": transport})


@pytest.mark.any_device
def test_a_round_that_opened_in_a_nested_backward_ends_when_the_outer_one_raises():
    def check():
        model = DDP(Net(), bucket_tensors=2)
        inner = model(data(0)).sum()

        def nest_and_raise(_):
            inner.backward()
            raise ZeroDivisionError

        outer = data(0).requires_grad_().sum()
        outer.register_hook(nest_and_raise)
        guilty = dist.get_rank() == 1
        with pytest.raises(ZeroDivisionError if guilty else brigade.RoundAborted):
            (outer if guilty else inner).backward()
        dist.barrier()  # while `outer`, and so its graph, lives
        assert_next_step_is_right(model)

    ranks.run(check, 2, backend="gloo", timeout=10)


def test_a_backward_that_goes_around_the_wrapped_engine_still_ends_its_round():
    def check():
        model = DDP(Net(), bucket_tensors=2)
        guilty = dist.get_rank() == 1
        loss = model(data(0), (lambda net, x: net.b(Explode.apply(net.a(x)))) if guilty else "ab")
        with pytest.raises(ZeroDivisionError if guilty else brigade.RoundAborted):
            torch._C._ImperativeEngine().run_backward(
                (loss,), (torch.ones_like(loss),), False, False, (), True, True
            )
        dist.barrier()
        assert_next_step_is_right(model)

    ranks.run(check, 2, backend="gloo", timeout=10)


def test_a_backward_that_runs_out_of_memory_leaves_the_wrapper_whole():
    def check():
        model = DDP(Net(), bucket_tensors=2)

        def exhaust(_):
            """It leaves too little for a thread's stack. With nothing left, glibc itself aborts."""
            with open("/proc/self/statm") as file:
                used = int(file.read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + (4 << 20), resource.RLIM_INFINITY))
            torch.empty(1 << 28)

        assert_next_step_is_right(model)
        guilty = dist.get_rank() == 1
        hook = model.module.b.weight.register_hook(exhaust if guilty else lambda _: None)
        with pytest.raises(RuntimeError, match="allocate memory" if guilty else "failed on rank 1"):
            model(data(0)).sum().backward()
        resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
        hook.remove()
        assert_next_step_is_right(model)

    ranks.run(check, 2, backend="gloo", timeout=10)


def test_nothing_waits_for_a_rank_that_works_alone():
    def check():
        model = DDP(Net())
        for _ in range(2):
            if dist.get_rank() == 0:
                with torch.no_grad():
                    model(data(1))
                with torch.inference_mode():
                    model(data(1))
                model.module(data(1)).sum().backward()
                torch.autograd.grad(model(data(1)).sum(), list(model.parameters()))
                model(data(1))  # and no backward
                with model.no_sync():
                    model(data(1)).sum().backward()
            dist.barrier()
            assert_next_step_is_right(model)

    ranks.run(check, 2, backend="gloo", timeout=10)


def test_ranks_with_different_models_all_name_the_tensor_and_the_rank():
    def check():
        odd = dist.get_rank() == 2

        def mismatched(change, words, **options):
            net = Net()
            if odd:
                change(net)
            with pytest.raises(brigade.MismatchError, match=words):
                DDP(net, **options)

        def reshaped(net):
            net.b.weight = nn.Parameter(net.b.weight.reshape(4, 9))

        mismatched(reshaped, r"b.weight .*\[6, 6\].* on rank 0 .*\[4, 9\].* on rank 2")
        mismatched(lambda net: net.c.float(), r"c.bias .*fp64.*fp32.* on rank 2")
        mismatched(lambda net: delattr(net, "d"), "d.bias is on rank 0 but not on rank 2")
        mismatched(lambda net: net.a.requires_grad_(False), "a.bias .*not in a bucket.* on rank 2")
        mismatched(lambda net: net.register_buffer("n", data(1)), "n is on rank 2 but not")
        mismatched(lambda _: None, "bucket size .* on rank 2", bucket_cap_mb=2 if odd else 1)

        model = DDP(Net())
        if odd:
            model.module.e = Net().a
        with pytest.raises(brigade.MismatchError, match=r"e.bias is on rank 2 but not"):
            model(data(0)).sum().backward()

    ranks.run(check, 3, backend="gloo")


def test_a_peer_that_never_comes_is_named():
    def check():
        group = dist.new_group(timeout=timedelta(seconds=3))
        dist.barrier()
        model = DDP(Net(), process_group=group)
        if dist.get_rank() == 0:
            with pytest.raises(brigade.TimeoutError, match="rank 1"):
                model(data(0)).sum().backward()
        dist.barrier()

    ranks.run(check, 2, backend="gloo")


def test_a_peer_that_dies_is_named():
    def check():
        model = DDP(Net())
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        model(data(0)).sum().backward()

    error, _ = ranks.outcomes(check, 2, backend="gloo", timeout=100, deadline=60)
    assert isinstance(error, brigade.PeerError)
    assert "rank 1" in str(error)


BAD_OPTIONS = [
    ({"bucket_cap_mb": 0}, "bucket_cap_mb must be positive, but it is 0"),
    ({"bucket_cap_mb": -1}, "it is -1"),
    ({"bucket_cap_mb": float("nan")}, "it is nan"),
    ({"bucket_cap_mb": "big"}, "must be a number of MiB"),
    ({"bucket_tensors": 0}, "bucket_tensors must be positive"),
    ({"bucket_tensors": 1.5}, "whole numbers, not 1.5"),
    ({"bucket_splits": [5, 2]}, "2 follows 5"),
    ({"bucket_splits": [8]}, "holds 8, but the 8 tensors"),
    ({"bucket_cap_mb": 1, "bucket_splits": [1]}, "bucket_cap_mb and bucket_splits were given"),
    ({"average": "no"}, "True or False"),
    ({"accumulate": "fp16"}, '"fp32" or "native"'),
    ({"wire_dtype": torch.float32}, "wire_dtype must be torch.float16"),
    ({"wire_dtype": torch.int8}, "not torch.int8"),
    ({"wire_allow": "a.*"}, "without wire_dtype"),
    ({"wire_dtype": "bf16", "wire_allow": ["x.*"]}, r'"x.\*" matches nothing'),
    ({"wire_dtype": "bf16", "wire_deny": [nn.Conv2d]}, "Conv2d matches nothing"),
    ({"wire_dtype": "bf16", "wire_deny": [3]}, "module classes, not 3"),
    ({"wire_dtype": "bf16", "wire_allow": nn.Linear, "wire_deny": "b.bias"}, "b.bias is in both"),
    ({"mixed_precision": object()}, "mixed_precision: .* torch.autocast"),
    ({"delay_all_reduce_named_params": []}, "delay_all_reduce_named_params: .* bucket_splits"),
    ({"skip_all_reduce_unused_params": True}, "skip_all_reduce_unused_params: "),
]


def test_bad_options_are_refused_at_construction_without_waiting_for_peers():
    def check():
        sharded = distribute_module(Net(), dist.init_device_mesh(ranks.DEVICE, (2,)))
        if dist.get_rank() == 0:
            for options, words in BAD_OPTIONS:
                with pytest.raises(brigade.UsageError, match=words):
                    DDP(Net(), **options)
            with pytest.raises(brigade.UsageError, match="Net has no trainable parameter"):
                DDP(Net().requires_grad_(False))
            with pytest.raises(brigade.UsageError, match="on the device meta"):
                DDP(Net().to("meta"))
            with pytest.raises(brigade.UsageError, match=r"DTensor parameters such as a\.weight"):
                DDP(sharded)
            with pytest.raises(TypeError, match="bucket_size"):
                DDP(Net(), bucket_size=1)
            with pytest.raises(brigade.UsageError, match="wire_type is not an option"):
                brigade.patch(wire_type="bf16")
        dist.barrier()

    ranks.run(check, 2, backend="gloo")


def test_a_wrapper_made_before_init_says_to_call_it():
    with pytest.raises(brigade.UsageError, match=r"Call brigade.init\(\) before"):
        DDP(Net())


def test_a_partly_frozen_model_that_raises_before_any_gradient_stops_its_peers():
    def check():
        net = Net()
        net.d.requires_grad_(False)
        model = DDP(net)
        guilty = dist.get_rank() == 1
        output = model(data(0), lambda net, x: Explode.apply(net(x)) if guilty else net(x))
        with pytest.raises(ZeroDivisionError if guilty else brigade.RoundAborted):
            output.sum().backward()

    ranks.run(check, 2)


def test_the_monitor_raises_no_alarm_over_a_backward_that_was_abandoned():
    def check():
        model, alerts = DDP(Net()), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with brigade.Monitor(model, optimizer, on_alert=alerts.append):
            output = model(data(0), lambda net, x: net.d(Explode.apply(net.a(x))))
            with pytest.raises(ZeroDivisionError):
                (output.sum() * torch.nan).backward()
            model.zero_grad()
            optimizer.step()
        assert alerts == []

    ranks.run(check, 2)
