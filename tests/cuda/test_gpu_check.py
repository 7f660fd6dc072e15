"""scripts/gpu-check itself, on a machine whose programs are all stand-ins."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.fixture
def check(tmp_path):
    """Runs a copy of the script. Each keyword is a program, with the shell code that it runs."""
    shutil.copytree(SCRIPTS, tmp_path / "scripts")

    def run(budget=100, **programs):
        tools = {"nvidia_smi": "echo GPU 0; echo GPU 1", "cmake": "", "python3": ""}
        built = {"gpu_tests": "", "brigade_gpu_bench": ""}
        for name, code in ({"compute_sanitizer": ""} | tools | built | programs).items():
            folder = tmp_path / ("build-gpu/bin" if name in built else ".venv/bin")
            folder.mkdir(parents=True, exist_ok=True)
            (program := folder / name.replace("_", "-")).write_text(f"#!/bin/sh\n{code}\n")
            program.chmod(0o755)
        environment = {"PATH": os.environ["PATH"], "BUDGET": str(budget)}
        finished = subprocess.run([tmp_path / "scripts/gpu-check"], env=environment, timeout=100)
        summary = (tmp_path / "gpu-report.txt").read_text().partition("== summary")[2]
        return finished.returncode, summary.splitlines()[1:]

    return run


def named(verdicts, word):
    return [line[9:].partition(" (")[0] for line in verdicts if line.startswith(word)]


def test_a_machine_without_mpi_passes_with_its_skips_listed(check):
    status, verdicts = check()
    assert status == 0
    assert {"engine and kernels", "a step of a transformer", "memcheck"} < set(
        named(verdicts, "passed")
    )
    assert "C++ example: there is no MPI" in named(verdicts, "skipped")


def test_a_failure_is_named_and_the_other_checks_go_on(check):
    status, verdicts = check(python3='case "$*" in *"2/4"*) exit 1;; esac')
    assert status == 1
    assert named(verdicts, "FAILED") == ["the wrapper, against stock DDP, part 3 of 4"]
    assert "synccheck" in named(verdicts, "passed")


@pytest.mark.parametrize("program", ["cmake", "brigade_gpu_bench"])
def test_nothing_is_tried_without_a_build_or_without_cuda(check, program):
    status, verdicts = check(**{program: "exit 1"})
    assert status == 1
    assert set(named(verdicts, "")) <= {"configure", "build", "CUDA runs"}


def test_torchs_tests_do_not_pass_by_skipping(check):
    status, verdicts = check(python3='case "$*" in *cuda*) exit 1;; esac')
    assert (status, named(verdicts, "FAILED")) == (1, ["torch sees a GPU"])
    assert not [name for name in named(verdicts, "") if "the wrapper" in name]


def test_a_hang_ends_with_the_budget_and_the_report_is_written_meanwhile(check, tmp_path):
    hang = 'case "$*" in *gpu_step.py) cp gpu-report.txt so-far; exec sleep 1000;; esac'
    status, verdicts = check(budget=15, python3=hang)
    assert status == 1
    assert named(verdicts, "NO TIME")[:2] == ["a step of a transformer", "pack and mean"]
    assert "passed   CUDA runs" in (tmp_path / "so-far").read_text()
