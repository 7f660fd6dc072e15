"""Trains a small GPT twice over, on brigade, and on torch's own DistributedDataParallel and AdamW.

Example:
  scripts/demo --data book.txt --steps 300
"""

import argparse
import copy
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import chardet
import torch
import torch.distributed as dist
from rich.console import Console
from rich.progress import Progress, TextColumn
from torch import Tensor, nn
from torch.nn import functional

import brigade

CONTEXT = 64
BATCH = 4  # on each rank
WIDTH = 256
MAX_NORM = 1.0


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    """Predicts the next byte, and returns its loss."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.position = nn.Parameter(torch.randn(CONTEXT, WIDTH) * 0.1)
        self.blocks = nn.Sequential(*(Block() for _ in range(4)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens: Tensor) -> Tensor:
        logits = self.head(self.blocks(self.embedding(tokens[:, :-1]) + self.position))
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


class Run:
    """One wrapper's training."""

    def __init__(self, model: nn.parallel.DistributedDataParallel) -> None:
        self.model = model
        self.is_stock = not isinstance(model, brigade.DistributedDataParallel)
        self.optimizer = (
            torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
            if self.is_stock
            else brigade.optim.AdamW(model.parameters(), lr=1e-3, max_grad_norm=MAX_NORM)
        )
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def step(self, tokens: Tensor) -> None:
        dist.barrier()
        start = time.perf_counter()
        self.optimizer.zero_grad()
        loss = self.model(tokens)
        loss.backward()
        if self.is_stock:
            nn.utils.clip_grad_norm_(self.model.parameters(), MAX_NORM)
        self.optimizer.step()
        self.losses.append(loss.item())
        self.seconds.append(time.perf_counter() - start)

    def summary(self) -> tuple[float, float, float]:
        """The first and the recent loss over all ranks, and the slowest rank's median step."""
        losses, seconds = torch.tensor(self.losses), torch.tensor(self.seconds)
        dist.all_reduce(losses, dist.ReduceOp.AVG)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return losses[0].item(), losses[-10:].mean().item(), statistics.median(seconds.tolist())


def read_text(path: Path | None) -> Tensor:
    """The file's text as UTF-8 bytes, whatever encoding and line ends it was saved with."""
    if path is None:
        text = "\n".join(topics.values())
    else:
        raw = path.read_bytes()
        if (encoding := chardet.detect(raw, max_bytes=len(raw) + 1)["encoding"]) is None:
            raise ValueError(f"{path} is not a text file")
        text = raw.decode(encoding, errors="replace")
    data = text.replace("\r\n", "\n").replace("\r", "\n").encode()
    if len(data) <= CONTEXT:
        raise ValueError(f"{path} holds {len(data)} bytes of text, and {CONTEXT + 1} are needed")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def parse_arguments() -> tuple[argparse.Namespace, Tensor]:
    parser = argparse.ArgumentParser(
        "scripts/demo", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, help="a text file (default: Python's own manual)")
    parser.add_argument("--steps", type=int, default=150, help="default: %(default)s")
    parser.add_argument("--wire-dtype", choices=["fp16", "bf16"], help="for brigade's run only")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: GPUs, if there are any")
    parser.add_argument(
        "--out",
        type=Path,
        default=time.strftime("runs/demo-%Y%m%d-%H%M%S"),
        help="the folder for the monitor's records and report (default: a new one in runs/)",
    )
    if dist.get_rank() > 0:  # one rank is enough to print the help, or a mistake
        parser._print_message = lambda *_, **__: None  # type: ignore[method-assign]
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error(f"--steps must be positive, not {arguments.steps}")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch finds no GPU here")
    try:
        return arguments, read_text(arguments.data)
    except (OSError, ValueError) as error:
        parser.error(f"--data: {error}")


def choose_device(asked: str | None) -> torch.device:
    """brigade.init() has made this rank's own GPU the current one."""
    if asked == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    if torch.cuda.device_count() == 1:  # NCCL shares a card only between what it takes for hosts
        os.environ.setdefault("NCCL_HOSTID", f"rank-{dist.get_rank()}")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        if dist.get_rank() == 0:
            print("The ranks share one GPU, so the step times say little about several.")
    return torch.device("cuda")


def main() -> None:
    brigade.init()
    arguments, text = parse_arguments()
    speaks = dist.get_rank() == 0

    torch.manual_seed(0)
    device = choose_device(arguments.device)
    model = GPT().to(device)
    twin = copy.deepcopy(model)
    ours = Run(brigade.DistributedDataParallel(model, wire_dtype=arguments.wire_dtype))
    peer = "nccl" if device.type == "cuda" else "gloo"
    stock = Run(
        nn.parallel.DistributedDataParallel(
            twin, process_group=dist.new_group(backend=peer), gradient_as_bucket_view=True
        )
    )
    kinds = "grad", "delta", "noise_scale", "update", "ratio", "direction"
    every = min(arguments.steps, 5)  # so the median step has only the check for NaNs and spikes
    try:
        monitor = brigade.Monitor(
            ours.model, ours.optimizer, out=arguments.out, watch=kinds, every=every
        )
    except brigade.UsageError as error:
        sys.exit(f"scripts/demo: {error}" if speaks else 1)
    if speaks:
        weights = sum(p.numel() for p in model.parameters())
        ranks = f"{dist.get_world_size()} ranks on {'GPUs' if device.type == 'cuda' else 'CPUs'}"
        print(f"{weights:,} weights, {len(text):,} bytes of text, {ranks}")

    torch.manual_seed(1 + dist.get_rank())
    columns = *Progress.get_default_columns(), TextColumn("{task.fields[loss]}")
    console = Console(file=sys.stdout, quiet=not speaks)
    with Progress(*columns, console=console, auto_refresh=False) as progress:
        task = progress.add_task("training", total=arguments.steps, loss="")
        for step in range(arguments.steps):
            starts = torch.randint(len(text) - CONTEXT, (BATCH, 1))
            tokens = text[starts + torch.arange(CONTEXT + 1)].long().to(device)
            # The two take turns at going first, so that noise falls on both alike.
            for run in (ours, stock) if step % 2 else (stock, ours):
                run.step(tokens)
            monitor.log(loss=ours.losses[-1])
            progress.update(task, advance=1, loss=f"loss {ours.losses[-1]:.3f}", refresh=True)

    (first, last, seconds), (_, stock_last, stock_seconds) = ours.summary(), stock.summary()
    pairs = zip(model.parameters(), twin.parameters(), strict=True)
    difference = max((a - b).abs().max().item() for a, b in pairs)
    monitor.close()
    if speaks:
        print("report      ", end="", flush=True)
        subprocess.run([sys.executable, "-m", "brigade", "report", arguments.out], check=False)
        print(f"loss        {first:.4f} -> {last:.4f} (stock DDP: {stock_last:.4f})")
        print(
            f"step time   {seconds * 1e3:.1f} ms (stock DDP: {stock_seconds * 1e3:.1f} ms, "
            f"{stock_seconds / seconds:.2f} x as long)"
        )
        print(f"largest difference between the two runs' weights: {difference:.3g}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
