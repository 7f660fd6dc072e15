"""Where gradients live, and who may see them change."""

import ctypes
import os
import resource
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.oracle import Net, assert_equal_on_all_ranks, assert_next_step_is_right, data
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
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


def through_dlpack(tensor):
    return np.from_dlpack(tensor)


def through_its_address(tensor):
    values = (ctypes.c_double * tensor.numel()).from_address(tensor.data_ptr())
    return np.frombuffer(values).reshape(tensor.shape)


@both_transports
@pytest.mark.parametrize("leave", [through_dlpack, through_its_address])
@pytest.mark.parametrize("when", ["under no_sync", "after step 1", "after step 2", "in a hook"])
def test_a_pointer_that_has_left_goes_on_showing_the_gradient(when, leave, transport):
    def check():
        model = brigade.DistributedDataParallel(Net(), bucket_tensors=4)
        net, views, neighbours = model.module, [], []
        if when == "in a hook":
            hook = net.c.weight.register_post_accumulate_grad_hook(
                lambda p: views.append(leave(p.grad))
            )
            step(model)
            hook.remove()
        elif when == "under no_sync":
            with model.no_sync():
                step(model)
        else:
            for number in range(int(when[-1])):
                step(model, number)
        view = views[0] if views else leave(net.c.weight.grad)
        for number in range(4):
            assert (view == net.c.weight.grad.clone().numpy()).all()
            # Keeping this one makes the bucket move.
            neighbours.append(net.c.bias.grad)
            net.c.bias.grad = None
            model.zero_grad(set_to_none=False)
            model(data(dist.get_rank(), number)).sum().backward()

    run(check, transport)


def mebibytes():
    with open("/proc/self/status") as lines:
        kinds = ("RssAnon", "RssShmem")
        return sum(int(line.split()[1]) for line in lines if line.startswith(kinds)) / 1024


def mebibytes_in_use():
    """How much freed memory malloc keeps varies from run to run."""
    ctypes.CDLL(None).malloc_trim(0)
    return mebibytes()


@both_transports
def test_a_kept_gradient_holds_its_own_pages_and_not_its_bucket(transport):
    def check():
        net = Net()
        net.large = nn.Parameter(torch.zeros(2**21, dtype=torch.float64))  # 16 MiB
        net.small = nn.ParameterList(torch.zeros(2, dtype=torch.float64) for _ in range(12))
        model, kept = brigade.DistributedDataParallel(net), []
        for number in range(-3, 12):
            if number == 0:
                before = mebibytes_in_use()
            model.zero_grad()
            model(data(0), lambda net, _: net.large.sum() + sum(net.small).sum()).backward()
            if number >= 0:
                kept.append(net.small[number].grad)
        assert mebibytes_in_use() - before < 2 * 16
        assert all(gradient.tolist() == [1, 1] for gradient in kept)

    run(check, transport)


def test_a_history_of_gradients_does_not_cost_a_mapping_for_each():
    def mappings():
        with open("/proc/self/maps") as lines:
            return len(lines.readlines())

    def check():
        model = brigade.DistributedDataParallel(Net(), bucket_tensors=1)
        history, before = [], mappings()
        for _ in range(200):
            step(model)
            history.append([p.grad for p in model.parameters()])
        assert mappings() - before < 200
        assert all(map(torch.equal, history[0], history[-1]))

    run(check)


def kept_by_malloc():
    """Of 240 MiB that are used and freed."""
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    libc.malloc_trim(0)
    before = mebibytes()
    blocks = [ctypes.memset(libc.malloc(8 << 20), 1, 8 << 20) for _ in range(30)]
    assert mebibytes() - before > 200
    for block in blocks:
        libc.free(block)
    return mebibytes() - before


def test_a_small_model_does_not_make_malloc_keep_what_a_large_batch_freed():
    def check():
        model = brigade.DistributedDataParallel(Net())
        step(model)
        assert kept_by_malloc() < 70  # glibc's own bound is 64

    run(check)


def test_malloc_keeps_a_large_models_worth_only_while_that_is_wrapped():
    def check():
        model = brigade.DistributedDataParallel(nn.Linear(2**13, 2**13 + 2**11))  # 320 MiB
        assert kept_by_malloc() > 200
        del model
        assert kept_by_malloc() < 70

    ranks.run(check, 1)


def test_small_tensors_that_are_kept_do_not_pin_the_freed_gradients_between_them():
    def check():
        net = Net()
        net.large = nn.Parameter(torch.zeros(2**20, dtype=torch.float64))
        model, kept = brigade.DistributedDataParallel(net), []
        for number in range(200):
            if number == 10:
                before = mebibytes()
            model.zero_grad()
            model(data(0), lambda net, x: net.large[:6] * net.a(x)).sum().backward()
            kept.append(net.a.bias.grad)
            _previous = net.large.grad
        assert mebibytes() - before < 80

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


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_forked_child_keeps_the_gradients_of_the_fork(set_to_none, hooked):
    def check():
        model = brigade.DistributedDataParallel(Net())
        if hooked:
            model.register_comm_hook(None, allreduce_hook)
        step(model)
        step(model)
        before = [p.grad.clone() for p in model.parameters()]
        addresses = [p.grad.data_ptr() for p in model.parameters()]
        wait, go = os.pipe()
        if (child := os.fork()) == 0:
            os.close(go)
            os.read(wait, 1)
            os._exit(not all(map(torch.equal, (p.grad for p in model.parameters()), before)))
        for number in (1, 2):
            model.zero_grad(set_to_none)
            model(data(dist.get_rank(), number)).sum().backward()
        assert_next_step_is_right(model)
        assert [p.grad.data_ptr() for p in model.parameters()] == addresses
        # A gradient that the script keeps moves its bucket to another view of the same pages.
        kept = model.module.a.bias.grad
        step(model, 3)
        assert not torch.equal(kept, model.module.a.bias.grad)
        os.close(go)
        assert os.waitpid(child, 0)[1] == 0

    run(check)


def test_a_backward_that_has_used_up_the_memory_needs_no_fresh_bucket():
    def run_out(_):
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        resource.setrlimit(resource.RLIMIT_AS, (pages * os.sysconf("SC_PAGESIZE") + 2**22, -1))
        raise MemoryError

    def check():
        model = brigade.DistributedDataParallel(Net(512), bucket_cap_mb=100)
        x = data(0, shape=(1, 512))
        for _ in range(2):
            model.zero_grad()
            model(x).sum().backward()
        with model.module.a.weight.register_hook(run_out), pytest.raises(MemoryError):
            model(x).sum().backward()
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
        model.zero_grad()
        model(x * dist.get_rank()).sum().backward()
        assert_equal_on_all_ranks(model.module.a.weight.grad)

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


def test_a_dropped_wrapper_averages_its_last_forward_and_nothing_else():
    def check():
        net = Net()
        loss = brigade.DistributedDataParallel(net)(data(dist.get_rank())).sum()
        if dist.get_rank() == 0:
            step(net)
        net.zero_grad()
        threads = len(os.listdir("/proc/self/task"))
        loss.backward()
        assert_equal_on_all_ranks(net.a.weight.grad)
        assert len(os.listdir("/proc/self/task")) < threads  # though `loss` lives on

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
        dist.barrier()  # or a rank that has ended closes one of the other's sockets
        if dist.get_rank() == 0:
            step(net)

    run(check)
