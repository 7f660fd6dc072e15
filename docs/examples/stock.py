"""An ordinary script for torchrun and stock DDP. It knows nothing of brigade.

brigade run -n 2 --monitor runs/first docs/examples/stock.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())  # each rank draws its own data

model = DistributedDataParallel(nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 1)))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

for step in range(1, 301):
    inputs = torch.randn(64, 16)
    loss = nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 100 == 0 and dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.2f}")

dist.destroy_process_group()
