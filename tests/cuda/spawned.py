"""Two ranks under mp.spawn. Rank 1 fails while rank 0 waits for it in a collective on its GPU."""

import os
import sys

import torch
import torch.distributed as dist
from support import ranks
from support.oracle import Net, data

import brigade


def train(rank, store):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    ranks.take_gpu()
    dist.init_process_group("brigade", f"file://{store}", world_size=2, rank=rank)
    model = brigade.DistributedDataParallel(Net().cuda())
    for step in range(3):
        loss = model(data(step).cuda()).sum()
        loss.backward()
        if step == 2 and rank == 1:
            raise ZeroDivisionError("the script's own")
        dist.all_reduce(loss.detach())
        loss.item()


if __name__ == "__main__":
    torch.multiprocessing.spawn(train, (sys.argv[1],), nprocs=2)
