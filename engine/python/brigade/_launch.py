"""`brigade.init`: from what the launcher says to torch's default group."""

import collections
import contextlib
import dataclasses
import itertools
import os
import socket
import uuid
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from brigade import _C, _open_mpi, _second_start, _torch
from brigade._hosts import describe_host, find_routes, local_bridges
from brigade._patches import Patch

if TYPE_CHECKING:
    from brigade._mpi import World

LOOPBACK = "127.0.0.1"


@dataclasses.dataclass
class _Process:
    """What outlives `destroy_process_group`, for the next `init`."""

    # MPI starts only once.
    mpi: "World | None" = None
    # Rank 0 goes on serving the store, since other ranks may reach their next `init` first.
    store: dist.TCPStore | None = None
    # Where the ranks learnt of that store, if they had to.
    directory: dist.TCPStore | None = None


_process = _Process()


def init(timeout: timedelta | None = None) -> None:
    """Joins the job, under mpirun, torchrun, srun or plain python.

    Starts torch's default group on the brigade backend, and exports torchrun's variables (`RANK`,
    `LOCAL_RANK`, `WORLD_SIZE` and so on) for the code that reads them. If there are several GPUs,
    the local rank's becomes the current one. `timeout` is how long to wait for a peer: by default
    `BRIGADE_TIMEOUT`, in seconds, or else 30 minutes. The script's own `init_process_group` may
    follow, and takes this group as its own.
    """
    if timeout is not None and not (isinstance(timeout, timedelta) and timeout > timedelta(0)):
        raise _C.UsageError(f"timeout must be a positive datetime.timedelta, not {timeout!r}.")
    if dist.is_initialized():
        backends = _torch.backends_of(dist.group.WORLD).values()
        if timeout is None and any(isinstance(backend, _C.Backend) for backend in backends):
            return
        raise _C.UsageError(
            f'torch.distributed is already initialised, on "{dist.get_backend()}". Remove one of '
            "the two calls, or call torch.distributed.destroy_process_group() between them."
        )

    timeout = timeout or _C.default_timeout()
    store = join(timeout)
    _choose_gpu(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(
        "brigade",
        store=store,
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        timeout=timeout,
        pg_options=_C.BackendOptions(timeout),
    )
    _second_start.allow()


def join(timeout: timedelta) -> dist.Store:
    """Meets the other ranks, and exports torchrun's variables. Returns a store for a new group."""
    launch = _C.detect_launch()
    if launch.under_mpirun and _process.mpi is None:
        _process.mpi = _start_mpi(launch, timeout)
    size = _size_of(launch)
    _process.store = _open_store(launch, timeout)

    store = dist.PrefixStore(f"job {launch.job}", _process.store)
    group = _C.Group("world", launch.rank, list(range(size)), timeout)
    group.meet(store)
    _export_variables(launch, _process.store, group)
    # torch's own keys are the same at every start.
    return dist.PrefixStore(group.consult("", lambda _: [uuid.uuid4().hex] * size), store)


def prepare_script(timeout: timedelta) -> None:
    """Joins the job for a script that starts its own group."""
    join(timeout)
    if os.environ["WORLD_SIZE"] == "1":  # its port is free for ranks that the script spawns
        _process.store = _process.directory = None
    if os.environ["MASTER_ADDR"] == LOOPBACK:
        Patch(*_torch.OPEN_STORE, _on_loopback).hold(dist)


def _on_loopback(open_store: Any) -> Any:
    """The script may look for the job's store under the host's name, where it does not listen."""
    ours = int(os.environ["MASTER_PORT"])

    def call(host: str, port: int, rank: int, size: int, timeout: timedelta, *more: Any) -> Any:
        with contextlib.suppress(_C.UsageError):  # an earlier group's store still has the port
            if port == ours and (size == 1 or _process.store is not None):
                # torch shares this store, and would otherwise serve one on every interface.
                store = serve(LOOPBACK, port, timeout)
                host = store.host
        return open_store(host, port, rank, size, timeout, *more)

    return call


def _choose_gpu(local_rank: int) -> None:
    # Ranks beyond the GPUs are no error yet, as the model may be for CPUs. If it is not, wrapping
    # it names the ranks that share a card.
    gpus = torch.cuda.device_count()
    chosen_by_script = torch.cuda.is_initialized() and torch.cuda.current_device() != 0
    if gpus > 1 and not chosen_by_script and torch.cuda.is_available():
        _torch.choose_gpu(local_rank % gpus)


def mpi_world() -> "World | None":
    """The job's MPI ranks, if `init` ran under mpirun."""
    return _process.mpi


def _start_mpi(launch: _C.Launch, timeout: timedelta) -> "World | None":
    try:
        from brigade._mpi import World, library_path, library_version
    except ImportError as error:
        if launch.size == 1 or (launch.size and launch.address and launch.port):
            return None
        wanted = "" if launch.size else "RANK, WORLD_SIZE, "
        raise _C.UsageError(
            f"the job runs under mpirun, but brigade cannot use MPI ({error}). Install MPI's "
            f"development package and then brigade again, or set {wanted}MASTER_ADDR and "
            "MASTER_PORT."
        ) from error
    if launch.size != 1 and library_version().startswith("Open MPI"):
        _open_mpi.avoid(local_bridges(), library_path())
    return World(launch.rank, launch.size, timeout)


def _size_of(launch: _C.Launch) -> int:
    if launch.size is not None:
        return launch.size
    assert _process.mpi is not None
    return _process.mpi.size


def _open_store(launch: _C.Launch, timeout: timedelta) -> dist.TCPStore:
    if launch.serves_directory is not None:
        return _find_store(launch, timeout)
    # Rank 0's variables count, since mpirun passes none to other hosts unless it is asked to.
    mpi = _process.mpi if launch.under_mpirun else None
    address = _agree_on_address(mpi, launch.address) if mpi else launch.address or LOOPBACK
    store, port = None, launch.port or 0
    if launch.rank == 0 and not launch.store_is_served:
        store = serve(address, port, timeout)
        port = store.port
    if mpi:
        port = int(mpi.all_gather(str(port))[0])
    return store or _connect(launch.rank, address, port, timeout)


def _find_store(launch: _C.Launch, timeout: timedelta) -> dist.TCPStore:
    """Rank 0 may be on any host. It posts its address in a second store, on the first host."""
    assert launch.address and launch.port
    _process.directory = directory = (
        serve(launch.address, launch.port, timeout)
        if launch.serves_directory
        else _connect(launch.rank, launch.address, launch.port, timeout)
    )
    key = f"job {launch.job}/rank 0"
    if launch.rank == 0:
        store = serve(os.environ.get("SLURMD_NODENAME") or socket.gethostname(), 0, timeout)
        directory.set(key, f"{store.host} {store.port}")
        return store
    try:
        address, port = directory.get(key).decode().split()
    except dist.DistError as error:
        raise _C.TimeoutError(
            f"rank {launch.rank} is joining the job, but rank 0 did not arrive within "
            f"{timeout.total_seconds():g} s."
        ) from error
    return _connect(launch.rank, address, int(port), timeout)


def _connect(rank: int, address: str, port: int, timeout: timedelta) -> dist.TCPStore:
    try:
        return dist.TCPStore(address, port, timeout=timeout, wait_for_workers=False)
    except dist.DistError as error:
        raise _C.TimeoutError(
            f"rank {rank} did not reach rank 0 at {address}:{port} within "
            f"{timeout.total_seconds():g} s. If rank 0 is running, set MASTER_ADDR to an address "
            "of its host that the others reach."
        ) from error


def _agree_on_address(mpi: "World", given: str | None) -> str:
    address, routes = mpi.all_gather(given or "")[0], find_routes(mpi.all_gather(describe_host()))
    return (address or routes[0].address) if routes else LOOPBACK


def _is_for_one_host(address: str) -> bool:
    """Rank 0 alone may call its host "localhost", while the other hosts know its real name."""
    size = os.environ.get("WORLD_SIZE")
    others = address != LOOPBACK and os.environ.get("LOCAL_WORLD_SIZE", size) != size
    return address in (LOOPBACK, "localhost") and not others


def serve(address: str, port: int, timeout: timedelta) -> dist.TCPStore:
    """A store on this host, at any free port for a `port` of 0."""
    if _process.store is not None and _process.store.port == port:
        _process.store.set_timeout(timeout)
        return _process.store
    try:
        # Left to itself the store listens on every interface, which one host does not need.
        listener = None
        if _is_for_one_host(address):
            with socket.create_server((LOOPBACK, port)) as server:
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
    """For each rank: its index on its host, and that host's size and index."""
    sizes = collections.Counter(hosts)
    indices = {host: index for index, host in enumerate(sizes)}
    local = {host: itertools.count() for host in sizes}
    return [f"{next(local[h])} {sizes[h]} {indices[h]}" for h in hosts]


def _export_variables(launch: _C.Launch, store: dist.TCPStore, group: _C.Group) -> None:
    place, neighbours, host = map(int, group.consult(socket.gethostname(), _places).split())
    local_rank = launch.local_rank
    if local_rank is None:
        local_rank = place
    os.environ.update(
        RANK=str(launch.rank),
        WORLD_SIZE=str(len(group.global_ranks)),
        LOCAL_RANK=str(local_rank),
        MASTER_ADDR=store.host,
        MASTER_PORT=str(store.port),
    )
    os.environ.setdefault("LOCAL_WORLD_SIZE", str(neighbours))
    os.environ.setdefault("GROUP_RANK", str(host))
