"""Where gradients live, and who may see them change."""

import os
import weakref

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.oracle import Net, assert_equal_on_all_ranks, data
from torch import nn
from torch.utils.data import DataLoader

import brigade

both_transports = pytest.mark.parametrize("transport", ["shm", "gloo"])


def run(function, transport="shm"):
    return ranks.run(function, 2, backend="gloo", env={"BRIGADE_TRANSPORT": transport})


def step(model, number=0):
    model.zero_grad()
    model(data(dist.get_rank(), number)).sum().backward()


@both_transports
def test_gradients_are_swapped_into_one_bucket_and_stay_there(transport):
    def check():
        model = brigade.DistributedDataParallel(Net())
        step(model)
        addresses = []
        for number in range(2):
            step(model, number)
            addresses.append(sorted(p.grad.data_ptr() for p in model.parameters()))
        assert addresses[0] == addresses[1]
        assert all(address % 64 == 0 for address in addresses[0])
        assert addresses[0][-1] - addresses[0][0] < 4 * (320 + 64)

    run(check, transport)


@both_transports
def test_kept_gradients_slices_and_arrays_never_change(transport):
    def check():
        model = brigade.DistributedDataParallel(Net(), bucket_tensors=4)
        net, kept = model.module, []
        for number in range(5):
            step(model, number)
            if dist.get_rank() == 0 or number == 2:
                views = net.a.weight.grad, net.b.weight.grad[1:3], net.d.bias.grad.numpy()
                kept += [(view, torch.as_tensor(view).clone()) for view in views]
            assert_equal_on_all_ranks(net.a.weight.grad)
        del model
        assert all(torch.equal(torch.as_tensor(view), values) for view, values in kept)

    run(check, transport)


def test_a_view_taken_during_backward_sees_the_mean():
    def check():
        model = brigade.DistributedDataParallel(Net(), bucket_tensors=1)
        weight, seen = model.module.d.weight, []
        weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.numpy()))
        step(model)
        assert (seen[0] == weight.grad.numpy()).all()
        assert_equal_on_all_ranks(weight.grad)

    run(check)


def test_a_forked_child_sees_the_gradients_and_cannot_change_its_parents():
    def check():
        model = brigade.DistributedDataParallel(Net())
        step(model)
        step(model)
        before = [p.grad.clone() for p in model.parameters()]

        def unchanged():
            return all(map(torch.equal, (p.grad for p in model.parameters()), before))

        if (child := os.fork()) == 0:
            saw = unchanged()
            model.zero_grad(set_to_none=False)
            try:
                step(model)
            except (brigade.UsageError, RuntimeError) as error:
                del model
                os._exit(0 if saw and "fork" in str(error).lower() else 1)
            os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert unchanged()

    run(check)


def test_dataloader_workers_come_and_go_between_steps():
    def check():
        torch.multiprocessing.current_process()._config["daemon"] = False
        model = brigade.DistributedDataParallel(Net())
        for _ in range(2):
            batches = iter(DataLoader(data(dist.get_rank(), shape=(4, 6)), 2, num_workers=2))
            for batch in batches:
                model.zero_grad()
                model(batch).sum().backward()
                assert_equal_on_all_ranks(model.module.a.weight.grad)
            assert [worker.exitcode for worker in batches._workers] == [0, 0]

    run(check)


def test_a_dropped_wrapper_leaves_no_hook_thread_or_descriptor():
    def check():
        def resources():
            return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))

        net = nn.Linear(6, 6, dtype=torch.float64)
        step(brigade.DistributedDataParallel(net))
        net.zero_grad()
        before = resources()
        model = brigade.DistributedDataParallel(net)
        step(model)
        gone = weakref.ref(model)
        del model
        net.zero_grad()
        assert gone() is None
        assert resources() == before
        if dist.get_rank() == 0:
            step(net)

    run(check)
