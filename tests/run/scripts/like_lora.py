"""Trains small adapters on a frozen model, with checkpointing and a side group for the host."""

from datetime import timedelta

import common
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.a = nn.Linear(base.in_features, 8, bias=False)
        self.b = nn.Linear(8, base.out_features, bias=False)
        self.spare = nn.Parameter(torch.ones(1))
        nn.init.zeros_(self.b.weight)

    def forward(self, x):
        return self.base(x) + checkpoint(lambda x: self.b(self.a(x)), x, use_reentrant=False)


options = common.parser().parse_args()
dist.init_process_group(options.backend, timeout=timedelta(minutes=5))
hosts = dist.new_group(backend="gloo")
seed = [1234 + dist.get_rank()]
dist.broadcast_object_list(seed, group=hosts)
torch.manual_seed(seed[0])

model = common.GPT(options.width).requires_grad_(False)
for block in model.blocks:
    block.attend, block.up = Adapted(block.attend), Adapted(block.up)
model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True, bucket_cap_mb=10)
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer)

for step in range(options.steps):
    model(common.text(4, seed=10 * step + dist.get_rank())).backward()
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
    common.tick()

dist.monitored_barrier(hosts)
common.save(options.out, model, optimizer)
dist.destroy_process_group()
