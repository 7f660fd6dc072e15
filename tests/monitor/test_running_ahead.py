"""On a GPU the monitor checks a step as the next one begins. Here the CPU stands in for it."""

import math
import textwrap

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.monitoring import Known, logged, read_csv

import brigade
from brigade._monitor import gradients, later


def start(ahead=True, fused=False, **options):
    later.runs_behind = lambda _: ahead
    model = brigade.DistributedDataParallel(Known())
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    return model, optimizer, brigade.Monitor(model, optimizer, **options)


def step(model, optimizer, number, poison=None):
    optimizer.zero_grad()
    model(number, poison if dist.get_rank() == 1 else None).backward()
    optimizer.step()


def count_waits():
    waits, take = [], gradients._take_fused
    gradients._take_fused = lambda *arguments: waits.append(1) or take(*arguments)
    return waits


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("watch", [["grad"], ["grad", "local_grad", "update", "activation"]])
def test_the_files_are_those_of_a_monitor_that_waits(tmp_path, fused, watch):
    def work(ahead):
        options = {"out": tmp_path / str(ahead), "watch": watch, "every": 2, "eps": 0.05}
        model, optimizer, monitor = start(ahead, fused, **options)
        scaler = torch.amp.GradScaler("cpu", init_scale=8, growth_interval=3)
        for number in range(40):
            optimizer.zero_grad()
            overflows = number in (4, 5, 11) and dist.get_rank() == 1
            loss = model(number, {"c": math.inf} if overflows else None)
            scaler.scale(loss * (1000 if number == 35 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            if number % 5 == 0 and dist.get_rank() == 0:
                monitor.latest()
        monitor.close()

    for ahead in (False, True):
        ranks.run(work, 2, ahead)
    assert [row["kind"] for row in read_csv(tmp_path / "True" / "alerts.csv")] == ["spike"]
    for file in (tmp_path / "False").iterdir():
        if file.name in (".lock", "timings.csv"):  # which have the pid and the clock
            continue
        assert (tmp_path / "True" / file.name).read_text() == file.read_text(), file.name


def test_a_step_does_not_wait_for_its_own_figures_or_for_the_loss_scale():
    def work():
        model, optimizer, monitor = start(fused=True)
        waits = count_waits()
        scaler = torch.amp.GradScaler("cpu")
        for number in range(1, 4):
            scaler.scale(model(number)).backward()
            scaler.get_scale = None  # from now on it would wait
            scaler.step(optimizer)
            scaler.update()
            assert len(waits) == number - 1
        assert {record.step for record in monitor.latest()} == {3}
        assert len(waits) == 3

    ranks.run(work, 2)


def test_a_nan_is_told_at_the_next_step_with_its_own_number_and_its_origin():
    def work():
        model, optimizer, _ = start()
        with logged() as lines:
            step(model, optimizer, 1, {"c": math.nan})
            assert lines == []
            step(model, optimizer, 2)
        return lines

    told = "step 1: rank 1 produced a NaN, first in the gradient of c.weight."
    told += " If forward made it, watching activation names the module."
    assert ranks.run(work, 2) == [[told], []]


def test_if_one_rank_has_on_alert_all_look_before_the_update():
    def work():
        alerts = []
        model, optimizer, _ = start(on_alert=alerts.append if dist.get_rank() == 0 else None)
        step(model, optimizer, 1, {"c": math.nan})
        return [alert.ranks for alert in alerts]

    assert ranks.run(work, 2) == [[(1,)], []]


def test_raising_still_comes_before_the_update():
    def work():
        model, optimizer, _ = start(on_nonfinite="raise")
        with pytest.raises(brigade.NonFiniteError):
            step(model, optimizer, 1, {"c": math.nan})
        assert all(p.isfinite().all() for p in model.parameters())

    ranks.run(work, 2)


def test_the_last_step_of_a_script_that_never_closes_is_recorded_and_checked(tmp_path):
    program = f"""
        import math, brigade
        from monitor.test_running_ahead import start, step
        brigade.init()
        model, optimizer, _ = start(out={str(tmp_path)!r})
        step(model, optimizer, 1)
        step(model, optimizer, 2, {{"c": math.nan}})
    """
    (script := tmp_path / "train.py").write_text(textwrap.dedent(program))
    finished = ranks.launch("torchrun", 2, str(script))
    assert finished.returncode == 0, finished.stderr
    assert "step 2: rank 1 produced a NaN" in finished.stdout + finished.stderr
    assert {row["step"] for row in read_csv(tmp_path / "stats.csv")} == {"1", "2"}
    assert [row["step"] for row in read_csv(tmp_path / "alerts.csv")] == ["2"]
