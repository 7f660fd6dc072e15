"""Subclasses the wrapper, keeps an average of the weights, and averages BatchNorm's statistics."""

import contextlib
import copy
import os

import common
import torch
from torch.nn.parallel import DistributedDataParallel as NativeDDP


class Transparent(NativeDDP):
    def __init__(self, module, name):
        super().__init__(module, broadcast_buffers=False)
        self.name = name


def unwrap(model):
    return model.module if isinstance(model, NativeDDP) else model


def main():
    options = common.parser().parse_args()
    size = int(os.environ.get("WORLD_SIZE", 1))
    torch.distributed.init_process_group(backend=options.backend, init_method="env://")
    torch.manual_seed(0)
    model = common.convnet(options.width).to(memory_format=torch.channels_last)
    average = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=1e-4, nesterov=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
    model = Transparent(model, "convnet")
    rows = common.images(16 * size * options.steps)
    loader = torch.utils.data.DataLoader(rows, 8, sampler=torch.utils.data.DistributedSampler(rows))

    for index, (pixels, labels) in enumerate(loader):
        with contextlib.nullcontext() if index % 2 else model.no_sync():
            loss = torch.nn.functional.cross_entropy(model(pixels), labels, label_smoothing=0.1)
            loss.backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            for old, new in zip(average.parameters(), unwrap(model).parameters(), strict=True):
                old.detach().lerp_(new.detach(), 0.1)
            torch.distributed.all_reduce(loss.detach().clone())
            common.tick()

    for name, buffer in unwrap(model).named_buffers():
        if "running" in name:
            torch.distributed.all_reduce(buffer)
            buffer /= size
    common.save(options.out, model, optimizer, **average.state_dict())


if __name__ == "__main__":
    main()
