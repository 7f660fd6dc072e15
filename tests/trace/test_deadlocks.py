"""A certain deadlock is an error long before the timeout, and what only looks like one is not."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support import ranks
from torch import nn

import brigade

pytestmark = pytest.mark.alone

LIMIT = 600  # a timeout that no test lives to see
LATE = 8  # seconds, by which a deadlock would have been found


def one_batch_more():
    model = brigade.DistributedDataParallel(nn.Linear(2, 2))
    model(torch.ones(2)).sum().backward()
    for _ in range(2 + (dist.get_rank() == 0)):
        dist.all_reduce(torch.ones(1, device="cpu"), async_op=True).wait()
    model(torch.ones(2)).sum().backward()


def both_send_first():
    dist.send(torch.ones(1), 1 - dist.get_rank())


def one_wraps_another_model():
    ended = threading.Thread(target=dist.barrier)
    ended.start()
    ended.join()
    dist.barrier() if dist.get_rank() else brigade.DistributedDataParallel(nn.Linear(2, 2))


def crossed(keep_rank_0):
    """The ranks wait in different groups, until rank 0 makes the call that it owes."""

    def work():
        first, second = dist.new_group(), dist.new_group()
        for group in (first, second, None):
            dist.barrier(group)
        if dist.get_rank() == 0:
            keep_rank_0(lambda: dist.barrier(first, async_op=True), lambda: dist.barrier(second))
        else:
            dist.barrier()
            dist.barrier(second)
            dist.barrier(first)

    return work


def beside_a_thread(begin, owed):
    thread = threading.Thread(target=lambda: (dist.barrier(), time.sleep(LATE), owed()))
    thread.start()
    begin().wait()
    thread.join()


def beside_a_callback(begin, owed):
    late = dist.barrier(async_op=True).get_future().then(lambda _: (time.sleep(LATE), owed()))
    begin().wait()
    late.wait()


def with_a_timeout(begin, owed):
    dist.barrier()
    work = begin()
    with pytest.raises(brigade.TimeoutError, match="still under way"):
        work.wait(timedelta(seconds=LATE))
    owed()
    work.wait()


def without_waiting(begin, owed):
    dist.barrier()
    work = begin()
    time.sleep(LATE)
    owed()
    work.wait()


def behind_a_slow_rank():
    """Ranks 0 and 1 each lack the other in some operation, but rank 0 waits only for rank 2."""
    first, second, pair = dist.new_group([0, 1]), dist.new_group([0, 1]), dist.new_group([0, 2])
    if dist.get_rank() == 2:
        time.sleep(LATE)
        dist.barrier(pair)
    elif dist.get_rank() == 1:
        dist.barrier(second)
        dist.barrier(first)
    else:
        work = dist.barrier(first, async_op=True)
        dist.barrier(pair)
        dist.barrier(second)
        work.wait()


DEADLOCKS = {
    "one batch more": (one_batch_more, 2, "shm"),
    "one batch more, on hosts": (one_batch_more, 3, "hosts"),
    "both send first": (both_send_first, 2, "gloo"),
    "one wraps another model": (one_wraps_another_model, 2, "shm"),
}
HEALTHY = {
    **{
        way.__name__: (crossed(way), 2, "shm")
        for way in (beside_a_thread, beside_a_callback, with_a_timeout, without_waiting)
    },
    "behind a slow rank": (behind_a_slow_rank, 3, "shm"),
}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """They mostly sleep, so they run side by side: each one's outcomes and folder."""
    started = {}
    with ThreadPoolExecutor(len(DEADLOCKS | HEALTHY)) as pool:
        for name, (work, size, path) in (HEALTHY | DEADLOCKS).items():
            folder = tmp_path_factory.mktemp("job")
            env = {**ranks.PATHS[path], "BRIGADE_TRACE_DIR": str(folder)}
            job = pool.submit(ranks.outcomes, work, size, env=env, timeout=LIMIT, deadline=60)
            started[name] = job, folder
    return started


@pytest.mark.parametrize("name", DEADLOCKS)
def test_a_deadlock_is_an_error_on_every_rank(jobs, name):
    job, folder = jobs[name]
    for error in job.result():
        assert isinstance(error, brigade.TimeoutError | brigade.PeerError), error
        assert "This is a deadlock of ranks 0-" in str(error)
    assert len(list(folder.glob("*/rank-*.jsonl"))) == len(job.result())


@pytest.mark.parametrize("name", HEALTHY)
def test_ranks_that_can_still_go_on_are_left_alone(jobs, name):
    job, folder = jobs[name]
    assert set(job.result()) == {None}
    assert not any('"occasion"' in dump.read_text() for dump in folder.glob("*/rank-*.jsonl"))
