"""Whole jobs on GPUs, as a user starts them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import gpus, ranks, simulation
from support.monitoring import read_csv
from support.stock import SCRIPTS, on_stock

pytestmark = gpus.MARKS

ROOT = Path(__file__).parents[2]
RUN = "-m", "brigade", "run"


def arguments(script, folder):
    words = SCRIPTS / f"{script}.py", "--backend", "nccl", "--out", folder / "ours"
    return "--monitor", folder / "run", *words


def assert_reaches(stock, job, folder):
    assert job.returncode == 0, job.stderr
    assert job.stderr.count("brigade run:") == 1, job.stderr
    ours = torch.load(folder / "ours", map_location="cpu")
    assert "brigade" in ours["wrapper"]
    assert (ours["device"], ours["ranks"]) == ("cuda", stock["ranks"])
    torch.testing.assert_close(ours["weights"], stock["weights"], rtol=1e-5, atol=1e-5)
    assert {int(row["step"]) for row in read_csv(folder / "run/stats.csv")} == {*range(1, 7)}


@pytest.fixture(scope="module")
def stock_on_eight(tmp_path_factory):
    return on_stock("on_gpus", tmp_path_factory.mktemp("stock") / "weights", "nccl", 8)


@gpus.needs(8)
def test_eight_ranks_of_a_script_for_nccl_reach_stocks_weights(stock_on_eight, tmp_path):
    job = ranks.launch("python", 1, *RUN, "-n", 8, *arguments("on_gpus", tmp_path), deadline=400)
    assert_reaches(stock_on_eight, job, tmp_path)


@simulation.only_simulated  # real hosts would not share their cards
@gpus.needs(8)
def test_so_do_two_hosts_that_use_four_of_their_eight_cards(stock_on_eight, tmp_path):
    env = {"HOST_RANKS": "4 4", "HOST_LAUNCHER": "torchrun"}
    words = "-m", "--", *RUN[1:], *arguments("on_gpus", tmp_path)
    assert_reaches(
        stock_on_eight, ranks.on_hosts(sys.executable, *words, env=env, deadline=400), tmp_path
    )


@gpus.needs(2)
@pytest.mark.parametrize(
    ("script", "framework"), [("with_trainer", "transformers"), ("with_lightning", "lightning")]
)
def test_a_framework_reaches_stocks_weights(script, framework, tmp_path):
    pytest.importorskip(framework)
    job = ranks.launch("python", 1, *RUN, "-n", 2, *arguments(script, tmp_path), deadline=400)
    assert not simulation.take_reports()
    stock = on_stock(script, tmp_path / "stock", "nccl")
    # Lightning wraps on a side stream that nothing waits for, so stock's first broadcast races with
    # its first step. It writes the values that are there already.
    framework == "lightning" and simulation.take_reports()
    assert_reaches(stock, job, tmp_path)


def test_the_readmes_first_command_works_on_a_machine_with_one_card(tmp_path):
    words = "-n", 2, "--monitor", tmp_path, ROOT / "docs/examples/stock.py"
    job = ranks.launch("python", 1, *RUN, *words, env={"CUDA_VISIBLE_DEVICES": "0"})
    assert job.returncode == 0, job.stderr
    assert job.stdout in (ROOT / "README.md").read_text() and "step 300" in job.stdout


@gpus.needs(2)
def test_the_doctor_verifies_an_allreduce_on_the_gpus():
    job = ranks.launch("torchrun", 2, "-m", "brigade", "doctor")
    assert re.search(r"cuda +NCCL", job.stdout) and job.stdout.count("verified") == 2, job.stderr


@gpus.needs(2)
def test_the_demo_learns_as_stock_does(tmp_path):
    words = "--steps", 12, "--out", tmp_path
    job = ranks.launch("torchrun", 2, ROOT / "docs/examples/train_gpt.py", *words, deadline=400)
    assert job.returncode == 0 and "2 ranks on GPUs" in job.stdout + job.stderr, job.stderr
    first, last, stock = map(float, re.search(r"(\S+) -> (\S+) .*: (\S+)\)", job.stdout).groups())
    assert last < first - 0.5 and last == pytest.approx(stock, abs=1e-3)


def mpirun(program, *words):
    if not (path := ROOT / "build/bin" / program).exists():
        pytest.skip(f"{program} is not in build/bin/")
    command = ["mpirun", "-np", "2", "--oversubscribe", path, *words]
    job = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert job.returncode == 0, job.stderr
    return job.stdout


@ranks.needs_mpi
@gpus.needs(2)
def test_the_cpp_example_learns():
    assert float(mpirun("example-train-cuda").split()[-1]) < 1e-4


@ranks.needs_mpi
@gpus.needs(2)
def test_the_benchmark_verifies_its_results():
    assert "4 KiB |" in mpirun(
        "brigade-bench", "--device", "cuda", "--bucket-mb", "4KiB", "--rounds", "1"
    )
