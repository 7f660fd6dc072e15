"""The parts of the GPU path in Python that can run without a GPU."""

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.oracle import Net, data

import brigade
from brigade._launch import _choose_gpu


def activity(model):
    """What the reducer is told, which shows nowhere else without a GPU."""
    found = model.reducer._gpu_activity()
    return found and (found.collectives, found.reducers)


def test_the_reducer_learns_of_collectives_and_other_armed_models():
    def rank():
        first, second = (brigade.DistributedDataParallel(Net()) for _ in range(2))
        subgroup = dist.new_group([0, 1])
        count, _ = activity(first)
        first(data(0)).sum().backward()
        assert activity(first) == (count, False)

        dist.all_reduce(torch.ones(1), group=subgroup)
        loss = second(data(0)).sum()
        assert activity(first) == (count + 1, True)
        loss.backward()
        assert activity(first) == (count + 1, False)

        static = brigade.DistributedDataParallel(Net(), static_graph=True)
        static(data(0)).sum().backward()
        assert activity(static) is None

    ranks.run(rank, 2)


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
    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    _choose_gpu(3)
    assert calls == chosen
