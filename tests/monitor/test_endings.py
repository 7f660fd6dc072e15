"""However a job ends, the folder has all its steps, and the report says what happened."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.monitoring import Known

import brigade
from brigade._monitor import later
from brigade._report.page import render
from brigade._report.run import read_run


def three_steps(out):
    model = brigade.DistributedDataParallel(Known())
    optimizer = torch.optim.Adam(model.parameters())
    monitor = brigade.Monitor(model, optimizer, out=out)
    for step in (1, 2, 3):
        model(step).backward()
        optimizer.step()
        monitor.log(loss=torch.tensor(0.5))
    return model, monitor


def ending_of(out):
    """The alerts' kinds and messages."""
    run = read_run(out)
    assert run.figures["grad"]["(all)"].steps.tolist() == [1, 2, 3]
    assert run.scalars["loss"].steps.tolist() == [1, 2, 3]
    assert all(alert.step == 3 for alert in run.alerts)
    return {alert.kind: alert.message for alert in run.alerts}


def await_file(path):
    deadline = time.monotonic() + 60
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.02)


@pytest.mark.any_device
def test_a_peers_death_is_an_alert_though_the_survivor_is_killed_too(tmp_path):
    def work():
        model, _ = three_steps(tmp_path)
        if dist.get_rank() == 1:
            await_file(tmp_path / "waits")
            os.kill(os.getpid(), signal.SIGKILL)
        loss = model(4)
        loss.item()
        (tmp_path / "waits").touch()
        with pytest.raises(brigade.PeerError):
            loss.backward()
        os.kill(os.getpid(), signal.SIGTERM)

    assert ranks.outcomes(work, 2) == [ranks.Died(-15), ranks.Died(-9)]
    ending = ending_of(tmp_path)
    assert list(ending) == ["death"] and "has died" in ending["death"]
    assert "has died" in "".join(render([read_run(tmp_path)]))


@pytest.mark.any_device
def test_a_hang_is_an_alert_while_the_rank_is_still_stuck(tmp_path):
    def work():
        model, monitor = three_steps(tmp_path)
        ending = None
        if dist.get_rank() == 1:
            await_file(tmp_path / "alerts.csv")
            time.sleep(0.1)  # the file comes before its row
            ending = ending_of(tmp_path)
        model(4).backward()
        monitor.close()
        return ending

    ending = ranks.run(work, 2, timeout=6)[1]
    assert list(ending) == ["hang"] and "rank 1" in ending["hang"]


@pytest.mark.parametrize("how", ["killed", "raises", "exits"])
def test_a_rank_that_ends_by_itself_leaves_all_its_steps(how, tmp_path):
    kept = []

    def work():
        _, monitor = three_steps(tmp_path)
        kept.append(monitor)
        if how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "raises":
            with monitor:
                raise ValueError("a bad batch\nof several lines")

    ranks.outcomes(work, 1)
    ending = ending_of(tmp_path)
    if how == "killed":
        assert list(ending) == ["unfinished"] and "killed by a signal" in ending["unfinished"]
    elif how == "raises":
        assert ending == {"error": "rank 0 ended the run with ValueError: a bad batch"}
    else:
        assert ending == {}


def test_a_step_that_is_left_to_the_gpu_is_written_though_no_other_follows(tmp_path):
    kept = []

    def work():
        later.runs_behind = lambda _: True  # the CPU stands in for a GPU
        kept.append(three_steps(tmp_path))
        deadline = time.monotonic() + 30
        while (tmp_path / "stats.csv").read_text().count("(all)") < 3:
            assert time.monotonic() < deadline
            time.sleep(0.02)
        os.kill(os.getpid(), signal.SIGKILL)

    assert ranks.outcomes(work, 1) == [ranks.Died(-9)]
    assert read_run(tmp_path).figures["grad"]["(all)"].steps.tolist() == [1, 2, 3]


def test_a_run_inside_an_except_block_has_not_ended_with_that_exception(tmp_path):
    def work():
        try:
            (tmp_path / "checkpoint").read_bytes()
        except FileNotFoundError:
            three_steps(tmp_path)[1].close()

    ranks.run(work, 1)
    assert ending_of(tmp_path) == {}
