"""A model that troubles can be planted in."""

import time

from torch import nn


class Sleepy(nn.Module):
    """Its backward sleeps for as many seconds as its forward is told."""

    def __init__(self, buffers=False):
        super().__init__()
        self.hidden = nn.Linear(8, 8)
        self.norm = nn.BatchNorm1d(8) if buffers else nn.LayerNorm(8)
        self.act = nn.Tanh()
        self.out = nn.Linear(8, 8)

    def forward(self, x, seconds=0):
        x = self.act(self.norm(self.hidden(x)))
        if seconds:
            x.register_hook(lambda _: time.sleep(seconds))
        return self.out(x)
