"""The models that the benchmarks train, each with a batch."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

# With a small batch, averaging is much of a step. With a large one, computing dominates.
Make = Callable[[bool], tuple[nn.Module, Tensor]]


def resnet50(large: bool) -> tuple[nn.Module, Tensor]:
    from torchvision import models

    return models.resnet50(), torch.randn(4, 3, 224, 224) if large else torch.randn(2, 3, 64, 64)


def transformer(large: bool) -> tuple[nn.Module, Tensor]:
    layers = [nn.TransformerEncoderLayer(768, 12, 3072, 0, norm_first=True) for _ in range(6)]
    return nn.Sequential(*layers), torch.randn(256 if large else 16, 1, 768)


def small(large: bool) -> tuple[nn.Module, Tensor]:
    """150 tensors of 650,000 weights in all, so that the cost of each tensor shows."""
    layers = [nn.TransformerEncoderLayer(64, 4, 256, 0, norm_first=True) for _ in range(12)]
    ends = nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 640)
    return nn.Sequential(ends[0], *layers, *ends[1:]), torch.randn(32, 16 if large else 4, 64)


def mlp(large: bool) -> tuple[nn.Module, Tensor]:
    layers = [layer for _ in range(8) for layer in (nn.Linear(2048, 2048), nn.Tanh())]
    return nn.Sequential(*layers), torch.randn(384 if large else 16, 2048)


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens).logits


def gpt2(large: bool) -> tuple[nn.Module, Tensor]:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
    return Logits(GPT2LMHeadModel(config)), torch.randint(50257, (1, 192 if large else 16))


MODELS: dict[str, Make] = {
    make.__name__: make for make in (resnet50, transformer, mlp, gpt2, small)
}
