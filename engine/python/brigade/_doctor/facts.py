"""What each rank finds of its software and its machine."""

import dataclasses
import os
import platform
import socket
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import TypeVar

import torch

from brigade import _C, _built, _open_mpi
from brigade._doctor.links import Link, best_of, describe_link
from brigade._hosts import gloo_interfaces
from brigade._launch import mpi_world

Key = TypeVar("Key", bound=Hashable)

_MOST_HOSTS = 16


@dataclasses.dataclass(frozen=True)
class Facts:
    versions: str
    mpi: str  # the version that brigade was built with, or empty
    cuda: str
    instruction_set: str
    launcher: str
    machine: tuple[str, str]  # its name and boot id
    enclosure: tuple[int, int]  # the user and the network namespace
    cores: frozenset[int]  # those that this rank may run on
    machine_cores: int  # how many cores this rank could be given
    threads: int  # torch's
    has_driver: bool
    gpus: tuple[str, ...]  # the names of those that torch sees
    gpu: str  # the UUID of the current one, or empty
    launches_block: bool = False  # whether CUDA_LAUNCH_BLOCKING is 1
    interfaces: str = ""  # those on which Gloo listens
    loses_ucx: bool = False  # Open MPI leaves UCX unused, as UCX lacks threads

    @staticmethod
    def here() -> "Facts":
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        cores = frozenset(os.sched_getaffinity(0))
        return Facts(
            f"brigade {_built.VERSION}, torch {torch.__version__}, "
            f"Python {platform.python_version()}",
            _built.MPI,
            _built.CUDA,
            _C.instruction_set(),
            _C.detect_launch().launcher,
            (socket.gethostname(), Path("/proc/sys/kernel/random/boot_id").read_text()),
            (os.getuid(), os.stat("/proc/self/ns/net").st_ino),
            cores,
            _count_allowed_cores(cores),
            torch.get_num_threads(),
            Path("/proc/driver/nvidia/version").exists(),
            tuple(map(torch.cuda.get_device_name, range(count))),
            str(torch.cuda.get_device_properties(None).uuid) if count else "",
            os.environ.get("CUDA_LAUNCH_BLOCKING") == "1",
            ", ".join(f"{name} {address}" for name, address in gloo_interfaces().items()),
            _loses_ucx(),
        )


def _loses_ucx() -> bool:
    if (mpi := mpi_world()) is None or not mpi.has_all_threads:
        return False
    from brigade._mpi import library_version

    return library_version().startswith("Open MPI") and _open_mpi.ucx_lacks_threads()


def _count_allowed_cores(present: frozenset[int]) -> int:
    """The kernel cuts a request for every core down to what the job's cpuset allows."""
    try:
        os.sched_setaffinity(0, range(max(os.cpu_count() or 1, max(present) + 1)))
        return len(os.sched_getaffinity(0))
    finally:
        os.sched_setaffinity(0, present)


def ranks_by(key: Callable[[Facts], Key], facts: list[Facts]) -> dict[Key, list[int]]:
    groups: dict[Key, list[int]] = {}
    for rank, own in enumerate(facts):
        groups.setdefault(key(own), []).append(rank)
    return groups


def hosts_of(facts: list[Facts]) -> list[list[int]]:
    """The ranks that can share memory."""
    return list(ranks_by(lambda own: (own.machine, own.enclosure), facts).values())


def describe(facts: list[Facts]) -> str:
    first = facts[0]
    built = (f"{n} {v}" if v else f"no {n}" for n, v in (("MPI", first.mpi), ("CUDA", first.cuda)))
    rows = [
        ("versions", first.versions),
        ("built with", ", ".join(built)),
        ("launcher", f"{first.launcher}, {_C.describe_ranks(list(range(len(facts))))}"),
    ]
    hosts = hosts_of(facts)
    rows += [("host", _describe_host(ranks, facts)) for ranks in hosts[:_MOST_HOSTS]]
    if len(hosts) > _MOST_HOSTS:
        rows.append(("", f"and {len(hosts) - _MOST_HOSTS} more"))
    return "\n".join(f"{label:12}{text}" for label, text in rows)


def describe_network(facts: list[Facts], links: list[Link]) -> str:
    """The slowest hosts, if there are many."""
    hosts = hosts_of(facts)
    by_speed = sorted(range(len(hosts)), key=lambda host: best_of(host, links).bandwidth)
    rows = []
    for host in sorted(by_speed[:_MOST_HOSTS]):
        own = facts[hosts[host][0]]
        rows.append(
            f"{'network':12}{own.machine[0]}: {describe_link(best_of(host, links))}, Gloo on "
            f"{own.interfaces or 'the address of its name'}"
        )
    return "\n".join(rows)


def _describe_host(ranks: list[int], facts: list[Facts]) -> str:
    own = facts[ranks[0]]
    used = frozenset().union(*(facts[rank].cores for rank in ranks))
    gpus = ", ".join(f"{own.gpus.count(name)} x {name}" for name in dict.fromkeys(own.gpus))
    return (
        f"{own.machine[0]}: {_C.describe_ranks(ranks)} on {len(used)} of {own.machine_cores} "
        f"cores, threads a rank: {own.threads}, {own.instruction_set} kernels, {gpus or 'no GPU'}"
    )
