"""Jobs under the real launchers, on hosts that are network namespaces and that each have a docker0.

scripts/cluster-check runs some again, with TEST_MPIEXEC set to other MPIs' launchers.
"""

import json
import os
import re
import sys
from pathlib import Path

import pytest
from support import ranks

SCRIPT = Path(__file__).with_name("trained.py")
MANUAL = Path(__file__).parents[2] / "docs/launching.md"
MPIEXEC = os.environ.get("TEST_MPIEXEC", "mpirun")


def on_hosts(launcher, layout, *command, **env):
    env |= {"HOST_LAUNCHER": launcher, "HOST_RANKS": layout, "HOST_DOCKER": "1"}
    return ranks.on_hosts(*command, env={"BRIGADE_LOG": "info", "BRIGADE_TIMEOUT": "90", **env})


def seen(job, folder, key):
    """That value of each rank's."""
    assert job.returncode == 0, job.stdout + job.stderr
    first = json.loads((folder / "0.json").read_text())
    return [json.loads((folder / f"{r}.json").read_text())[key] for r in range(first["size"])]


def test_the_manuals_batch_script_trains_on_two_nodes(tmp_path, monkeypatch):
    (script,) = re.findall(r"```sh\n(#!/bin/bash\n#SBATCH.*?)```", MANUAL.read_text(), re.S)
    (tmp_path / "train.sbatch").write_text(script)
    (tmp_path / "train.py").symlink_to(SCRIPT)
    monkeypatch.chdir(tmp_path)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    job = on_hosts("sbatch", "2 2", "train.sbatch", tmp_path, "init", PATH=path)
    assert seen(job, tmp_path, "host") == ["host1", "host1", "host2", "host2"]
    assert seen(job, tmp_path, "interface") == ["wire"] * 4
    assert "shm within 2 hosts and gloo between them" in job.stdout


def test_slurm_may_put_rank_0_on_any_host(tmp_path):
    (tmp_path / "hosts").write_text("host2\nhost1\n")
    command = "--distribution=arbitrary", sys.executable, SCRIPT, tmp_path, "init"
    job = on_hosts("srun", "1 1", *command, SLURM_HOSTFILE=str(tmp_path / "hosts"))
    assert seen(job, tmp_path, "host") == ["host2", "host1"]
    assert seen(job, tmp_path, "address") == ["host2"] * 2


@pytest.mark.parametrize("start", ["restart", "init_process_group", "patch", "lightning"])
def test_however_the_group_starts_under_torchrun_the_hosts_find_each_other(start, tmp_path):
    restarts = int(start == "restart")
    command = sys.executable, f"--max-restarts={restarts}", SCRIPT, tmp_path, start
    job = on_hosts("torchrun", "1 1", *command)
    assert seen(job, tmp_path, "interface") == ["wire"] * 2
    assert seen(job, tmp_path, "restarts") == [restarts] * 2


@ranks.needs_mpi
@pytest.mark.parametrize(("layout", "threads"), [("2 1", "multiple"), ("1 1 1", "serialized")])
def test_mpi_carries_the_buckets_and_the_backend_past_docker0(layout, threads, tmp_path):
    command = sys.executable, SCRIPT, tmp_path, "init"
    job = on_hosts(MPIEXEC, layout, *command, BRIGADE_MPI_THREADS=threads)
    assert seen(job, tmp_path, "mpi threads") == [threads] * 3
    assert re.search(r"go over (shm within 2 hosts and )?mpi", job.stderr)
    assert re.search(r"moves host tensors through (shm within 2 hosts and )?mpi", job.stderr)


@ranks.needs_mpi
def test_interfaces_that_a_file_gives_open_mpi_are_left_alone(tmp_path):
    (tmp_path / ".openmpi").mkdir()
    (tmp_path / ".openmpi/mca-params.conf").write_text("btl_tcp_if_include = wire\n")
    job = on_hosts(MPIEXEC, "1 1", sys.executable, SCRIPT, tmp_path, "init", HOME=str(tmp_path))
    assert seen(job, tmp_path, "size") == [2, 2]


@ranks.needs_mpi
def test_a_rank_that_leaves_early_ends_the_waits_on_mpi():
    script = """if True:
        import brigade, torch.distributed as dist
        brigade.init()
        try:
            dist.get_rank() or dist.barrier()
        except brigade.PeerError as error:
            print(error)
    """
    job = on_hosts(MPIEXEC, "1 1", sys.executable, "-c", script)
    assert re.search("rank 0 .* but rank 1 has left", job.stdout), job.stdout + job.stderr


@ranks.needs_mpi
def test_a_launcher_that_speaks_only_pmix_is_joined(tmp_path):
    forget = [f"--unset=OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK")]
    job = on_hosts("mpirun", "1 1", "env", *forget, sys.executable, SCRIPT, tmp_path, "init")
    assert seen(job, tmp_path, "host") == ["host1", "host2"]


@pytest.mark.parametrize(
    "variables",
    [
        {"MV2_COMM_WORLD_RANK": "0", "MV2_COMM_WORLD_SIZE": "2"},
        {"PALS_RANKID": "0"},
        {"PALS_RANKID": "1"},
    ],
)
def test_a_launcher_that_our_mpi_does_not_know_is_an_error(variables):
    job = ranks.launch("python", 1, "-c", "import brigade; brigade.init()", env=variables)
    assert job.returncode == 1
    assert re.search("UsageError: .*(but MPI sees rank 0 of 1|cannot use MPI)", job.stderr)


@pytest.mark.alone
def test_the_doctor_names_a_slow_link():
    command = sys.executable, "-m", "brigade", "doctor"
    job = on_hosts("torchrun", "1 1 1", *command, HOST_RATE="- 150mbit -")
    rows = re.findall(r"network +(host\d): ([\d.]+) Gbit/s, [\d,]+ us a trip, (.*)", job.stdout)
    assert [(host, interface) for host, _, interface in rows] == [
        (f"host{n}", f"Gloo on wire 10.9.0.{n}/24") for n in (1, 2, 3)
    ], job.stdout + job.stderr
    assert float(rows[1][1]) <= 0.16
    assert re.findall("problem: the link (.*) carries", job.stdout) == ["of host2"]
