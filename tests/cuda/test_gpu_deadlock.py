"""On a GPU, autograd's thread waits in a backward's place. A deadlock is found through it."""

import threading
import time

import pytest
import torch
import torch.distributed as dist
from support import gpus, ranks
from torch import nn

import brigade

pytestmark = gpus.MARKS


def step(model, pause=0.0):
    loss = model(torch.ones(2, device="cuda")).sum()
    time.sleep(pause)
    loss.backward()


def test_a_collective_on_the_host_that_one_rank_lacks_is_an_error():
    def work():
        model = brigade.DistributedDataParallel(nn.Linear(2, 2).cuda())
        step(model)
        dist.all_reduce(torch.ones(1)) if dist.get_rank() == 0 else step(model)

    for error in ranks.outcomes(work, 2, device="cuda", timeout=600, deadline=60):
        assert isinstance(error, brigade.TimeoutError) and "a deadlock of ranks 0-1" in str(error)


@pytest.mark.alone
def test_a_slow_thread_that_trains_is_waited_for():
    def work():
        rank = dist.get_rank()
        model = brigade.DistributedDataParallel(nn.Linear(2, 2).cuda())

        def train():
            ranks.take_gpu()
            step(model, 9 * (rank == 0))

        trainer = threading.Thread(target=train)
        trainer.start()
        if rank == 1:
            trainer.join()
        dist.all_reduce(total := torch.ones(1))
        trainer.join()
        return total.item()

    assert ranks.run(work, 2, device="cuda", timeout=600, deadline=60) == [2, 2]
