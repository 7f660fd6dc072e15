"""brigade.init() under each launcher. Variables stand in for srun: test_clusters.py has Slurm."""

import json
import os
import socket
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import ranks

import brigade

SCRIPT = Path(__file__).with_name("launched.py")


def seen_by_ranks(job, folder, size):
    assert job.returncode == 0, job.stdout + job.stderr
    assert job.stdout.count("ended") == size
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]


def total():
    dist.all_reduce(tensor := torch.tensor([dist.get_rank() + 1]))
    return tensor.item()


def as_launcher(**variables):
    """Swaps the variables of ranks.run for these, in which {rank} stands for the rank."""
    rank = os.environ.pop("RANK")
    del os.environ["WORLD_SIZE"]
    os.environ.update({name: str(value).format(rank=rank) for name, value in variables.items()})
    return int(rank)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@ranks.needs_mpi
def test_mpirun(tmp_path):
    job = ranks.launch("mpirun", 2, SCRIPT, tmp_path, "plain")
    assert seen_by_ranks(job, tmp_path, 2) == [
        {"totals": [3, 3], "mpi": True, "env": [rank, "2", rank, "2", "0", "127.0.0.1"]}
        for rank in "01"
    ]


@ranks.needs_mpi
def test_mpirun_ends_the_job_when_a_rank_raises(tmp_path):
    job = ranks.launch("mpirun", 2, SCRIPT, tmp_path, "fail")
    assert job.returncode == 1
    assert "rank 1 fails" in job.stderr


@ranks.needs_mpi
def test_mpirun_on_hosts_whose_names_lead_nowhere(tmp_path):
    job = ranks.on_hosts(sys.executable, SCRIPT, tmp_path, "plain")
    assert seen_by_ranks(job, tmp_path, 4) == [
        {"totals": [10, 10], "mpi": True, "env": [rank, "4", local, "2", host, "10.9.0.1"]}
        for rank, local, host in zip("0123", "0101", "0011", strict=True)
    ]


def test_torchrun_with_a_restart(tmp_path):
    job = ranks.launch("torchrun", 2, "--max-restarts=1", SCRIPT, tmp_path, "restart")
    assert seen_by_ranks(job, tmp_path, 2) == [
        {"totals": [3, 3], "mpi": False, "env": [rank, "2", rank, "2", "0", "127.0.0.1"]}
        for rank in "01"
    ]


def test_srun():
    def work(job):
        rank = as_launcher(
            SLURM_PROCID="{rank}",
            SLURM_LOCALID="{rank}",
            SLURM_STEP_NUM_TASKS=3,
            SLURM_JOB_ID=job,
            SLURM_STEP_ID=0,
            SLURM_STEP_NODELIST="node7",
        )
        brigade.init()
        assert dist.get_rank() == rank == int(os.environ["LOCAL_RANK"])
        return total()

    assert ranks.run(work, 3, os.getpid(), backend=None) == [6, 6, 6]


def test_plain_python_is_one_rank_even_in_a_batch_job():
    def work():
        as_launcher(SLURM_PROCID=0, SLURM_NTASKS=8, SLURM_JOB_ID=5)
        brigade.init()
        brigade.init()
        with pytest.raises(brigade.UsageError, match='already initialised, on "brigade"'):
            brigade.init(timedelta(seconds=5))
        return dist.get_backend(), dist.get_world_size(), total()

    assert ranks.run(work, 1, backend=None) == [("brigade", 1, 1)]


def test_the_exported_variables_serve_torchs_own_init():
    def work(port):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        brigade.init()
        dist.destroy_process_group()
        dist.init_process_group("brigade")
        return total()

    assert ranks.run(work, 2, free_port(), backend=None) == [3, 3]


@pytest.mark.parametrize(
    ("argument", "variable", "seconds"), [(None, "", 1800), (None, "7.5", 7.5), (1800, "7", 1800)]
)
def test_the_timeout_is_the_argument_or_else_the_variable(argument, variable, seconds):
    def work():
        brigade.init(argument and timedelta(seconds=argument))
        return dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout.total_seconds()

    assert ranks.run(work, 1, backend=None, env={"BRIGADE_TIMEOUT": variable}) == [seconds]


@pytest.mark.parametrize("timeout", [30, timedelta(0)])
def test_a_bad_timeout_is_refused(timeout):
    with pytest.raises(brigade.UsageError, match=r"positive datetime\.timedelta"):
        brigade.init(timeout)


@pytest.mark.parametrize(
    ("rank", "words"), [(0, "ranks 1-2 did not arrive"), (1, "did not reach rank 0 at 127.0.0.1")]
)
def test_peers_that_never_come_are_named(rank, words):
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "BRIGADE_TIMEOUT": "0.3"}
    env |= {"RANK": str(rank), "WORLD_SIZE": "3"}
    with pytest.raises(brigade.TimeoutError, match=words):
        ranks.run(brigade.init, 1, backend=None, env=env)


def test_a_port_in_use_is_explained():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(taken.getsockname()[1])}
        with pytest.raises(brigade.UsageError, match="Set MASTER_PORT to a free port"):
            ranks.run(brigade.init, 1, backend=None, env=env | {"WORLD_SIZE": "2"})


def test_mpirun_without_mpi_needs_an_address():
    def work(port):
        sys.modules["brigade._mpi"] = None  # importing it fails
        as_launcher(OMPI_COMM_WORLD_RANK="{rank}", OMPI_COMM_WORLD_SIZE=2)
        with pytest.raises(brigade.UsageError, match="set MASTER_ADDR and MASTER_PORT"):
            brigade.init()
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        brigade.init()
        return total()

    assert ranks.run(work, 2, free_port(), backend=None) == [3, 3]
