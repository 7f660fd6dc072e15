"""Flat code that looks for RANK, accumulates by the wrapper's flag, and evaluates on one rank."""

import math
import os

import common
import torch
from torch.distributed import destroy_process_group, init_process_group
from torch.nn.parallel import DistributedDataParallel as DDP

options = common.parser().parse_args()
distributed = int(os.environ.get("RANK", -1)) != -1
rank, pieces = 0, 4
if distributed:
    init_process_group(backend=options.backend)
    rank = int(os.environ["RANK"])
    pieces //= int(os.environ["WORLD_SIZE"])

torch.manual_seed(rank)
model = bare = common.GPT(options.width)
matrices = [p for p in model.parameters() if p.dim() > 1]
vectors = [p for p in model.parameters() if p.dim() == 1]
optimizer = torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}])
scaler = torch.amp.GradScaler("cpu")
if distributed:
    model = DDP(model)

for step in range(options.steps):
    for group in optimizer.param_groups:
        group["lr"] = 1e-3 * (1 + math.cos(math.pi * step / options.steps))
    if step % 4 == 0 and rank == 0:
        with torch.no_grad():
            print("loss", bare(common.text(2)).item())
    for piece in range(pieces):
        if distributed:
            model.require_backward_grad_sync = piece == pieces - 1
        loss = model(common.text(2, seed=100 * step + 10 * piece + rank)) / pieces
        scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad(set_to_none=True)
    common.tick()

if distributed:
    common.save(options.out, model, optimizer)
    destroy_process_group()
