"""The script that test_launch.py starts. Each rank writes what it saw to FOLDER/RANK.json."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import brigade
from brigade._launch import mpi_world

folder, mode = Path(sys.argv[1]), sys.argv[2]


def total():
    dist.all_reduce(tensor := torch.tensor([dist.get_rank() + 1]))
    return tensor.item()


brigade.init()
rank = dist.get_rank()
if mode == "fail":
    if rank == 1:
        raise KeyError("rank 1 fails")
    # A wait that nothing but mpirun ends.
    dist.distributed_c10d._get_default_store().wait(["never"])
if mode == "restart" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    total()
    sys.exit(3)

totals = [total()]
dist.destroy_process_group()
brigade.init()
totals.append(total())
names = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR"]
seen = {"totals": totals, "mpi": mpi_world() is not None, "env": [os.environ[n] for n in names]}
(folder / f"{rank}.json").write_text(json.dumps(seen))

# Left for the exit to finish.
dist.all_reduce(torch.ones(1_000_000), async_op=True).get_future().then(lambda _: print("ended"))
