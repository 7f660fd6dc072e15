"""Takes its ranks from a launcher or spawns them itself, and loads data in worker processes."""

import os

import common
import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def work(rank, size, options):
    dist.init_process_group(options.backend, options.dist_url, world_size=size, rank=rank)
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(common.convnet(options.width))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    rows = common.images(4 * size * options.steps)
    sampler = torch.utils.data.DistributedSampler(rows)
    context = "fork" if options.workers else None
    loader = torch.utils.data.DataLoader(
        rows, 8, sampler=sampler, num_workers=options.workers, multiprocessing_context=context
    )

    for epoch in range(2):
        sampler.set_epoch(epoch)
        model.train()
        for pixels, labels in loader:
            loss = torch.nn.functional.cross_entropy(model(pixels), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            common.tick()
        model.eval()
        with torch.no_grad():
            pixels, labels = rows[rank::size]
            losses = torch.nn.functional.cross_entropy(model(pixels), labels)
        dist.all_reduce(losses)
        schedule.step()
    common.save(options.out, model, optimizer, validation=losses)


if __name__ == "__main__":
    parser = common.parser()
    parser.add_argument("--spawn", type=int)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--dist-url", default="env://")
    options = parser.parse_args()
    if options.spawn:
        mp.spawn(work, (options.spawn, options), options.spawn)
    else:
        work(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), options)
