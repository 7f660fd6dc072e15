"""The simulated GPUs themselves, under torch: stock is right on them, and a mistake is reported."""

import ctypes
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from support import gpus, ranks, simulation
from support.gpus import GPU, batch, delay, on_gpus
from support.oracle import data
from torch import nn
from torch.nn.parallel import DistributedDataParallel as StockDDP

pytestmark = [pytest.mark.gpu, simulation.only_simulated]


def network(norm):
    torch.manual_seed(0)
    layers = nn.Conv1d(2, 4, 3), norm(4), nn.GELU(), nn.Flatten(), nn.Linear(16, 300)
    return nn.Sequential(*layers, nn.LayerNorm(300), nn.Linear(300, 600), nn.RMSNorm(600)).double()


def train(model, inputs):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(4):
        optimizer.zero_grad()
        model(inputs(step)).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("size", [1, 3])
def test_stock_ddp_on_nccl_reaches_the_weights_of_one_process_on_a_cpu(size):
    def rank():
        module = network(nn.SyncBatchNorm).to(GPU)
        train(StockDDP(module), lambda step: batch(step, dist.get_rank(), shape=(3, 2, 6)))
        return {name: tensor.cpu() for name, tensor in module.state_dict().items()}

    alone = network(nn.BatchNorm1d)
    train(alone, lambda step: torch.cat([data(step, r, shape=(3, 2, 6)) for r in range(size)]))
    for weights in on_gpus(rank, size, backend="nccl"):
        torch.testing.assert_close(weights, alone.state_dict(), rtol=0, atol=1e-12)


def reports_of(function, size=1, **options):
    ranks.outcomes(function, size, backend="nccl", device=GPU, **options)
    return simulation.take_reports()


@pytest.mark.parametrize("waits", [False, True])
def test_a_missing_wait_is_a_race_between_two_named_operators(waits):
    def rank():
        x, side = torch.ones(3, device=GPU).exp(), torch.cuda.Stream()
        waits and side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.sin()

    found = reports_of(rank)
    assert not found if waits else "race" in found and "sin" in found and "what aten::exp" in found


@pytest.mark.parametrize("records", [False, True])
def test_memory_that_is_used_again_too_early_is_corrupted_and_reported(records):
    def rank():
        x, side = torch.ones(3, device=GPU), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            delay(4)
            read = x.neg()
        records and x.record_stream(side)
        del x
        torch.full((3,), 7.0, device=GPU)
        torch.cuda.synchronize()
        return read.tolist()

    assert on_gpus(rank, 1) == [[-1 if records else -7] * 3]
    assert ("what aten::neg" in simulation.take_reports()) != records


def test_two_streams_may_write_two_columns_of_one_matrix():
    def rank():
        matrix, side = torch.zeros(5, 2, device=GPU), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            matrix[:, 0].add_(1)
        matrix[:, 1].add_(2)
        torch.cuda.synchronize()
        return matrix.tolist()

    assert on_gpus(rank, 1) == [[[1, 2]] * 5]


def test_work_on_a_tensor_that_has_been_freed_is_reported():
    def rank():
        address = torch.ones(3, device=GPU).data_ptr()
        ctypes.CDLL(None).cudaMemset(ctypes.c_void_p(address), 0, ctypes.c_size_t(4))

    assert "writes memory that torch's allocator has freed" in reports_of(rank)


def test_the_host_crashes_if_it_reads_a_gpus_memory():
    def rank():
        x = torch.ones(3, device=GPU).cos()
        return ctypes.c_float.from_address(x.data_ptr()).value

    assert "reads or writes memory of GPU 0 that aten::cos" in reports_of(rank)


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("size", [2, 3])
def test_communicators_that_wait_for_each_other_in_a_circle_are_named(size, async_op):
    """Each rank shares a group with each neighbour, and calls the one on its right first."""

    def rank():
        pairs = [sorted({left, (left + 1) % size}) for left in range(size)]
        groups, number = [dist.new_group(pair) for pair in pairs], dist.get_rank()
        for pair, group in zip(pairs, groups, strict=True):
            number in pair and dist.all_reduce(torch.ones(1, device=GPU), group=group)
        for group in groups[number], groups[number - 1]:
            dist.all_reduce(torch.ones(1, device=GPU), group=group, async_op=async_op)
        torch.cuda.synchronize()

    first = reports_of(rank, size, deadline=30).splitlines()[0]
    assert "deadlock" in first and first.count("queued behind ncclAllReduce") == size


def test_collectives_that_differ_between_ranks_are_named():
    def rank():
        dist.all_reduce(torch.ones(1 + dist.get_rank(), device=GPU))
        torch.cuda.synchronize()

    found = reports_of(rank, 2)
    assert "ncclAllReduce of 4 bytes" in found and "ncclAllReduce of 8 bytes" in found


@gpus.needs(3)
def test_a_process_sees_the_cards_that_it_is_shown():
    def rank():
        return [torch.cuda.get_device_properties(gpu).pci_bus_id for gpu in range(2)]

    assert ranks.run(rank, 1, backend=None, env={"CUDA_VISIBLE_DEVICES": "2,0"}) == [[3, 1]]


def simulate(*words):
    return subprocess.run([simulation.SCRIPT, *words], capture_output=True, text=True, timeout=100)


def test_the_command_fails_after_a_report_even_from_a_child_that_ends_well():
    race = """import torch
x = torch.ones(3, device="cuda")
with torch.cuda.stream(torch.cuda.Stream()):
    x.add_(1)
print(torch.cuda.device_count())"""
    run = simulate("5", "sh", "-c", '"$0" -c "$1"; true', sys.executable, race)
    assert (run.returncode, run.stdout) == (1, "5\n")
    assert "the run has failed" in run.stderr and "aten::add_" in run.stderr


@pytest.mark.parametrize(
    ("words", "status"),
    [(["1", "true"], 0), (["2", "sh", "-c", "exit 7"], 7), (["0", "true"], 2), (["2"], 2)],
)
def test_the_command_passes_a_status_on_and_refuses_bad_arguments(words, status):
    assert simulate(*words).returncode == status
