"""A trainer class that needs LOCAL_RANK, and takes the wrapper from the module that defines it."""

import os

import common
import torch
from torch.distributed import init_process_group
from torch.nn.parallel.distributed import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler


class Trainer:
    def __init__(self, model, rows):
        self.local_rank = int(os.environ["LOCAL_RANK"])
        self.loader = DataLoader(rows, 2, sampler=DistributedSampler(rows))
        self.optimizer = torch.optim.AdamW(model.parameters(), 1e-3, (0.9, 0.95))
        self.model = DistributedDataParallel(model, None)

    def train(self, epochs):
        for epoch in range(epochs):
            self.loader.sampler.set_epoch(epoch)
            for tokens in self.loader:
                loss = self.model(tokens)
                self.model.zero_grad(set_to_none=True)
                loss.backward()
                torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
                self.optimizer.step()
                common.tick()


if __name__ == "__main__":
    options = common.parser().parse_args()
    init_process_group(options.backend)
    torch.manual_seed(0)
    trainer = Trainer(common.GPT(options.width), common.text(2 * options.steps))
    trainer.train(epochs=2)
    common.save(options.out, trainer.model, trainer.optimizer)
