"""How fast each host reaches its neighbours, over what carries CPU gradients.

The hosts stand in a ring, and each link is timed while its two hosts do nothing else.
"""

import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

_BYTES = 8 << 20
_SLOW = 1 / 3  # of the usual bandwidth


@dataclasses.dataclass(frozen=True)
class Link:
    hosts: tuple[int, int]  # indices
    bandwidth: float  # in bytes a second, each way at once
    latency: float  # in seconds, one way


def measure_links(hosts: list[list[int]]) -> list[Link]:
    """The links that start at this rank, given the ranks of each host. Collective."""
    count = len(hosts)
    ring = [(host, (host + 1) % count) for host in range(count if count > 2 else count - 1)]
    # The last link of an odd ring meets the first, so it has a turn of its own.
    turns = [ring[:-1:2], ring[1:-1:2], ring[-1:]]
    links = []
    for turn in turns:
        groups = [dist.new_group([hosts[a][0], hosts[b][0]]) for a, b in turn]
        for pair, group in zip(turn, groups, strict=True):
            if dist.get_rank(group) >= 0:
                link = _measure(pair, group)
                links += [link] if dist.get_rank() == hosts[pair[0]][0] else []
        dist.barrier()
    return links


def _measure(pair: tuple[int, int], group: dist.ProcessGroup) -> Link:
    blocks = list(torch.zeros(2, _BYTES, dtype=torch.uint8))
    own = blocks[dist.get_rank(group)]
    transfer = min(_times(lambda: dist.all_gather(blocks, own, group), 4))
    # The ranks take turns to wait, so short and long times alternate, and a median would mislead.
    trips = sorted(_times(lambda: dist.barrier(group), 40))
    return Link(pair, _BYTES / transfer, statistics.mean(trips[4:-4]))


def _times(call: Callable[[], object], count: int) -> Iterator[float]:
    call()  # the ranks arrive at different times
    for _ in range(count):
        start = time.perf_counter()
        call()
        yield time.perf_counter() - start


def best_of(host: int, links: list[Link]) -> Link:
    """A slow host slows its neighbours' links to it, so each is judged by its better one."""
    return max((link for link in links if host in link.hosts), key=lambda link: link.bandwidth)


def describe_link(link: Link) -> str:
    return f"{_gigabits(link.bandwidth)}, {link.latency * 1e6:,.0f} us a trip"


def slow_links(names: list[str], links: list[Link]) -> Iterator[str]:
    """The problems, each with its cure."""
    if not links:
        return
    best = [best_of(host, links).bandwidth for host in range(len(names))]
    usual = statistics.median_high(best)
    cure = f"where others reach {_gigabits(usual)}. Every step waits for it: check"
    slow_hosts = {host for host, bandwidth in enumerate(best) if bandwidth < _SLOW * usual}
    for host in sorted(slow_hosts):
        yield (
            f"the link of {names[host]} carries {_gigabits(best[host])}, {cure} its interface and "
            "cable, or leave that host out."
        )
    for link in links:
        if link.bandwidth < _SLOW * usual and slow_hosts.isdisjoint(link.hosts):
            first, second = (names[host] for host in link.hosts)
            yield (
                f"the link between {first} and {second} carries {_gigabits(link.bandwidth)}, "
                f"{cure} the switches between them."
            )


def _gigabits(bandwidth: float) -> str:
    return f"{bandwidth * 8e-9:.3g} Gbit/s"
