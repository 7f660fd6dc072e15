"""The wrapper has connections of its own, which follow what a script does to their group."""

import threading
import time
from datetime import timedelta

import pytest
import torch.distributed as dist
from support import ranks
from support.oracle import Net, assert_next_step_is_right, data
from torch.distributed import distributed_c10d as c10d

import brigade

everywhere = pytest.mark.parametrize(
    ("backend", "path"), [("gloo", "shm"), *(("brigade", path) for path in ranks.PATHS)]
)


def step_without_rank_1(model, folder):
    """Returns rank 0's error as text. Rank 1 lives until then."""
    if dist.get_rank() == 1:
        while not (folder / "over").exists():
            time.sleep(0.05)
        return None
    with pytest.raises(brigade.Error) as error:
        model(data(0)).sum().backward()
    (folder / "over").touch()
    return repr(error.value)


@everywhere
def test_a_timeout_that_is_lowered_after_wrapping_counts(backend, path, tmp_path):
    def work():
        model = brigade.DistributedDataParallel(Net())
        assert_next_step_is_right(model)
        c10d._set_pg_timeout(timedelta(seconds=0.5))
        return step_without_rank_1(model, tmp_path)

    error, _ = ranks.run(work, 2, backend=backend, env=ranks.PATHS[path], timeout=20)
    assert error.startswith("TimeoutError") and "within 0.5 s" in error


def test_a_timeout_that_is_raised_after_wrapping_counts_for_that_group_alone(tmp_path):
    def work():
        groups = [dist.new_group() for _ in range(2)]
        patient, hasty = (brigade.DistributedDataParallel(Net(), process_group=g) for g in groups)
        for group in groups:
            c10d._set_pg_timeout(timedelta(seconds=0.5), group)
        c10d._set_pg_timeout(timedelta(seconds=30), groups[0])
        time.sleep(1.5 * dist.get_rank())
        assert_next_step_is_right(patient)
        return step_without_rank_1(hasty, tmp_path)

    assert "within 0.5 s" in ranks.run(work, 2)[0]


@everywhere
def test_an_abort_from_another_thread_ends_a_backward_that_waits(backend, path, tmp_path):
    def work():
        model = brigade.DistributedDataParallel(Net())
        assert_next_step_is_right(model)
        rank, aborter = dist.get_rank(), threading.Timer(0.5, c10d._abort_process_group)
        if rank == 0:
            aborter.start()
        error = step_without_rank_1(model, tmp_path)
        if rank == 0:
            aborter.join()
        return error

    error, _ = ranks.run(work, 2, backend=backend, env=ranks.PATHS[path], timeout=20)
    assert 'group "world" was aborted' in error
