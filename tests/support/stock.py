"""The other oracle for the wrapper: the same script on torch's own."""

import runpy
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from support import ranks
from support.oracle import data
from torch import nn
from torch.nn.parallel import DistributedDataParallel as Stock

import brigade

SCRIPTS = Path(__file__).parents[1] / "run/scripts"


def on_stock(script, out, backend="gloo", size=2):
    """What one of those scripts saves, when it runs as it is."""

    def be_rank():
        sys.path.insert(0, str(SCRIPTS))
        sys.argv = [script, "--out", str(out), "--backend", backend]
        if script == "like_imagenet":
            # Up to Python 3.11, a child hangs if it is forked as a thread of Gloo asks for the GIL.
            sys.argv += ["--workers", "0"]
        names = runpy.run_path(str(SCRIPTS / f"{script}.py"), run_name="__main__")
        # The wrapper must never be freed. After destroy_process_group(), torch's reducer would end
        # Gloo's threads while it holds the GIL, which one of them may still need: a deadlock.
        vars(sys.modules["__main__"]).update(names)

    ranks.run_as_under_torchrun(be_rank, size=size)
    result = torch.load(out, map_location="cpu")
    assert result["backend"] == backend and "brigade" not in result["wrapper"]
    return result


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
