"""`brigade.init`: from what the launcher says to torch's default group."""

import collections
import dataclasses
import itertools
import os
import socket
import uuid
from datetime import timedelta
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from brigade import _C
from brigade._hosts import describe_host, find_routes

if TYPE_CHECKING:
    from brigade._mpi import World

_LOOPBACK = "127.0.0.1"


@dataclasses.dataclass
class _Process:
    """What outlives `destroy_process_group`, for the next `init`."""

    # MPI starts only once.
    mpi: "World | None" = None
    # Rank 0 goes on serving it, since the others may come back first.
    store: dist.TCPStore | None = None


_process = _Process()


def init(timeout: timedelta | None = None) -> None:
    """Joins the job, under mpirun, torchrun, srun or plain python.

    Starts torch's default group on the brigade backend, and exports torchrun's variables (`RANK`,
    `LOCAL_RANK`, `WORLD_SIZE` and so on) for the code that reads them. If there are several GPUs,
    the local rank's becomes the current one. `timeout` is how long to wait for a peer: by default
    `BRIGADE_TIMEOUT`, in seconds, or else 30 minutes.
    """
    if timeout is not None and not (isinstance(timeout, timedelta) and timeout > timedelta(0)):
        raise _C.UsageError(f"timeout must be a positive datetime.timedelta, not {timeout!r}.")
    if dist.is_initialized():
        if timeout is None and dist.get_backend() == "brigade":
            return
        raise _C.UsageError(
            f'torch.distributed is already initialised, on "{dist.get_backend()}". Remove one of '
            "the two calls, or call torch.distributed.destroy_process_group() between them."
        )

    timeout = timeout or _C.default_timeout()
    launch = _C.detect_launch()
    if launch.under_mpirun and _process.mpi is None:
        _process.mpi = _start_mpi(launch, timeout)
    _process.store = _open_store(launch, timeout)

    store = dist.PrefixStore(f"job {launch.job}", _process.store)
    group = _C.make_group(store, "world", launch.rank, list(range(launch.size)), timeout)
    _export_variables(launch, _process.store, group)
    _choose_gpu(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(
        "brigade",
        # torch's own keys are the same at every start.
        store=dist.PrefixStore(
            group.consult("", lambda _: [uuid.uuid4().hex] * launch.size), store
        ),
        rank=launch.rank,
        world_size=launch.size,
        timeout=timeout,
        pg_options=_C.BackendOptions(timeout),
    )


def _choose_gpu(local_rank: int) -> None:
    # Ranks beyond the GPUs are no error yet, as the model may be for CPUs. If it is not, wrapping
    # it names the ranks that share a card.
    gpus = torch.cuda.device_count()
    chosen_by_script = torch.cuda.is_initialized() and torch.cuda.current_device() != 0
    if gpus > 1 and not chosen_by_script and torch.cuda.is_available():
        torch.cuda.set_device(local_rank % gpus)


def mpi_world() -> "World | None":
    """The job's MPI ranks, if `init` ran under mpirun."""
    return _process.mpi


def _start_mpi(launch: _C.Launch, timeout: timedelta) -> "World | None":
    try:
        from brigade._mpi import World
    except ImportError as error:
        if launch.size == 1 or (launch.address and launch.port):
            return None
        raise _C.UsageError(
            f"the job runs under mpirun, but brigade cannot use MPI ({error}). Install MPI's "
            "development package and then brigade again, or set MASTER_ADDR and MASTER_PORT."
        ) from error
    return World(launch.rank, launch.size, timeout)


def _open_store(launch: _C.Launch, timeout: timedelta) -> dist.TCPStore:
    # Rank 0's variables count, since mpirun passes none to other hosts unless it is asked to.
    mpi = _process.mpi if launch.under_mpirun else None
    address = _agree_on_address(mpi, launch.address) if mpi else launch.address or _LOOPBACK
    store, port = None, launch.port or 0
    if launch.rank == 0 and not launch.store_is_served:
        store = _serve(address, port, timeout)
        port = store.port
    if mpi:
        port = int(mpi.all_gather(str(port))[0])
    try:
        return store or dist.TCPStore(address, port, timeout=timeout, wait_for_workers=False)
    except dist.DistError as error:
        raise _C.TimeoutError(
            f"rank {launch.rank} did not reach rank 0 at {address}:{port} within "
            f"{timeout.total_seconds():g} s. If rank 0 is running, set MASTER_ADDR to an address "
            "of its host that the others reach."
        ) from error


def _agree_on_address(mpi: "World", given: str | None) -> str:
    if address := mpi.all_gather(given or "")[0]:
        return address
    if len(set(mpi.all_gather(socket.gethostname()))) == 1:
        return _LOOPBACK
    return find_routes(mpi.all_gather(describe_host()))[0].address


def _serve(address: str, port: int, timeout: timedelta) -> dist.TCPStore:
    if _process.store is not None and _process.store.port == port:
        _process.store.set_timeout(timeout)
        return _process.store
    try:
        # Left to itself the store listens on every interface, which one host does not need.
        listener = None
        if address == _LOOPBACK:
            with socket.create_server((address, port)) as server:
                port, listener = server.getsockname()[1], server.detach()
        return dist.TCPStore(
            address,
            port,
            is_master=True,
            timeout=timeout,
            wait_for_workers=False,
            multi_tenant=True,  # a later init_process_group on the exported port shares it
            master_listen_fd=listener,
        )
    except (OSError, dist.DistError) as error:
        raise _C.UsageError(
            f"rank 0 cannot serve the job's store at {address}:{port} ({error}). Set MASTER_PORT "
            "to a free port, and MASTER_ADDR, if at all, to an address of rank 0's host."
        ) from error


def _places(hosts: list[str]) -> list[str]:
    """For each rank: its index on its host, that host's size and index, and the count of hosts."""
    sizes = collections.Counter(hosts)
    indices = {host: index for index, host in enumerate(sizes)}
    local = {host: itertools.count() for host in sizes}
    return [f"{next(local[h])} {sizes[h]} {indices[h]} {len(sizes)}" for h in hosts]


def _interfaces_to_use(hosts: list[str]) -> list[str]:
    return [route.interface or "" for route in find_routes(hosts)]


def _export_variables(launch: _C.Launch, store: dist.TCPStore, group: _C.Group) -> None:
    place, neighbours, host, hosts = map(int, group.consult(socket.gethostname(), _places).split())
    local_rank = launch.local_rank
    if local_rank is None:
        local_rank = place
    os.environ.update(
        RANK=str(launch.rank),
        WORLD_SIZE=str(launch.size),
        LOCAL_RANK=str(local_rank),
        MASTER_ADDR=store.host,
        MASTER_PORT=str(store.port),
    )
    os.environ.setdefault("LOCAL_WORLD_SIZE", str(neighbours))
    os.environ.setdefault("GROUP_RANK", str(host))
    if hosts > 1 and (interface := group.consult(describe_host(), _interfaces_to_use)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
