"""brigade doctor, and the check that brigade fits the installed torch."""

import dataclasses
import subprocess
import sys

import pytest
from support import ranks

from brigade._cli import main
from brigade._doctor.facts import Facts
from brigade._doctor.links import Link, slow_links
from brigade._doctor.problems import problems

HEALTHY = Facts(
    versions="brigade 1",
    mpi="3.1",
    cuda="13.0",
    instruction_set="AVX2",
    launcher="mpirun",
    machine=("a", "boot"),
    enclosure=(1000, 7),
    cores=frozenset(range(16)),
    machine_cores=16,
    threads=8,
    has_driver=False,
    gpus=(),
    gpu="",
)
GPU = {"has_driver": True, "gpus": ("H100",), "gpu": "uuid"}


def job(*changes):
    return [dataclasses.replace(HEALTHY, **change) for change in changes]


@pytest.mark.parametrize(
    "facts",
    [
        job({}, {}),
        job({"cores": frozenset(range(8))}, {"cores": frozenset(range(8, 16))}),
        job({"threads": 1}, {"threads": 1}),
        job(*[{"threads": 1, "cores": frozenset([core])} for core in range(16)]),
        job({"threads": 16}, {"threads": 16, "machine": ("b", "boot"), "enclosure": (0, 8)}),
        job(GPU, {**GPU, "gpu": "another"}),
    ],
)
def test_a_healthy_job_has_no_problem(facts):
    assert problems(facts) == []


@pytest.mark.parametrize(
    ("facts", "who", "cure"),
    [
        (job(*[{"threads": 1, "cores": frozenset([c])} for c in (0, 1)]), "ranks 0-1", "--bind-to"),
        (
            job({"cores": frozenset(range(4))}, {"cores": frozenset(range(8, 16))}),
            "rank 0",
            "-task 8",
        ),
        (job({"threads": 16}, {"threads": 16}), "ranks 0-1", "OMP_NUM_THREADS=8"),
        (job(*[{"threads": 1}] * 17), "ranks 0-16", "at most 16"),
        (job({}, {"versions": "brigade 2"}), "rank 1", "same versions"),
        (job({}, {"enclosure": (1000, 8)}), "rank 1", "one container"),
        (job({"instruction_set": "scalar"}), "rank 0", "CPU model"),
        (job({"loses_ucx": True}), "rank 0", "BRIGADE_MPI_THREADS=serialized"),
        (job({"has_driver": True}), "rank 0", "CUDA_VISIBLE_DEVICES"),
        (job({**GPU, "cuda": ""}), "rank 0", "CUDA_HOME"),
        (job(GPU, GPU), "ranks 0-1", "one rank for each GPU"),
        (job({**GPU, "launches_block": True}), "rank 0", "CUDA_LAUNCH_BLOCKING"),
    ],
)
def test_a_problem_is_told_once_with_its_ranks_and_its_cure(facts, who, cure):
    (problem,) = problems(facts)
    assert problem.startswith(f"{who}: ")
    assert cure in problem


@pytest.mark.parametrize(
    ("gigabits", "blamed"),
    [
        ([25, 24, 20, 25], []),
        ([25, 1, 25, 25], ["between b and c carries 1"]),
        ([25, 1, 1, 25], ["of c carries 1"]),
        ([1, 1, 25], ["of b carries 1"]),
    ],
)
def test_a_slow_link_is_told_from_a_slow_host(gigabits, blamed):
    hosts = len(gigabits)
    ring = [Link((h, (h + 1) % hosts), rate / 8e-9, 1e-5) for h, rate in enumerate(gigabits)]
    found = slow_links(list("abcd"[:hosts]), ring)
    assert [problem.partition(" Gbit")[0].removeprefix("the link ") for problem in found] == blamed


@pytest.mark.parametrize(
    ("launcher", "size", "transport", "words"),
    [
        ("python", 1, "", "all ranks are on one host"),
        ("mpirun", 2, "mpi", "mpi (BRIGADE_TRANSPORT"),
    ],
)
def test_the_doctor_verifies_an_allreduce(launcher, size, transport, words):
    environment = {"BRIGADE_TRANSPORT": transport, "CUDA_VISIBLE_DEVICES": ""}
    result = ranks.launch(launcher, size, "-m", "brigade", "doctor", env=environment)
    assert result.stdout.count("verified") == 1, result.stderr
    assert words in result.stdout
    assert (result.returncode != 0) == ("problem:" in result.stdout)


@pytest.mark.parametrize("command", ["", "bench", "doctor", "report", "trace"])
def test_every_help_has_an_example(command, capsys):
    with pytest.raises(SystemExit):
        main([*command.split(), "--help"])
    assert f"brigade {command}" in capsys.readouterr().out.partition("example:")[2]


def test_a_timeout_that_makes_no_sense_is_refused(capsys):
    assert main(["doctor", "--timeout", "nan"]) == 1
    assert "--timeout must be" in capsys.readouterr().err


def test_another_torch_is_refused_with_the_cure():
    script = "import torch; torch.__version__ = '9.1.0+cpu'; import brigade"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "but torch 9.1.0 is installed" in result.stderr
    assert "pip install torch==2." in result.stderr
