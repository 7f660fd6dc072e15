"""The models of generated scripts: a few tiny layers, run in the order that each forward names."""

import dataclasses

import torch
from support import cards, jit
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

WIDTH = 3


class Dense(nn.Module):
    """Like every layer it maps float64 to float64, and reads no buffer if `blind`."""

    def __init__(self, random, dtype=torch.float64):
        super().__init__()
        self.weight = nn.Parameter(random(WIDTH, WIDTH).to(dtype))
        self.bias = nn.Parameter(random(WIDTH).to(dtype))

    def forward(self, x, blind: bool):
        return functional.linear(x, self.weight.double(), self.bias.double())


class Joined(Dense):
    """Its two gradients share one storage."""

    def forward(self, x, blind: bool):
        both = torch.cat([self.weight.flatten(), self.bias]).double()
        return functional.linear(x, both[:-WIDTH].view(WIDTH, WIDTH), both[-WIDTH:])


class Odd(nn.Module):
    """A complex parameter, a transposed one, one with no dimension, and one with no element."""

    def __init__(self, random):
        super().__init__()
        self.turn = nn.Parameter(torch.complex(random(WIDTH), random(WIDTH)))
        self.weight = nn.Parameter(random(WIDTH, WIDTH).t())
        self.bias = nn.Parameter(random(1).sum())
        self.empty = nn.Parameter(random(0))

    def forward(self, x, blind: bool):
        return (x * self.turn.square()).real @ self.weight + self.bias + self.empty.sum()


class Table(nn.Embedding):
    def __init__(self, random, rows=5, dtype=torch.float64, sparse=True):
        super().__init__(rows, WIDTH, sparse=sparse, _weight=random(rows, WIDTH).to(dtype))

    def forward(self, x, blind: bool):
        return x - self.look_up(x)

    def look_up(self, x):
        return super().forward((x.detach()[:, 0] * 100).long() % self.num_embeddings)

    def grow(self, random, in_place):
        old = self.weight
        rows = torch.cat([old.detach(), random(1, WIDTH).to(old)])
        if in_place:
            old.grad, old.data = None, rows
        else:
            self.weight = nn.Parameter(rows, old.requires_grad)
        self.num_embeddings += 1


class AddedTable(Table):
    """The values of its sparse gradient are the tensor that goes on to the layers before it.

    Stock DDP divides them in place, and so divides those layers' gradients twice.
    """

    def forward(self, x, blind: bool):
        return x + self.look_up(x)


class Norm(nn.BatchNorm1d):
    def __init__(self, random):
        super().__init__(WIDTH, eps=0.5, dtype=torch.float64, device=cards.first)
        self.running_mean.copy_(random(WIDTH))

    def forward(self, x, blind: bool):
        if blind and not self.training:
            return x * self.weight + self.bias
        return super().forward(x)


class Shift(Dense):
    """Its buffer changes the loss. Training puts a new tensor in the buffer's place."""

    def __init__(self, random):
        super().__init__(random)
        self.register_buffer("mean", random(WIDTH))

    def forward(self, x, blind: bool):
        y = functional.linear(x if blind else x - self.mean, self.weight, self.bias)
        if self.training:
            self.mean = self.mean.lerp(x.detach().mean(0), 0.5)
        return y


class Constant(Dense):
    """Its buffer changes the loss, and only the script changes its buffer."""

    def __init__(self, random):
        super().__init__(random)
        self.register_buffer("offset", random(WIDTH), persistent=False)

    def forward(self, x, blind: bool):
        return super().forward(x if blind else x + self.offset, blind)


class Counter(Dense):
    """It counts in eval mode too, and in a way that leaves no trace in the buffer's version."""

    def __init__(self, random):
        super().__init__(random)
        self.register_buffer("count", torch.zeros((), dtype=torch.int64, device=cards.first))

    def forward(self, x, blind: bool):
        self.count.data += 1 + (x > 0).sum()
        return super().forward(x, blind)


def _wide(layer, dtype):
    layer.weight.grad_dtype = dtype
    return layer


LAYERS = {
    "dense": Dense,
    "fp32": lambda random: Dense(random, torch.float32),
    "bf16": lambda random: Dense(random, torch.bfloat16),
    "fp16": lambda random: Dense(random, torch.float16),
    "wide": lambda random: _wide(Dense(random, torch.bfloat16), torch.float32),
    "tied": Dense,
    "ignored": Dense,
    "frozen": lambda random: Dense(random).requires_grad_(False),
    "scripted": lambda random: jit.script(Dense(random)),
    "joined": Joined,
    "odd": Odd,
    "table": lambda random: Table(random, rows=7, sparse=False),
    "long": lambda random: Table(random, rows=50, sparse=False),
    "sparse": Table,
    "added sparse": AddedTable,
    "wide sparse": lambda random: _wide(Table(random, dtype=torch.float32), torch.float64),
    "norm": Norm,
    "shift": Shift,
    "constant": Constant,
    "counter": Counter,
}


