"""Where a generated program keeps its tensors: on the host, or on its rank's GPUs.

A rank has a placement. With "own" it makes one card the current one. With "unset" it uses one
without ever saying so. With "pair" it has two. "spawn" is "own" in a process of `mp.spawn`.
"""

import contextlib
import functools

import torch
import torch.distributed as dist

PLACEMENTS = ["own", "unset", "pair", "spawn"]
# From torch 2.15 on, a group on NCCL serves one card of each rank.
GROUPS_SPAN_CARDS = not hasattr(dist, "ProcessGroupNCCL2")

first = second = torch.device("cpu")
paired = False  # also while an oracle plays on the host


def environment(placement):
    return {"TEST_PLACEMENT": placement, **({"TEST_SPAWN": "1"} if placement == "spawn" else {})}


def take(placement, rank):
    """Before the rank starts a group. Returns its first card's index. Three ranks need 6 cards."""
    global first, second, paired
    paired = placement == "pair"
    index = {"unset": 1 + rank, "pair": 2 * rank}.get(placement, rank)
    first, second = (torch.device("cuda", index + paired * k) for k in range(2))
    if placement != "unset":
        torch.cuda.set_device(first)
    return index


def in_use():
    return first.type == "cuda"


@contextlib.contextmanager
def on_host():
    global first, second
    cards, first, second = (first, second), torch.device("cpu"), torch.device("cpu")
    yield
    first, second = cards


@functools.cache
def side_stream(device, number):
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def aside(*read, device=None, number=0, joins=True):
    """Runs a block on a side stream, after what the current one has. It may `read` those tensors.

    Yields a function that has the current stream wait for the block. With `joins`, leaving does.
    """
    if not in_use():
        yield lambda: None
        return
    side, outer = side_stream(device or first, number), torch.cuda.current_stream(device or first)
    side.wait_stream(outer)
    with torch.cuda.stream(side):
        yield lambda: outer.wait_stream(side)
    for tensor in read:
        tensor.record_stream(side)
    if joins:
        outer.wait_stream(side)


def settle():
    """Has the current streams wait for the script's others, as autograd does only at a good end."""
    for device in {first, second} if in_use() else ():
        for other in torch.cuda.default_stream(device), *(side_stream(device, n) for n in (0, 1)):
            torch.cuda.current_stream(device).wait_stream(other)
