"""brigade-bench's sweep, with Gloo and DeepSpeed's shared-memory allreduce in the same processes.

Example:
  mpirun -np 2 python bench/peers.py --peers gloo deepspeed

It prints a line of JSON for each size: each contender's quartiles, in seconds for a bucket.
"""

import argparse
import ctypes
import functools
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

Allreduce = Callable[[torch.Tensor], object]

CALL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t)
REPORT = ctypes.CFUNCTYPE(None, ctypes.c_char_p, *[ctypes.c_double] * 3)


def gloo(rank: int, size: int) -> Allreduce:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store = f"file://{tempfile.gettempdir()}/brigade-peers-{os.getppid()}"
    dist.init_process_group("gloo", store, rank=rank, world_size=size)
    return dist.all_reduce


def deepspeed(rank: int, size: int) -> Allreduce:
    """DeepSpeed compiles it on first use. The address and port only name its shared memory."""
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_SIZE=str(size))
    os.environ.update(MASTER_ADDR="brigade", MASTER_PORT=str(os.getppid()))
    from deepspeed.ops.op_builder.cpu.comm import ShareMemCommBuilder

    ShareMemCommBuilder().load(verbose=False).initialize(size, rank)
    return torch.ops.deepspeed.inference_all_reduce_


PEERS = {"gloo": gloo, "deepspeed": deepspeed}


def on_pointers(allreduce: Allreduce, dtype: torch.dtype) -> Any:
    @functools.cache  # so that making the tensor is not timed
    def tensor_at(address: int, count: int) -> torch.Tensor:
        memory = (ctypes.c_byte * (count * dtype.itemsize)).from_address(address)
        return torch.frombuffer(memory, dtype=dtype)

    return CALL(lambda address, count: allreduce(tensor_at(address, count)))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--build", type=Path, default=Path(__file__).parents[1] / "build")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=[], help="beside MPI")
    parser.add_argument("--sizes", nargs="+", default=["4KiB", "64KiB", "1MiB", "25MiB"])
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--tensors", type=int, default=4, help="in a bucket")
    parser.add_argument("--statistics", action="store_true", help="also time brigade with them")
    arguments = parser.parse_args()
    path = arguments.build / "bench/libbrigade-peers.so"
    size = int(os.environ.get("OMPI_COMM_WORLD_SIZE") or os.environ.get("PMI_SIZE") or 1)
    if not path.exists() or size < 2 or arguments.tensors < 1:
        parser.error(f"it needs {path}, at least two ranks under mpirun, and a tensor")

    torch.set_num_threads(1)
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    rank = library.start_mpi()
    bf16 = arguments.dtype == "bf16"
    dtype = torch.bfloat16 if bf16 else torch.float32
    calls = [on_pointers(PEERS[name](rank, size), dtype) for name in arguments.peers]
    names = [name.encode() for name in arguments.peers]
    seconds: dict[str, tuple[float, ...]] = {}
    for bucket in arguments.sizes:
        library.sweep(
            bucket.encode(),
            ctypes.c_bool(bf16),
            ctypes.c_size_t(arguments.tensors),
            ctypes.c_bool(arguments.statistics),
            (ctypes.c_char_p * (len(names) + 1))(*names),
            (CALL * len(calls))(*calls),
            REPORT(lambda name, *quartiles: seconds.update({name.decode(): quartiles})),
        )
        if rank == 0:
            print(json.dumps({"size": bucket, "seconds": seconds}), flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()
    library.end_mpi()
    Path(f"/dev/shm/deepspeed_allreduce_buffer_{os.getuid()}_brigade_{os.getppid()}_{rank}").unlink(
        True
    )


if __name__ == "__main__":
    main()
