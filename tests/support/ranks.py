"""Runs test code on several real processes.

`run` forks its ranks from a server that has imported torch once, which takes a few hundredths of
a second. `launch` starts a script under a real launcher, where each rank imports torch afresh.
"""

import contextlib
import ctypes
import dataclasses
import faulthandler
import importlib.util
import multiprocessing
import multiprocessing.connection
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from datetime import timedelta

import cloudpickle
import pytest
import torch
import torch.distributed as dist

# With TEST_DEVICE=cuda, the tensors that a rank makes are on its GPU, unless it says otherwise.
DEVICE = os.environ.get("TEST_DEVICE", "cpu")

# For each way that host tensors can take, the environment that chooses it.
PATHS = {
    "shm": {"BRIGADE_TRANSPORT": "shm"},
    "gloo": {"BRIGADE_TRANSPORT": "gloo"},
    "hosts": {"TEST_HOSTS": "abbabbab"},
}
needs_mpi = pytest.mark.skipif(
    importlib.util.find_spec("brigade._mpi") is None, reason="brigade was built without MPI"
)

_server = multiprocessing.get_context("forkserver")
# An optimizer imports torch._dynamo, which takes as long as torch itself.
_server.set_forkserver_preload(["torch._dynamo", "brigade", "hypothesis", "pytest", __name__])


@dataclasses.dataclass
class Died:
    """The outcome of a rank that ended without returning or raising."""

    exit_code: int


class RemoteTraceback(Exception):
    """The cause of an exception that a rank raised: where it did so."""


def take_gpu():
    """Gives this rank a GPU of its own, or a share of one."""
    rank, gpus = int(os.environ["RANK"]), torch.cuda.device_count()
    if gpus < int(os.environ["WORLD_SIZE"]):  # NCCL shares a card only between "hosts"
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo")
    torch.cuda.set_device(rank % gpus)


def take_host():
    """Gives this rank the host name that TEST_HOSTS has for it, if that is set."""
    if hosts := os.environ.get("TEST_HOSTS"):
        assert ctypes.CDLL(None).unshare(0x04000000) == 0  # CLONE_NEWUTS
        socket.sethostname(hosts[int(os.environ["RANK"]) % len(hosts)])


def outcomes(
    function, size, *args, backend="brigade", device=DEVICE, env=None, timeout=30, deadline=120
):
    """Calls `function(*args)` on `size` ranks. Returns each one's result, exception or `Died`.

    The default group is started on `backend`, unless that is None, with `timeout` in seconds.
    With the `device` "cuda", each rank takes a GPU before that.
    RANK, WORLD_SIZE and `env` are in each rank's environment. The function may be a closure.
    TEST_HOSTS there, such as "aab", gives each rank in turn a host name, which takes root.
    After `deadline` seconds the ranks show their stacks and are killed, and the test fails.
    """
    if "TEST_HOSTS" in (env or {}):
        require_namespaces()
    job = cloudpickle.dumps((function, args))
    with tempfile.TemporaryDirectory() as folder:
        processes, pipes = [], []
        try:
            for rank in range(size):
                environment = {**os.environ, "RANK": str(rank), "WORLD_SIZE": str(size)}
                environment.update(env or {})
                receiver, sender = _server.Pipe(duplex=False)
                process = _server.Process(
                    target=_be_rank,
                    args=(
                        job,
                        rank,
                        size,
                        backend,
                        device,
                        f"{folder}/store",
                        timeout,
                        environment,
                    ),
                    kwargs={"pipe": sender, "output": _Output()},
                )
                process.start()
                sender.close()
                processes.append(process)
                pipes.append(receiver)
            return _collect(processes, pipes, time.monotonic() + deadline)
        finally:
            for process in processes:
                process.kill()
                process.join()


def run(function, size, *args, **options):
    """Like `outcomes`, but every rank must return. If not, it raises the likeliest cause."""
    import brigade

    results = outcomes(function, size, *args, **options)
    errors = [result for result in results if isinstance(result, BaseException)]
    assert not any(isinstance(result, Died) for result in results), results
    if errors:
        raise min(errors, key=lambda e: isinstance(e, brigade.PeerError | brigade.TimeoutError))
    return results


