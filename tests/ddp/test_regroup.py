"""The ranks that are left make their groups again, and train on with what they had."""

import copy
import csv
import json
import os
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.oracle import assert_equal_on_all_ranks, data
from torch import nn

import brigade
from brigade._group import backend_of
from brigade._regroup import regroup

STEPS, FATAL_STEP = 9, 6
paths = pytest.mark.parametrize(
    "path", [pytest.param("shm", marks=pytest.mark.any_device), "hosts", "gloo"]
)


class Model(nn.Module):
    """Its first layer is large enough for the optimizer to cut its state among the ranks."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.register_buffer("calls", torch.zeros(()))
        self.late = nn.Linear(400, 1, dtype=torch.float64)
        self.early = nn.Linear(6, 400, dtype=torch.float64)

    def forward(self, x):
        self.calls += 1
        return self.late(self.early(x).tanh())


def train_step(model, optimizer, step, rank=0, size=1):
    """The step's batch is the same whatever the number of ranks."""
    optimizer.zero_grad()
    model(data(step, shape=(6, 6)).chunk(size)[rank]).square().mean().backward()
    optimizer.step()


def assert_has_one_process_weights(module):
    alone = Model()
    optimizer = torch.optim.AdamW(alone.parameters(), lr=0.01)
    for step in range(1, STEPS + 1):
        train_step(alone, optimizer, step)
    for ours, theirs in zip(module.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-9)
        assert_equal_on_all_ranks(ours)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def column(file, name):
    with open(file, newline="") as lines:
        return [row[name] for row in csv.DictReader(lines)]


def threads_named(name):
    return sum(path.read_text().strip() == name for path in Path("/proc/self/task").glob("*/comm"))


@paths
@pytest.mark.parametrize("victim", [0, 1, 2])
def test_two_ranks_of_three_train_on_to_one_process_weights(path, victim, tmp_path):
    def work():
        world, first_rank = dist.group.WORLD, dist.get_rank()
        backend_of(world).group.expect_restores()
        model = brigade.DistributedDataParallel(Model(), bucket_cap_mb="auto")
        optimizer = brigade.optim.AdamW(model.parameters(), lr=0.01)
        monitor = brigade.Monitor(model, optimizer, out=tmp_path, watch=("grad", "exp_avg"))
        on_gpu = model.module.calls.is_cuda
        for step in range(1, FATAL_STEP):
            train_step(model, optimizer, step, first_rank, 3)
        plan = model.plan()
        # A GPU's share of the state dies with its rank. On the host it stays in shared memory.
        snapshot = copy.deepcopy((model.state_dict(), optimizer.state_dict())) if on_gpu else None
        monitor.flush()
        dist.barrier()
        if first_rank == victim:
            model.module.early.weight.register_hook(die)
        with pytest.raises(brigade.PeerError):
            train_step(model, optimizer, FATAL_STEP, first_rank, 3)

        regroup({0, 1, 2} - {victim})
        assert dist.group.WORLD is world
        assert (dist.get_rank(), dist.get_world_size()) == (first_rank - (first_rank > victim), 2)
        assert model.plan() == plan
        if snapshot:
            model.load_state_dict(snapshot[0])
            optimizer.load_state_dict(snapshot[1])
        model.module.calls.fill_(100 * dist.get_rank())
        for step in range(FATAL_STEP, STEPS + 1):
            train_step(model, optimizer, step, dist.get_rank(), 2)
        assert_has_one_process_weights(model.module)
        assert model.module.calls == STEPS + 1 - FATAL_STEP  # the new rank 0's buffer
        norms = {(r.name, r.kind): r.norm for r in monitor.latest()}
        exp_avg = optimizer.state[model.module.early.weight]["exp_avg"]
        assert norms["early.weight", "exp_avg"] == pytest.approx(exp_avg.norm().item())
        monitor.close()

    results = ranks.outcomes(work, 3, env=ranks.PATHS[path])
    assert results.pop(victim) == ranks.Died(-signal.SIGKILL)
    for result in filter(None, results):
        raise result
    assert sorted(set(map(int, column(tmp_path / "stats.csv", "step")))) == [*range(1, STEPS + 1)]


@paths
def test_a_rank_leaves_on_request_and_each_group_keeps_its_other_members(path, tmp_path):
    def work():
        first_rank = dist.get_rank()
        ends, others = dist.new_group([0, 3]), dist.new_group([1, 2, 3])
        model = brigade.DistributedDataParallel(Model())
        twin = copy.deepcopy(model)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        regroup(range(4))
        if first_rank == 1:
            return
        for survivors, steps in ([0, 2, 3], range(1, 5)), ([0, 1, 2], range(5, STEPS + 1)):
            regroup(survivors)
            for step in steps:
                train_step(model, optimizer, step, dist.get_rank(), 3)
        assert_has_one_process_weights(model.module)
        twin.module.calls.fill_(dist.get_rank())
        with torch.no_grad():
            twin(data(0))
        assert twin.module.calls == 1
        for group, members, first_ranks in (ends, [0, 2], {0, 3}), (others, [1, 2], {2, 3}):
            if first_rank in first_ranks:
                assert dist.get_process_group_ranks(group) == members
                dist.all_reduce(total := torch.tensor(first_rank), group=group)
                assert total == sum(first_ranks)
        dist.broadcast(last := torch.tensor(first_rank), 2, dist.new_group())
        assert last == 3
        assert threads_named("brigade-watch") == 1

    ranks.run(work, 4, env=ranks.PATHS[path] | {"BRIGADE_TRACE_DIR": str(tmp_path)})
    dumps = [file.read_text().splitlines() for file in tmp_path.rglob("rank-*.jsonl")]
    assert {json.loads(lines[1])["state"]["fate"] for lines in dumps} == {"left"}


def test_a_regroup_that_cannot_work_is_refused_and_changes_nothing():
    def work():
        for survivors in [1 - dist.get_rank()], [0, 1, 2]:
            with pytest.raises(brigade.UsageError, match="must be ranks of the job, and include"):
                regroup(survivors)
        dist.new_group(backend="gloo")
        with pytest.raises(brigade.UsageError, match="all its groups are on brigade's backend"):
            regroup([0, 1])
        dist.barrier()

    ranks.run(work, 2)


@pytest.mark.parametrize("path", ["shm", "hosts"])
def test_a_job_has_one_helper_for_shared_memory_and_one_way_to_abort(path):
    def work():
        model = brigade.DistributedDataParallel(Model())
        optimizer = brigade.optim.AdamW(model.parameters())
        train_step(model, optimizer, 1, dist.get_rank(), 3)
        dist.barrier(dist.new_group())
        assert threads_named("brigade-shm") == 1
        model.broadcast_buffers = False
        model(data(0)).sum().backward()
        dist.barrier()
        backend_of(dist.group.WORLD).group.abort()
        for call in optimizer.step, dist.barrier, lambda: model(data(0)).sum().backward():
            with pytest.raises(brigade.Error, match='group "world" was aborted'):
                call()

    ranks.run(work, 3, env=ranks.PATHS[path])
