"""TorchScript's functions, from where they stay. torch 2.16 no longer has them in `torch.jit`."""

from torch.jit._script import script
from torch.jit._serialization import load, save
from torch.jit._trace import trace

__all__ = ["load", "save", "script", "trace"]
