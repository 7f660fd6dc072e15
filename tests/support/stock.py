"""The other oracle for the wrapper: the same script on torch's own."""

import torch
import torch.distributed as dist
from support import ranks
from support.oracle import data
from torch import nn
from torch.nn.parallel import DistributedDataParallel as Stock

import brigade


def normed():
    """Its weights and buffers differ between ranks until it is wrapped."""
    torch.manual_seed(dist.get_rank())
    net = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 16))
    net[1].running_mean.normal_()
    return net.double()


def train(model, steps=4, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.1)
    for step in range(steps):
        optimizer.zero_grad()
        model(data(dist.get_rank(), step)).square().mean().backward()
        optimizer.step()
    return model


def evaluated(model):
    with torch.no_grad():
        return model.eval()(data(9)), dict(model.state_dict())


def compare(scenario, size=2, backend="gloo", **tolerance):
    """`scenario(wrap)` must return the same on both wrappers."""

    def check():
        ours = scenario(brigade.DistributedDataParallel)
        torch.testing.assert_close(ours, scenario(Stock), **tolerance)

    ranks.run(check, size, backend=backend)
