"""A wait in a collective is not taken for work, whichever backend carries it."""

import gc
import time

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.troubles import Sleepy

import brigade

pytestmark = pytest.mark.alone

WAITS = {
    "gloo": [lambda: dist.all_reduce(torch.ones(1)), dist.monitored_barrier],
    "brigade": [lambda: dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()],
}


@pytest.mark.parametrize("backend", WAITS)
def test_a_collective_before_backward_does_not_hide_a_straggler(backend):
    def work():
        untouched, found = vars(dist.Work)["wait"], []
        for wait in WAITS[backend]:
            model = brigade.DistributedDataParallel(Sleepy())
            for _ in range(7):
                time.sleep(0.06 * dist.get_rank())
                wait()
                time.sleep(0.02 * (dist.get_rank() == 0))
                model(torch.ones(4, 8)).sum().backward()
            found.append(model.timings().slowest_rank)
        del model
        gc.collect()
        dist.barrier()
        return set(found), vars(dist.Work)["wait"] is untouched

    assert ranks.run(work, 2, backend=backend) == [({1}, True)] * 2
