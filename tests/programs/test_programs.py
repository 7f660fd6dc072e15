"""The demo, the C++ example and brigade-bench, as a user starts them."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from support import ranks

from brigade._report.run import read_run

ROOT = Path(__file__).parents[2]


def mpirun(size, program, *arguments, transport="auto"):
    path = ROOT / "build" / "bin" / program
    if not path.exists():
        pytest.skip(f"{program} was not built, as there is no MPI")
    return subprocess.run(
        ["mpirun", "-np", str(size), "--oversubscribe", path, *arguments],
        env={**os.environ, "BRIGADE_TRANSPORT": transport},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )


@ranks.needs_mpi
@pytest.mark.parametrize("transport", ["shm", "mpi"])
def test_the_cpp_example_learns(transport, tmp_path):
    result = mpirun(2, "example-train", tmp_path, transport=transport)
    assert result.returncode == 0, result.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]
    assert losses[-1] < losses[0] / 10
    run = read_run(tmp_path)
    assert run.scalars["loss"].values[-1, 0] == pytest.approx(losses[-1], abs=1e-5)
    assert list(run.figures["grad"]) == ["w1", "b1", "w2", "b2", "(all)"]


@pytest.mark.parametrize(("size", "transport", "dtype"), [(2, "shm", "FP32"), (3, "mpi", "bf16")])
def test_the_benchmark_verifies_and_prints_each_size(size, transport, dtype):
    arguments = "--bucket-mb", "3.5", "--dtype", dtype, "--rounds", "1"
    result = mpirun(size, "brigade-bench", *arguments, transport=transport)
    assert result.returncode == 0, result.stderr
    assert re.search(r"^ *3.5 MiB \|", result.stdout, re.MULTILINE)


@pytest.mark.parametrize(
    ("size", "bucket", "words"),
    [(2, "0", "between 1 B and 2 GiB"), (2, "9 pints", "is not a size"), (1, "1", "mpirun -np 2")],
)
def test_the_benchmark_explains_a_mistake(size, bucket, words):
    result = mpirun(size, "brigade-bench", "--bucket-mb", bucket)
    assert result.returncode == 2
    assert result.stderr.count(words) == 1


@pytest.mark.alone
def test_the_demo_learns_and_a_bf16_wire_stays_within_a_hundredth_of_fp32(tmp_path):
    text = tmp_path / "a text.txt"
    text.write_text((ROOT / "README.md").read_text() * 2, encoding="utf-16")
    arguments = "--steps", "25", "--wire-dtype", "bf16", "--data", text, "--out", tmp_path
    result = ranks.launch(
        "mpirun", 2, ROOT / "docs/examples/train_gpt.py", *arguments, deadline=400
    )
    assert result.returncode == 0, result.stderr
    first, last, stock = map(
        float, re.search(r"(\S+) -> (\S+) .*: (\S+)\)", result.stdout).groups()
    )
    assert "blocks.0.qkv.1.weight" in (tmp_path / "report.html").read_text()
    assert not (tmp_path / "alerts.csv").exists() and "warning" not in result.stderr
    assert last < first - 1
    assert last == pytest.approx(stock, rel=0.01)
    assert 0 < float(result.stdout.split()[-1]) < 0.05  # the weights differ, by the rounding only
