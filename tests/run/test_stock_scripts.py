"""Scripts for torchrun and stock DDP reach stock's weights under `brigade run`, with no edit.

Each runs under one launcher here. bench/stock_scripts.py checks each under all of them.
"""

import pytest
import torch
from support import ranks
from support.monitoring import read_csv
from support.stock import SCRIPTS, on_stock


@pytest.mark.parametrize(
    ("script", "launcher", "options"),
    [
        pytest.param("like_nanogpt", "mpirun", [], marks=ranks.needs_mpi),
        ("like_mingpt", "torchrun", ["-m"]),
        ("like_timm", "python", ["-n", "2", "--optim"]),
        ("like_imagenet", "python", []),
        ("like_lora", "python", ["-n", "2", "--bucket-tensors", "3"]),
        pytest.param("with_trainer", "mpirun", [], marks=ranks.needs_mpi),
        ("with_accelerate", "torchrun", ["--optim"]),
        ("with_ignite", "python", ["-n", "2"]),
        ("with_lightning", "python", ["-n", "2", "--optim"]),
    ],
)
def test_a_script_reaches_stocks_weights(script, launcher, options, tmp_path):
    command = [script if "-m" in options else SCRIPTS / f"{script}.py", "--out", tmp_path / "ours"]
    if script == "like_imagenet":
        command += ["--spawn", "2", "--dist-url", f"file://{tmp_path}/store"]
    run = ["-m", *["--"] * (launcher == "torchrun"), "brigade", "run"]
    words = *run, "--monitor", tmp_path / "run", *options, *command
    job = ranks.launch(launcher, 2, *words, env={"PYTHONPATH": str(SCRIPTS)}, deadline=300)
    assert job.returncode == 0, job.stderr
    assert job.stderr.count("brigade run:") == 1, job.stderr

    ours, stock = torch.load(tmp_path / "ours"), on_stock(script, tmp_path / "stock")
    assert "brigade" in ours["wrapper"]
    assert (ours["backend"], ours["ranks"]) == ("gloo", 2)
    assert ours["optimizer"] == stock["optimizer"]
    tolerance = 1e-5 if "--optim" in options else 0
    torch.testing.assert_close(ours["weights"], stock["weights"], rtol=tolerance, atol=tolerance)
    for name in "stats.csv", "scalars.csv":
        assert {int(row["step"]) for row in read_csv(tmp_path / "run" / name)} == {*range(1, 7)}
    assert read_csv(tmp_path / "run/timings.csv")
