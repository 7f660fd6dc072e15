"""A backward that raises while autograd runs on several threads, as it does with GPUs.

torch gives every device but the CPU a thread. A stand-in device, whose tensors hold nothing, gets
one too, so these tests need no GPU.
"""

import threading
import time

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.oracle import Net, assert_next_step_is_right, data
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import brigade


def stand_in():
    """Registers the device. Returns the functions that take a tensor there, and back.

    The first also takes what its backward is to call: torch aborts if a hook raises on this device.
    """
    _setup_privateuseone_for_python_backend("standin")

    class Hollow(torch.Tensor):
        @staticmethod
        def __new__(cls):
            return cls._make_wrapper_subclass(cls, (), device="standin:0")

        @classmethod
        def __torch_dispatch__(cls, *_, **__):
            return cls()

    class There(torch.autograd.Function):
        @staticmethod
        def forward(context, x, call=lambda _: None):
            context.gradient, context.call = torch.ones_like(x), call
            return Hollow()

        @staticmethod
        def backward(context, gradient):
            context.call(gradient)
            return context.gradient, None

    class Back(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return torch.zeros(())

        @staticmethod
        def backward(_, gradient):
            return Hollow()

    return There.apply, Back.apply


def wait_for_the_device(there, back):
    """Its thread runs one task at a time, so it has ended the last when it runs this backward."""
    back(there(torch.ones((), requires_grad=True))).backward()


class Meeting:
    """Two hooks for two threads. One raises while the other is running."""

    def __init__(self):
        self.running, self.raising, self.done = (threading.Event() for _ in range(3))

    def fail(self, _):
        assert self.running.wait(20)
        self.raising.set()
        raise ZeroDivisionError

    def dawdle(self, _):
        self.running.set()
        assert self.raising.wait(20)
        time.sleep(0.2)
        self.done.set()


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_a_failure_on_a_devices_thread_is_over_before_the_script_clears_the_gradients(transport):
    def check():
        there, back = stand_in()
        model = brigade.DistributedDataParallel(Net(), bucket_tensors=2)
        assert_next_step_is_right(model)  # the gradients now live in the buckets
        if dist.get_rank() == 0:
            meeting = Meeting()
            on_cpu = torch.ones((), requires_grad=True).clone()
            on_cpu.register_hook(meeting.dawdle)
            on_device = there(torch.ones((), requires_grad=True), meeting.fail)
            with pytest.raises(ZeroDivisionError):
                model(data(0) + back(on_device) + on_cpu).sum().backward()
        else:
            time.sleep(1)  # rank 0's round stays open meanwhile
            with pytest.raises(brigade.RoundAborted):
                model(data(1)).sum().backward()
        model.zero_grad(set_to_none=False)
        dist.barrier()
        wait_for_the_device(there, back)
        assert not any(p.grad.any() for p in model.parameters())
        assert_next_step_is_right(model)

    ranks.run(check, 2, backend="gloo", env={"BRIGADE_TRANSPORT": transport})


def test_a_devices_thread_opens_no_round_for_a_backward_that_has_raised():
    def check():
        there, back = stand_in()
        model = brigade.DistributedDataParallel(Net(), bucket_tensors=2)
        if dist.get_rank() == 0:
            meeting = Meeting()
            on_cpu = torch.ones((), requires_grad=True).clone()
            on_cpu.register_hook(meeting.fail)
            output = model(data(0), lambda net, x: there(net(x)))
            output.register_hook(meeting.dawdle)  # runs just before brigade's own hook there
            with pytest.raises(ZeroDivisionError):
                (back(output) + on_cpu).backward()
            assert meeting.done.wait(20)
            wait_for_the_device(there, back)
        dist.barrier()
        assert_next_step_is_right(model)

    ranks.run(check, 2, backend="gloo", timeout=10)
