"""The options, models and results that these scripts share.

Each script is written for torchrun and stock DDP, in the manner of a well-known one, and none of
them knows of brigade.
"""

import argparse
import itertools
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

VOCABULARY, LENGTH, CLASSES = 64, 16, 10
_ticks = []


def parser():
    options = argparse.ArgumentParser()
    options.add_argument("--out", required=True)
    options.add_argument("--steps", type=int, default=6)
    options.add_argument("--width", type=int, default=16)
    options.add_argument("--backend", default="gloo")
    return options


def tick():
    """A step has ended."""
    _ticks.append(time.perf_counter())


def save(path, wrapper, optimizer, **others):
    """The weights, and what trained them. Of several ranks, only the first writes."""
    if dist.get_rank() == 0:
        result = {
            "weights": {**wrapper.state_dict(), **others},
            "wrapper": [kind.__module__ for kind in type(wrapper).__mro__],
            "optimizer": type(optimizer).__module__,
            "backend": str(dist.get_backend()),
            "device": next(wrapper.parameters()).device.type,
            "ranks": dist.get_world_size(),
            "step": statistics.median(b - a for a, b in itertools.pairwise(_ticks)),
        }
        torch.save(result, path)


def text(rows, seed=0):
    return torch.randint(VOCABULARY, (rows, LENGTH + 1), generator=torch.manual_seed(seed))


def images(rows):
    generator = torch.Generator().manual_seed(0)
    pixels = torch.randn(rows, 3, 8, 8, generator=generator)
    return torch.utils.data.TensorDataset(
        pixels, torch.randint(CLASSES, (rows,), generator=generator)
    )


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        # A key's bias has no true gradient, and Adam would step by the sign of its rounding error.
        self.attend = nn.Linear(width, 3 * width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.register_buffer("mask", torch.ones(LENGTH, LENGTH).tril().bool())

    def forward(self, x):
        parts = self.attend(self.norms[0](x)).chunk(3, -1)
        x = x + functional.scaled_dot_product_attention(*parts, self.mask)
        return x + self.down(functional.gelu(self.up(self.norms[1](x))))


class GPT(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(4)))
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.embed.weight = self.head.weight

    def forward(self, tokens):
        logits = self.head(self.blocks(self.embed(tokens[:, :-1])))
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def convnet(width):
    def stage(inputs):
        convolution = nn.Conv2d(inputs, width, 3, stride=2, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(width), nn.GELU())

    return nn.Sequential(
        stage(3), stage(width), stage(width), nn.Flatten(), nn.Linear(width, CLASSES)
    )
