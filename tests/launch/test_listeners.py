"""A job on one host listens only on loopback. Each runs in a network of its own."""

import ctypes
import os
import socket
import subprocess

import pytest
import torch
import torch.distributed as dist
from support import ranks

import brigade
from brigade import _launch
from brigade._cli import main

ADDRESS = "10.9.0.1"  # and the host's name, so that Gloo would choose it
LISTENERS = "ss -ltnH | awk '{print $4}' | sed 's/:[0-9]*$//' | sort -u"


def on_a_host(function):
    def be_host():
        assert ctypes.CDLL(None).unshare(0x44000000) == 0  # CLONE_NEWNET | CLONE_NEWUTS
        subprocess.run(f"ip link set lo up && ip addr add {ADDRESS} dev lo", shell=True, check=True)
        socket.sethostname(ADDRESS)
        os.environ.pop("GLOO_SOCKET_IFNAME", None)
        del os.environ["RANK"], os.environ["WORLD_SIZE"]
        return function()

    ranks.require_namespaces()
    return ranks.run(be_host, 1, backend=None, device="cpu")[0]


def on_two_ranks(variables, start):
    """Returns the addresses that are listened on while a model is wrapped."""
    rank = int((child := os.fork()) == 0)
    try:
        os.environ.update({name: str(value).format(rank=rank) for name, value in variables.items()})
        start()
        model = brigade.DistributedDataParallel(torch.nn.BatchNorm1d(2), None, None)
        model(torch.randn(3, 2)).sum().backward()
        dist.barrier(dist.new_group())
        found = subprocess.getoutput(LISTENERS)
        dist.barrier()
        return found
    finally:
        os._exit(0) if rank else os.waitpid(child, 0)


SRUN = {"SLURM_PROCID": "{rank}", "SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NODELIST": "here"}
SRUN |= {"SLURM_JOB_ID": 1, "SLURM_STEP_ID": 0, "MASTER_ADDR": ADDRESS}
BY_HAND = {"RANK": "{rank}", "WORLD_SIZE": 2, "MASTER_ADDR": "localhost", "MASTER_PORT": 29500}


def as_a_script_that_names_the_host():
    _launch.prepare_script(brigade._C.default_timeout())
    os.environ["MASTER_ADDR"] = ADDRESS
    dist.init_process_group("brigade")


@pytest.mark.parametrize(
    ("variables", "start"),
    [(SRUN, brigade.init), (BY_HAND, brigade.init), (SRUN, as_a_script_that_names_the_host)],
)
def test_the_store_and_gloo(variables, start):
    assert on_a_host(lambda: on_two_ranks(variables, start)) == "127.0.0.1"


def test_the_only_task_of_a_launcher():
    def job():
        os.environ.update({name: str(value).format(rank=0) for name, value in SRUN.items()})
        os.environ["SLURM_STEP_NUM_TASKS"] = "1"
        as_a_script_that_names_the_host()
        return subprocess.getoutput(LISTENERS)

    assert on_a_host(job) == "127.0.0.1"


def test_localhost_is_open_to_a_job_that_has_other_hosts():
    variables = BY_HAND | {"LOCAL_WORLD_SIZE": 1}
    assert "*" in on_a_host(lambda: on_two_ranks(variables, brigade.init))


def test_the_store_of_brigade_run(tmp_path):
    (script := tmp_path / "script.py").write_text(
        f"import os; os.system({f'{LISTENERS} > {tmp_path}/found'!r})"
    )
    assert on_a_host(lambda: main(["run", "-n", "1", str(script)])) == 0
    assert (tmp_path / "found").read_text() == "127.0.0.1\n"
