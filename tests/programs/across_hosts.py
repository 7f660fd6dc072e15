"""The script that test_hosts.py starts. Each rank writes what it saw to FOLDER/RANK.json."""

import copy
import json
import os
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import brigade

folder, cut = Path(sys.argv[1]), sys.argv[2] == "cut"
brigade.init()
rank, size = dist.get_rank(), dist.get_world_size()


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(600, 900), nn.LayerNorm(900), nn.Tanh(), nn.Linear(900, 3))


def batch(step, of):
    return torch.randn(2, 600, generator=torch.manual_seed(10 * step + of))


def descend(model, inputs, optimizer=None):
    model(inputs).square().mean().backward()
    if optimizer is None:
        nn.utils.clip_grad_norm_(model.parameters(), 5)
    (optimizer or torch.optim.SGD(model.parameters(), 1e-3)).step()
    model.zero_grad()


def train(**options):
    """How far six steps end from one process's, as a share of how far they went."""
    wrapper = brigade.DistributedDataParallel(network(seed=rank), **options)
    start = network(seed=0).double()
    alone = copy.deepcopy(start)
    optimizer = brigade.optim.SGD(wrapper.parameters(), 1e-3, max_grad_norm=5)
    for step in range(6):
        descend(wrapper, batch(step, rank), optimizer)
        descend(alone, torch.cat([batch(step, r) for r in range(size)]).double())
    ours, theirs, first = (
        nn.utils.parameters_to_vector(m.parameters()).double() for m in (wrapper, alone, start)
    )
    return {
        "error": ((ours - theirs).norm() / (theirs - first).norm()).item(),
        "sum": ours.sum().item(),
    }


def cut_the_link():
    group = dist.new_group(timeout=timedelta(seconds=8))
    wrapper = brigade.DistributedDataParallel(network(seed=0), process_group=group)
    descend(wrapper, batch(0, rank))
    (folder / f"{rank}.ready").touch()
    await_files("*.ready", size)
    if rank == 0:
        subprocess.run(["ip", "link", "set", "wire", "down"], check=True)
        (folder / "cut").touch()
    await_files("cut", 1)
    try:
        descend(wrapper, batch(1, rank))
    except brigade.Error as error:
        return str(error)


def await_files(pattern, count):
    deadline = time.monotonic() + 100
    while len(list(folder.glob(pattern))) < count:
        assert time.monotonic() < deadline, pattern
        time.sleep(0.05)


seen = {"auto": train(bucket_cap_mb="auto"), "bf16": train(bucket_cap_mb=1, wire_dtype="bf16")}
if cut:
    seen["cut"] = cut_the_link()
(folder / f"{rank}.part").write_text(json.dumps(seen))
(folder / f"{rank}.part").rename(folder / f"{rank}.json")
if cut:
    await_files("*.json", size)
    if rank == 0:  # so that the launcher can end the job
        subprocess.run(["ip", "link", "set", "wire", "up"], check=True)
    os._exit(0)
