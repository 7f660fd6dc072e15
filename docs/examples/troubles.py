"""Trains a small network with one trouble planted in it. docs/troubles.md walks through them.

Example:
  brigade run -n 2 docs/examples/troubles.py bad-batch --out runs/a
"""

import argparse
import time

import torch
import torch.distributed as dist
from torch import Tensor, nn

import brigade

TROUBLES = "none", "slow-loader", "slow-backward", "bad-batch", "nan", "learning-rate"
STEPS = 120


class Root(nn.Module):
    """Sound for as long as the inputs stay above -10."""

    def forward(self, x: Tensor) -> Tensor:
        return (x + 10).sqrt() - 10**0.5


def train(trouble: str, out: str) -> None:
    rank = dist.get_rank()
    torch.manual_seed(0)
    teacher = nn.Linear(32, 4).requires_grad_(False)
    module = nn.Sequential()
    layers = {"root": Root(), "fc": nn.Linear(32, 64), "act": nn.GELU(), "head": nn.Linear(64, 4)}
    for name, layer in layers.items():
        module.add_module(name, layer)
    if trouble == "slow-backward" and rank == 1:
        layers["act"].register_full_backward_hook(lambda *_: time.sleep(0.02))
    torch.manual_seed(1 + rank)

    model = brigade.DistributedDataParallel(module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    watch = "grad", "delta", "activation"
    with brigade.Monitor(model, optimizer, out=out, watch=watch, on_nonfinite="skip") as monitor:
        for step in range(1, STEPS + 1):
            time.sleep(0.05 if trouble == "slow-loader" and rank == 0 else 0.03)  # loading
            inputs = torch.randn(64, 32)
            targets = teacher(inputs) + 0.1 * torch.randn(64, 4)
            if step == 60 and rank == 1 and trouble == "bad-batch":
                targets *= 1000
            if step == 60 and rank == 1 and trouble == "nan":
                inputs[0, 0] = -99
            if step == 60 and trouble == "learning-rate":
                optimizer.param_groups[0]["lr"] = 1.0

            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(inputs), targets)
            loss.backward()
            optimizer.step()
            monitor.log(loss=loss, lr=optimizer.param_groups[0]["lr"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("trouble", choices=TROUBLES)
    parser.add_argument("--out", default="runs/troubles", help="default: %(default)s")
    arguments = parser.parse_args()
    brigade.init()
    train(arguments.trouble, arguments.out)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
