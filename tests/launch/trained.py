"""The script that test_clusters.py starts: trained.py FOLDER START.

It trains beside one process that plays every rank, and tries each collective. Each rank writes
what it saw to FOLDER/RANK.json.
"""

import copy
import json
import os
import socket
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import brigade

folder, start = Path(sys.argv[1]), sys.argv[2]


def batch(step, rank):
    return torch.randn(2, 600, generator=torch.manual_seed(10 * step + rank))


def train(model, batch_of):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(3):
        optimizer.zero_grad()
        model(batch_of(step)).square().mean().backward()
        optimizer.step()


def start_lightning():
    from lightning.fabric.plugins.environments import TorchElasticEnvironment
    from lightning.pytorch.accelerators import CPUAccelerator

    strategy = brigade.lightning.BrigadeStrategy(
        accelerator=CPUAccelerator(),
        cluster_environment=TorchElasticEnvironment(),
        parallel_devices=[torch.device("cpu")] * int(os.environ["LOCAL_WORLD_SIZE"]),
    )
    strategy.setup_distributed()


wrap = brigade.DistributedDataParallel
if start == "patch":
    # This group stands in for one on NCCL, which finds its own way and tells Gloo nothing.
    os.environ["GLOO_SOCKET_IFNAME"] = "wire"
    dist.init_process_group("gloo")
    del os.environ["GLOO_SOCKET_IFNAME"]
    brigade.patch()
    wrap = nn.parallel.DistributedDataParallel
elif start == "init_process_group":
    dist.init_process_group("brigade")
elif start == "lightning":
    start_lightning()
else:
    brigade.init()
rank, size = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
alone = nn.Sequential(nn.Linear(600, 900), nn.Tanh(), nn.Linear(900, 3))
model = wrap(copy.deepcopy(alone))
train(model, lambda step: batch(step, rank))
if start == "restart" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    sys.exit(3)
train(alone, lambda step: torch.cat([batch(step, r) for r in range(size)]))
torch.testing.assert_close(list(model.parameters()), list(alone.parameters()))

group = dist.new_group(list(range(size)), backend="brigade")
for count in (3, 700_001):
    rows = [(torch.arange(count) % 13 + r).bfloat16() for r in range(size)]
    dist.all_reduce(total := rows[rank].clone(), group=group)
    assert torch.equal(total, sum(rows))
    dist.reduce_scatter(part := torch.empty_like(total), rows, group=group)
    assert torch.equal(part, rows[rank] * size)
    dist.all_gather(gathered := [torch.empty_like(row) for row in rows], rows[rank], group=group)
    assert all(map(torch.equal, gathered, rows))
    dist.broadcast(sent := rows[rank].clone(), size - 1, group=group)
    assert torch.equal(sent, rows[-1])

mpi = brigade._launch.mpi_world()
seen = {
    "size": size,
    "host": socket.gethostname(),
    "interface": os.environ.get("GLOO_SOCKET_IFNAME"),
    "address": os.environ["MASTER_ADDR"],
    "restarts": int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)),
    "mpi threads": mpi and ("multiple" if mpi.has_all_threads else "serialized"),
}
(folder / f"{rank}.json").write_text(json.dumps(seen))
dist.destroy_process_group()
