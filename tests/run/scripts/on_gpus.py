"""A script for "nccl": a card for each local rank, a loss scale, and metrics that are reduced."""

import os

import common
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

options = common.parser().parse_args()
torch.cuda.set_device(gpu := int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
rank = dist.get_rank()

torch.manual_seed(rank)
model = DDP(common.GPT(options.width).cuda(), device_ids=[gpu])
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
scaler = torch.amp.GradScaler()

for step in range(options.steps):
    loss = model(common.text(2, seed=100 * step + rank).pin_memory().cuda(non_blocking=True))
    reduced = dist.all_reduce(mean := loss.detach() / dist.get_world_size(), async_op=True)
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    reduced.wait()
    common.tick()

dist.barrier()
common.save(options.out, model, optimizer, loss=mean)
dist.destroy_process_group()
