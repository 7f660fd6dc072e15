"""A seeded sample of what `scripts/soak --gpus` runs at length."""

import pytest
from backend import programs
from generator import machine
from support import gpus, simulation
from support.search import Failure

pytestmark = [pytest.mark.gpu, gpus.needs(6)]


def test_generated_scripts_get_the_oracles_results():
    tally = machine.run(60, gpus=True, shrink=False)
    wanted = ["a side stream", "SyncBatchNorm", "a scaler", "record_stream", "a metric"]
    assert all(tally[f"with {what}"] for what in wanted)
    assert tally["against stock"] and tally["against one process"]


def test_generated_loops_get_the_results_of_torchs_optimizers():
    tally = machine.run(15, about="optimizer", gpus=True, shrink=False)
    assert tally["of brigade.optim"] and tally["with held state"]


def test_generated_programs_give_nccls_values():
    tally = programs.run(40, gpus=True, shrink=False)
    assert tally["with a wait on a side stream"] and tally["with a call that is strided"]


@simulation.only_simulated
def test_a_planted_race_is_found():
    with pytest.raises(Failure, match="race"):
        machine.run(
            100, gpus=True, shrink=False, prelude="torch.Tensor.record_stream = lambda *_: None"
        )
