"""A seeded sample of the scripts that `scripts/soak scripts` runs at length."""

import subprocess
import sys

import pytest
from generator import machine
from support.search import Failure


def test_generated_scripts_get_the_oracles_results():
    tally = machine.run(130, shrink=False)
    assert tally["against stock"] and tally["against one process"]
    assert tally["of brigade run --optim"] and tally["with a monitor"]


def test_generated_loops_get_the_results_of_torchs_optimizers():
    tally = machine.run(70, about="optimizer", shrink=False)
    assert tally["of brigade.optim"] and tally["of brigade run --optim"]
    assert all(tally[f"with {what}"] for what in ("held state", "uneven edits", "a NaN", "a fork"))


def test_the_two_oracles_agree_where_both_apply():
    assert machine.run(30, oracles_only=True, shrink=False)["against stock"] >= 30


def test_a_planted_fault_is_found_and_printed_as_a_program_that_fails(tmp_path):
    no_sync_is_ignored = (
        "import contextlib\n"
        "brigade.DistributedDataParallel.no_sync = lambda self: contextlib.nullcontext()"
    )
    with pytest.raises(Failure) as found:
        machine.run(200, prelude=no_sync_is_ignored, shrink=False)
    file = tmp_path / "program.py"
    file.write_text(str(found.value).partition("This program shows it:")[2])
    run = subprocess.run([sys.executable, file], capture_output=True, text=True, timeout=120)
    assert run.returncode != 0
    assert "AssertionError: Wrong" in run.stderr
