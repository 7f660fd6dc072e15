"""Records the shipped profiles. It needs torchvision and transformers, and downloads nothing.

    python bench/profiles/record.py

Times are the CPU time of the one thread that runs backward, which other load does not stretch.
"""

import time
from collections.abc import Callable
from pathlib import Path

import torch
import torchvision
import transformers
from torch import Tensor, nn

from brigade._profile import profile_text

Recipe = tuple[nn.Module, Callable[[], Tensor]]


def resnet50() -> Recipe:
    model, images = torchvision.models.resnet50(), torch.randn(4, 3, 224, 224)
    return model, lambda: nn.functional.cross_entropy(model(images), torch.arange(4))


def bert_base() -> Recipe:
    model = transformers.BertForMaskedLM(transformers.BertConfig())
    tokens = torch.randint(1000, (1, 128))
    return model, lambda: model(tokens, labels=tokens).loss


def gpt2() -> Recipe:
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    tokens = torch.randint(1000, (1, 128))
    return model, lambda: model(tokens, labels=tokens).loss


if __name__ == "__main__":
    torch.set_num_threads(1)
    for recipe in (resnet50, bert_base, gpt2):
        path = Path(__file__).with_name(f"{recipe.__name__.replace('_', '-')}.csv")
        path.write_text(profile_text(*recipe(), time.thread_time))
