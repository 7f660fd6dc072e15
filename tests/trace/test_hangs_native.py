"""Trouble in a C++ job of real processes, on shm, on MPI and on simulated GPUs."""

import contextlib
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest

BUILD = Path(__file__).parents[2] / "build"
PROGRAM = BUILD / "bin" / "troubled-rank"
NEEDS = {"mpi": "brigade-bench", "nccl": "cuda-tests"}  # built only with MPI, and with CUDA

# For each trouble: the error's types, and what it says. Only the first three need the timeout.
TROUBLES = {
    "stopped": ("TimeoutError|PeerError", r"rank {v} \(host .*, pid \d+\) is frozen"),
    "inside": (
        "TimeoutError|PeerError",
        r"rank {v} \(.*\) is alive, in backward of step 3\. Its bucket 1 still lacks middle\.",
    ),
    "outside": (
        "TimeoutError|PeerError",
        r"rank {v} \(.*\) is alive, outside backward, after step 2",
    ),
    "deadlocked": (
        "TimeoutError|PeerError",
        r"(?s)rank {v} \(.*\) is busy in allgather.* a deadlock",
    ),
    "killed": ("PeerError", r"rank {v} \(host .*, pid \d+\) has died"),
    "exits": ("PeerError", r"rank {v} \(host .*, pid \d+\) has exited"),
    "raises": ("PeerError", r"rank {v} gave up: its reducer was destroyed"),
    "mismatched": (
        "MismatchError",
        r"(?s)(?=.*1000 x fp32, /3)(?=.*rank {v} is in [^(]*\(1000 x fp32, /1)",
    ),
}
SLOW = ["stopped", "inside", "outside"]


@contextlib.contextmanager
def job(carrier, trouble, victim, folder, timeout):
    if not PROGRAM.exists() or not (BUILD / "bin" / NEEDS.get(carrier, PROGRAM.name)).exists():
        pytest.skip(f"needs a build of the tests with {carrier}")
    folder.mkdir()
    command = [PROGRAM, carrier, trouble, str(victim), folder]
    if carrier == "mpi":
        mpirun = [shutil.which("mpirun"), "-np", "3", "--oversubscribe", "--enable-recovery"]
        commands = [[*mpirun, "--bind-to", "none", *command]]
    else:
        commands = [[*command, str(rank)] for rank in range(3)]
    env = {**os.environ, "BRIGADE_TIMEOUT": str(timeout), "BRIGADE_TRACE_DIR": f"{folder}/trace"}
    with (folder / "log").open("w") as log:
        processes = [subprocess.Popen(words, env=env, stdout=log, stderr=log) for words in commands]
    try:
        yield processes
    finally:
        for process in processes:
            process.terminate() if carrier == "mpi" else process.kill()


def read_when_written(path):
    deadline = time.monotonic() + 40
    while not path.exists():
        assert time.monotonic() < deadline, f"no {path}:\n{path.with_name('log').read_text()}"
        time.sleep(0.02)
    return path.read_text()


@pytest.mark.parametrize("carrier", ["shm", "mpi", "nccl"])
def test_every_survivor_names_the_victim(carrier, tmp_path):
    # The jobs mostly sleep, so each starts once the last is in trouble. Rank 0 is often the victim.
    victims = dict(zip(TROUBLES, [0, 1, 2, 1, 0, 1, 0, 2], strict=True))
    started = []
    with contextlib.ExitStack() as jobs:
        for trouble, victim in victims.items():
            timeout = 4 if trouble in SLOW else 600
            started += jobs.enter_context(
                job(carrier, trouble, victim, tmp_path / trouble, timeout)
            )
            read_when_written(tmp_path / trouble / "struck")
        for trouble, victim in victims.items():
            types, words = TROUBLES[trouble]
            for rank in {0, 1, 2} - {victim}:
                outcome = read_when_written(tmp_path / trouble / f"outcome-{rank}")
                assert re.match(f"({types}): ", outcome), (trouble, outcome)
                assert re.search(words.format(v=victim), outcome), (trouble, outcome)
    for process in started:
        process.wait(30)


def test_a_stuck_gpu_ends_the_process_before_it_can_read_the_gradient(tmp_path):
    with job("nccl", "gpu", 1, tmp_path / "job", 4) as processes:
        assert [process.wait(60) for process in processes] == [1, 1, 1]
    assert not list((tmp_path / "job").glob("outcome-*"))
    log = (tmp_path / "job" / "log").read_text()
    assert log.count("The process ends here") == 3
    assert "is not getting through nccl" in log
