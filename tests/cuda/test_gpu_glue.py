"""The parts of the GPU path in Python that can run without a GPU."""

import re
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.oracle import Net, data
from torch.multiprocessing.reductions import StorageWeakRef

import brigade
from brigade import _C, _backend, _torch
from brigade._launch import _choose_gpu


def test_an_earlier_exception_at_a_prompt_does_not_abort_the_groups():
    def rank():
        if dist.get_rank() == 1:
            sys.ps1, sys.last_value = ">>> ", ZeroDivisionError()
            dist.all_reduce(torch.ones(1), async_op=True)
            dist.all_reduce(torch.ones(1), async_op=True)
            return _backend._end_groups()
        threading.Event().wait(0.5)  # so that rank 1's are still pending as it exits
        for _ in range(2):
            dist.all_reduce(total := torch.ones(1))
        return total.item()

    assert ranks.run(rank, 2) == [2, None]


def test_record_stream_on_a_swapped_gradient_comes_to_brigade_and_on_others_to_torch():
    def rank():
        _C.prepare_for_gpus(True)
        model = brigade.DistributedDataParallel(Net())
        model(data(0)).sum().backward()
        stream = torch.Stream(stream_id=0, device_index=0, device_type=1)
        with pytest.raises(RuntimeError, match="a stream of cuda:0 for a gradient on cpu"):
            model.module.a.weight.grad[1:].record_stream(stream)
        with pytest.raises(NotImplementedError, match="'CPU' backend"):
            torch.ones(1).record_stream(stream)

    ranks.run(rank, 1)


def test_a_gradient_whose_storage_is_followed_as_cuda_graph_trees_do_keeps_its_memory():
    def rank():
        from torch._dynamo.backends.common import aot_autograd

        followed = []

        def following(graph, _):
            def run(*inputs):
                outputs = graph(*inputs)
                for output in filter(torch.is_tensor, outputs):
                    followed.append((StorageWeakRef(output.untyped_storage()), output.data_ptr()))
                return outputs

            return run

        layer = torch.nn.Linear(6, 6, bias=False, dtype=torch.float64)
        backend = aot_autograd(fw_compiler=lambda graph, _: graph, bw_compiler=following)
        model = brigade.DistributedDataParallel(torch.compile(layer, backend=backend))
        model(data(dist.get_rank())).sum().backward()
        ((storage, address),) = followed
        assert not storage.expired()
        assert layer.weight.grad.data_ptr() == address
        mean = (data(0).sum(0) + data(1).sum(0)) / 2
        torch.testing.assert_close(layer.weight.grad, mean.expand(6, 6))

    ranks.run(rank, 2)


def both(first, second):
    second(first(data(0))).sum().backward()


def one_of_two(first, second):
    second(data(0))
    first(data(0)).sum().backward()


def through_a_frozen_one(first, second):
    second.requires_grad_(False)
    second(first(data(0))).sum().backward()


def with_a_penalty(first, second):
    second(data(0))
    (first(data(0)).sum() + second.module.a.weight.sum()).backward()


@pytest.mark.parametrize(
    ("script", "follows"),
    [(both, True), (with_a_penalty, True), (one_of_two, False), (through_a_frozen_one, False)],
)
def test_a_model_follows_a_later_one_only_in_a_backward_that_reaches_both(capfd, script, follows):
    def rank():
        script(*(brigade.DistributedDataParallel(Net()) for _ in range(2)))

    ranks.run(rank, 2, env={"BRIGADE_LOG": "debug"})
    told = re.findall(r"wrapped model (\d) follows 1 more", "".join(capfd.readouterr()))
    assert told == (["1"] if follows else [])


@pytest.mark.parametrize(
    ("gpus", "current", "chosen"),
    [(0, None, []), (1, None, []), (8, None, [3]), (8, 0, [3]), (8, 5, []), (2, None, [1])],
)
def test_local_rank_3_takes_its_gpu_unless_the_script_chose(monkeypatch, gpus, current, chosen):
    calls = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: current is not None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    monkeypatch.setattr(_torch, "choose_gpu", calls.append)
    _choose_gpu(3)
    assert calls == chosen
