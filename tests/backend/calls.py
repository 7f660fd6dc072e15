"""What the programs of `programs.py` call. Each collective knows its own right result."""

import contextlib
import threading
import time

import torch
import torch.distributed as dist
from support import cards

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
    """One collective. Its inputs follow from `number`, so a pairing with another call shows.

    On GPUs, `how` may hold "strided" for its tensors, "second" for the rank's other card, "aside"
    to issue it on a side stream, and "dropped" to let go of its inputs at once.
    """

    def __init__(self, kind, number, group, length, how=""):
        self.kind, self.number, self.group, self.length = kind, number, group, length
        self.how, self.device = how, cards.second if "second" in how else cards.first
        self._strided = "strided" in how and dist.get_backend() == "brigade"  # NCCL refuses that
        self.rank, self.size = group.rank(), group.size()
        self.root = number % self.size

    def run(self):
        with self._stream():
            self._issue(async_op=False)
        return self

    def start(self):
        with self._stream(joins=False):
            self.work = self._issue(async_op=True)
            # torch copies a root's own part on this stream, and its work does not wait for that.
            if self.kind in ("gather", "scatter") and cards.in_use() and not self._strided:
                torch.cuda.current_stream(self.device).synchronize()
        return self

    def check_aside(self, number, waits=True):
        """On a stream that has nothing to go by but the work."""
        with torch.cuda.stream(cards.side_stream(self.device, number)):
            self.work.wait() if waits else self.work.get_future().wait()
            self.check()
            # After that wait, torch lets the stream that made the inputs use their memory again.
            torch.cuda.current_stream(self.device).synchronize()

    def check(self):
        found = [output.tolist() for output in self.outputs]
        assert found == self.right, f"{self.kind} {self.number} gave {found}, not {self.right}"

    def _stream(self, joins=True):
        aside = "aside" in self.how
        return cards.aside(device=self.device, joins=joins) if aside else contextlib.nullcontext()

    def _tensor(self, values):
        """Made by a kernel, so that the host does not wait for the stream."""
        tensor = torch.tensor(values, dtype=torch.int64)
        if not cards.in_use():
            return tensor
        place = tensor.new_empty(len(values), 1 + self._strided, device=self.device)[:, 0]
        return place.copy_(tensor.to(self.device, non_blocking=True))

    def _block(self, rank, index=0):
        return [1000 * self.number + 100 * rank + 10 * index + i for i in range(self.length)]

    def _combined(self, combine, index=0):
        blocks = [self._block(rank, index) for rank in range(self.size)]
        return [combine(column) for column in zip(*blocks, strict=True)]

    def _issue(self, **options):
        options["group"] = self.group
        everyone, is_root = range(self.size), self.rank == self.root
        mine = [self._tensor(self._block(self.rank, index)) for index in everyone]
        blank = [self._tensor([0] * self.length) for _ in everyone]
        self.inputs = None if "dropped" in self.how else mine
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
                if dist.get_backend() == "nccl":  # which would have to guess the card
                    options["device_ids"] = [cards.first.index]
                return dist.barrier(**options)
            case "ring":  # of sends and receives, which have no asynchronous form here
                after, before = (self.rank + 1) % self.size, (self.rank - 1) % self.size
                self.outputs, self.right = blank[:1], [self._block(before)]
                if cards.in_use():  # where single calls could wait for each other
                    calls = (dist.isend, mine[0], after), (dist.irecv, blank[0], before)
                    batch = [dist.P2POp(f, t, group=self.group, group_peer=p) for f, t, p in calls]
                    return [work.wait() for work in dist.batch_isend_irecv(batch)]
                sent = dist.isend(mine[0], group=self.group, group_dst=after)
                dist.recv(blank[0], group=self.group, group_src=before)
                return sent.wait()
        raise ValueError(self.kind)