def run_as_under_torchrun(function, *args, env=None, size=2):
    """Ranks that start the process group themselves from torchrun's variables."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
    variables |= {"LOCAL_WORLD_SIZE": str(size), "TORCHELASTIC_RUN_ID": "test", **(env or {})}

    def be_rank():
        os.environ["LOCAL_RANK"] = os.environ["RANK"]
        return function(*args)

    return run(be_rank, size, backend=None, env=variables, deadline=550)


def launch(launcher, size, *command, env=None, deadline=120):
    """Runs `python *command` under "mpirun", "torchrun" or (one rank) "python".

    Returns the finished process, with its output as text.
    """
    prefix = {
        "mpirun": ["mpirun", "-np", size, "--oversubscribe", "--bind-to", "none", sys.executable],
        "torchrun": [
            *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={size}"),
            *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        ],
        "python": [sys.executable],
    }[launcher]
    return _complete([*prefix, *command], env, deadline)


def on_hosts(*command, env=None, deadline=200):
    """The same on the hosts of hosts.sh, which `env` describes."""
    require_namespaces()
    if (env or {}).get("HOST_LAUNCHER") in ("srun", "sbatch") and not shutil.which("slurmd"):
        pytest.skip("Slurm is not installed: slurmctld, slurmd, slurm-client and munge")
    return _complete([os.path.join(os.path.dirname(__file__), "hosts.sh"), *command], env, deadline)


def require_namespaces():
    if subprocess.run(["unshare", "--net", "--uts", "ip", "link"], capture_output=True).returncode:
        pytest.skip("namespaces need root and iproute2")


def _complete(command, env, deadline):
    words = [str(word) for word in command]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        words, env={**os.environ, **(env or {})}, stdout=pipe, stderr=pipe, text=True
    ) as process:
        try:
            output, errors = process.communicate(timeout=deadline)
        except subprocess.TimeoutExpired:
            # A launcher passes the first on to its ranks. unshare heeds only the second.
            process.kill() if words[0].endswith("hosts.sh") else process.terminate()
            raise AssertionError(f"{words} hung:\n{process.communicate(timeout=60)}") from None
    return subprocess.CompletedProcess(words, process.returncode, output, errors)


class _Output:
    """Unpickles as this process's stdout and stderr, which pytest redirects for each test."""

    def __reduce__(self):
        return list, ([multiprocessing.reduction.DupFd(stream) for stream in (1, 2)],)


def _be_rank(job, rank, size, backend, device, store, timeout, environment, pipe, output):
    for stream, duplicate in enumerate(output, 1):
        os.dup2(duplicate.detach(), stream)
    os.environ.clear()
    os.environ.update(environment)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    multiprocessing.set_start_method("fork", force=True)  # as in a script on Linux
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.set_debug_level_from_env()
    try:
        take_host()
        if device == "cuda":
            take_gpu()
        if DEVICE == "cuda":
            torch.set_default_device(DEVICE)
        function, args = cloudpickle.loads(job)
        if backend is not None:
            dist.init_process_group(
                backend, f"file://{store}", timedelta(seconds=timeout), size, rank
            )
        pipe.send_bytes(cloudpickle.dumps((function(*args), None)))
    except BaseException as error:
        pipe.send_bytes(cloudpickle.dumps((error, f"rank {rank}:\n{traceback.format_exc()}")))
    else:
        if dist.is_initialized():
            dist.destroy_process_group()


def _collect(processes, pipes, deadline):
    results = {}
    while waiting := [pipe for pipe in pipes if pipe not in results]:
        ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
        if not ready:
            _fail_as_hung(processes, {pipes.index(pipe): r for pipe, r in results.items()})
        for pipe in ready:
            results[pipe] = _receive(pipe)
    for process, pipe in zip(processes, pipes, strict=True):
        process.join(max(deadline - time.monotonic(), 0))
        if process.exitcode is None:
            _fail_as_hung(processes, "all of them, but one did not exit")
        if process.exitcode != 0 or isinstance(results[pipe], Died):
            results[pipe] = Died(process.exitcode)
    return [results[pipe] for pipe in pipes]


def _receive(pipe):
    try:
        result, trace = cloudpickle.loads(pipe.recv_bytes())
    except EOFError:
        return Died(0)
    if trace is not None:
        result.__cause__ = RemoteTraceback(trace)
    return result


def _fail_as_hung(processes, finished):
    for process in filter(multiprocessing.Process.is_alive, processes):
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGUSR1)
        time.sleep(0.1)
    raise AssertionError(f"the ranks hung, and their stacks are in stderr. Finished: {finished}")