def random_from(seed):
    generator = torch.Generator().manual_seed(seed)

    def random(*shape):
        return (torch.rand(shape, generator=generator, dtype=torch.float64) * 2 - 1).to(cards.first)

    return random


@dataclasses.dataclass
class Record:
    y: torch.Tensor


class Plain:
    def __init__(self, y):
        self.y = y


class Slots:
    __slots__ = ("y",)

    def __init__(self, y):
        self.y = y


# How a forward packs its result, and how the script unpacks it.
OUTPUTS = {
    "tuple": (lambda y: (y.detach(), [y, None]), "{}[1][0]"),
    "dict": (lambda y: {"y": y, "rows": len(y)}, '{}["y"]'),
    "dataclass": (Record, "{}.y"),
    "object": (Plain, "{}.y"),
    "slots": (Slots, "{}.y"),
    "distribution": (lambda y: torch.distributions.Normal(y, 1, False), "{}.log_prob(ONE)"),
    "closure": (lambda y: lambda: y, "{}()"),
}


class Net(nn.Module):
    """Its layers are given by name and kind. A "tied" one has the weight of layer a.

    A path is words. "b" runs layer b, and "checkpoint:b" or "reentrant:b" does so under a
    checkpoint. "pause:1" holds rank 1 up in forward, and "stall:1" in backward. When backward
    passes, "peek" reads all gradients, and "fail:1" raises on rank 1. On GPUs, "side:b" runs layer
    b on a side stream, and "sync" is a SyncBatchNorm. Of two cards, layers b and d take the second.
    """

    def __init__(self, job, seed, **kinds):
        super().__init__()
        self.job, self.layers, random = job, nn.ModuleDict(), random_from(seed)
        self._ddp_params_and_buffers_to_ignore, self.experts = [], []
        for name, kind in kinds.items():
            self.layers[name] = LAYERS[kind](random)
            if kind == "tied":
                self.layers[name].weight = self.layers.a.weight
            elif name in "bd" and cards.second != cards.first:
                self.layers[name].to(cards.second)
            if kind == "ignored":
                self._ddp_params_and_buffers_to_ignore += [
                    f"layers.{name}.{member}" for member in ("weight", "bias")
                ]

    def attach_expert(self, name, seed):
        """A layer that is to stay this rank's own, though the wrapper is not told."""
        self.layers[name] = Dense(random_from(seed))
        self.experts += [f"layers.{name}.{member}" for member in ("weight", "bias")]

    def forward(self, x, path, blind=False, output=None, then=None):
        for word in path.split():
            x = self._follow(word, x, blind)
        y = x * 2
        if then is not None:
            return then(y)
        if output == "stash":
            self.y = y
            return None
        return y if output is None else OUTPUTS[output][0](y)

    def _follow(self, word, x, blind):
        job = self.job
        match word.split(":"):
            case ["checkpoint" | "reentrant" as how, name]:
                options = {"use_reentrant": how == "reentrant", "preserve_rng_state": False}
                # torch stops early by an exception, which TorchScript turns into an error.
                options["early_stop"] = not isinstance(self.layers[name], torch.jit.ScriptModule)
                return checkpoint(self._run, name, x, blind, **options).tanh()
            case ["side", name]:
                with cards.aside(x, device=x.device):
                    y = self._run(name, x, blind).tanh()
                if y.is_cuda:
                    y.record_stream(torch.cuda.current_stream(y.device))
                return y
            case ["sync"]:
                return job.normalize_together(x)
            case ["pause", rank]:
                job.pause(int(rank))
                return x
            case ["stall", rank]:
                return _in_backward(x, lambda: job.pause(int(rank)))
            case ["fail", rank]:
                return _in_backward(x, lambda: 1 / (job.rank - int(rank)))
            case ["peek"]:
                return _in_backward(x, lambda: job.peek(self))
        return self._run(word, x, blind).tanh()

    def _run(self, name, x, blind):
        layer = self.layers[name]
        return layer(x.to(layer.weight.device), blind).to(x.device)


def _in_backward(x, action):
    def hook(_):
        action()

    if (x := x.clone()).requires_grad:
        x.register_hook(hook)
    return x


class Chain(nn.Module):
    """A `Net` that TorchScript can compile. Its paths hold only names of layers."""

    def __init__(self, seed, **kinds):
        super().__init__()
        random = random_from(seed)
        self.layers = nn.ModuleDict({name: LAYERS[kind](random) for name, kind in kinds.items()})

    def forward(self, x, path: str, blind: bool = False):
        for word in path.split(" "):
            for name, layer in self.layers.items():
                if name == word:
                    x = layer(x, blind).tanh()
        return x * 2
