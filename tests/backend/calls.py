"""What the programs of `programs.py` call. Each collective knows its own right result."""

import threading
import time

import torch
import torch.distributed as dist

__all__ = ["Call", "collect_all", "pause", "threading", "wait_aside"]

collect_all = torch.futures.collect_all


def pause(seconds, ranks):
    if dist.get_rank() in ranks:
        time.sleep(seconds)


def wait_aside(event):
    """In a callback, waits for the main thread, unless the callback has been run by that."""
    if threading.current_thread() is not threading.main_thread():
        event.wait()


class Call:
    """One collective. Its inputs follow from `number`, so a pairing with another call shows."""

    def __init__(self, kind, number, group, length):
        self.kind, self.number, self.group, self.length = kind, number, group, length
        self.rank, self.size = group.rank(), group.size()
        self.root = number % self.size

    def run(self):
        self._issue(async_op=False)
        return self

    def start(self):
        self.work = self._issue(async_op=True)
        return self

    def check(self):
        found = [output.tolist() for output in self.outputs]
        assert found == self.right, f"{self.kind} {self.number} gave {found}, not {self.right}"

    def _block(self, rank, index=0):
        return [1000 * self.number + 100 * rank + 10 * index + i for i in range(self.length)]

    def _combined(self, combine, index=0):
        blocks = [self._block(rank, index) for rank in range(self.size)]
        return [combine(column) for column in zip(*blocks, strict=True)]

    def _issue(self, **options):
        options["group"] = self.group
        everyone, is_root = range(self.size), self.rank == self.root
        mine = [
            torch.tensor(self._block(self.rank, index), dtype=torch.int64) for index in everyone
        ]
        blank = [torch.zeros(self.length, dtype=torch.int64) for _ in everyone]
        firsts = [self._block(rank) for rank in everyone]
        match self.kind:
            case "sum":
                self.outputs, self.right = mine[:1], [self._combined(sum)]
                return dist.all_reduce(mine[0], **options)
            case "min":
                self.outputs, self.right = mine[:1], [self._combined(min)]
                return dist.all_reduce(mine[0], dist.ReduceOp.MIN, **options)
            case "reduce":
                self.outputs, self.right = mine[:is_root], [self._combined(sum)] * is_root
                return dist.reduce(mine[0], group_dst=self.root, **options)
            case "broadcast":
                self.outputs, self.right = mine[:1], [self._block(self.root)]
                return dist.broadcast(mine[0], group_src=self.root, **options)
            case "all_gather":
                self.outputs, self.right = blank, firsts
                return dist.all_gather(blank, mine[0], **options)
            case "reduce_scatter":
                self.outputs, self.right = blank[:1], [self._combined(sum, self.rank)]
                return dist.reduce_scatter(blank[0], mine, **options)
            case "gather":
                self.outputs, self.right = blank * is_root, firsts * is_root
                outputs = blank if is_root else None
                return dist.gather(mine[0], outputs, group_dst=self.root, **options)
            case "scatter":
                self.outputs, self.right = blank[:1], [self._block(self.root, self.rank)]
                inputs = mine if is_root else None
                return dist.scatter(blank[0], inputs, group_src=self.root, **options)
            case "all_to_all":
                self.outputs = blank
                self.right = [self._block(rank, self.rank) for rank in everyone]
                return dist.all_to_all(blank, mine, **options)
            case "barrier":
                self.outputs, self.right = [], []
                return dist.barrier(**options)
            case "ring":  # of sends and receives, which have no asynchronous form here
                after, before = (self.rank + 1) % self.size, (self.rank - 1) % self.size
                self.outputs, self.right = blank[:1], [self._block(before)]
                sent = dist.isend(mine[0], group=self.group, group_dst=after)
                dist.recv(blank[0], group=self.group, group_src=before)
                return sent.wait()
        raise ValueError(self.kind)
