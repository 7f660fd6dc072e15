"""Runs stay apart, and what the script logs goes with the right step."""

import copy
import ctypes
import json
import math
import os
import resource
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ranks
from support.monitoring import Known, logged, read_csv

import brigade
from brigade import _cli
from brigade._report.run import read_run

VERSION_1 = Path(__file__).parent / "run-1"
VERSION_2 = Path(__file__).parent / "run-2"


class Counting(torch.optim.SGD):
    """Nothing says beforehand that it keeps a count."""

    def step(self):
        super().step()
        entry = self.state[self.param_groups[0]["params"][0]]
        entry["step"] = entry.get("step", 0) + 1


def train(out, steps, make=torch.optim.Adam, state=None, nan_at=None, **options):
    model = Known()
    optimizer = make(model.parameters())
    with logged() as lines, brigade.Monitor(model, optimizer, out=out, **options) as monitor:
        if state is not None:
            optimizer.load_state_dict(state)
        for step in range(1, steps + 1):
            optimizer.zero_grad()
            model(step, {"a": math.nan} if step == nan_at else None).backward()
            optimizer.step()
            monitor.log(**{"two\n99,lines": step})
    return copy.deepcopy(optimizer.state_dict()), lines


def steps_in(out, table="stats.csv"):
    rows = read_csv(out / table)
    return [int(row["step"]) for row in rows if table != "stats.csv" or row["name"] == "(all)"]


def contents(out):
    return {p.name: p.read_bytes() for p in out.iterdir() if p.is_file() and p.name != ".lock"}


@pytest.mark.parametrize("make", [torch.optim.Adam, brigade.optim.AdamW, Counting, torch.optim.SGD])
def test_a_fresh_run_into_a_used_folder_starts_at_step_1_and_loses_nothing(make, tmp_path):
    train(tmp_path, 5, nan_at=5, tensorboard=True)
    (tmp_path / "notes.txt").write_text("mine")
    old = contents(tmp_path)
    _, lines = train(tmp_path, 4, make, every=2)
    assert steps_in(tmp_path) == [2, 4] and steps_in(tmp_path, "scalars.csv") == [1, 2, 3, 4]
    assert contents(tmp_path).keys() == {
        "notes.txt",
        "stats.csv",
        "scalars.csv",
        "checksums.csv",
        "run.json",
    }
    assert {**contents(tmp_path / "previous-1"), "notes.txt": b"mine"} == old
    assert len(lines) == 1 and "previous-1" in lines[0]
    train(tmp_path, 1, make)
    assert steps_in(tmp_path) == [1] and steps_in(tmp_path / "previous-2") == [2, 4]


def test_in_an_old_folder_a_run_with_no_count_goes_on_and_the_log_says_so(tmp_path):
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    _, (line,) = train(tmp_path, 2, torch.optim.SGD)
    assert steps_in(tmp_path)[-2:] == [9, 10] and "after the folder's step 8" in line


@pytest.mark.parametrize("make", [torch.optim.Adam, torch.optim.SGD])
def test_a_resume_supersedes_the_steps_and_alerts_that_it_abandoned(make, tmp_path):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    checkpoint, _ = train(None, 3, make)
    train(tmp_path, 7, make, nan_at=6, tensorboard=True)
    count = {"steps_taken": 3} if make is torch.optim.SGD else {}
    _, (line,) = train(tmp_path, 2, make, checkpoint, tensorboard=True, **count)
    assert steps_in(tmp_path) == steps_in(tmp_path, "scalars.csv") == [1, 2, 3, 4, 5]
    assert steps_in(tmp_path, "alerts.csv") == [] and "superseded-1" in line
    aside = tmp_path / "superseded-1"
    assert steps_in(aside) == steps_in(aside, "scalars.csv") == [4, 5, 6, 7]
    assert steps_in(aside, "alerts.csv") == [6]
    assert json.loads((tmp_path / "run.json").read_text()) == {"version": 3, "step": 5}
    events = accumulator.EventAccumulator(str(tmp_path)).Reload()
    assert [point.step for point in events.Scalars("grad.norm/(all)")] == [1, 2, 3, 4, 5]


def test_a_version_1_folder_is_kept_whole_by_a_fresh_run_and_by_a_resume(tmp_path):
    fresh, resumed = (shutil.copytree(VERSION_1, tmp_path / name) for name in "ab")
    train(fresh, 1)
    for table in VERSION_1.glob("*.csv"):
        assert (fresh / "previous-1" / table.name).read_bytes() == table.read_bytes()

    # It has gone back to a checkpoint once before.
    rows = (VERSION_1 / "stats.csv").read_text().splitlines(True)
    (resumed / "stats.csv").write_text("".join(rows + rows[1:2]))
    old = read_csv(resumed / "stats.csv")
    taken = int(old[0]["step"])
    train(resumed, 1, steps_taken=taken)
    assert read_csv(resumed / "stats.csv")[:-6] == [r for r in old if int(r["step"]) <= taken]
    assert read_csv(resumed / "superseded-1/stats.csv") == [
        r for r in old if int(r["step"]) > taken
    ]


def test_two_jobs_cannot_write_one_folder_and_a_dead_one_holds_nothing(tmp_path):
    def work():
        if os.environ["RANK"] == "0":
            monitor = brigade.Monitor(Known(), out=tmp_path / "run")
            shutil.copytree(tmp_path / "run", tmp_path / "backup")
            (tmp_path / "open").write_text(str(os.getpid()))
            wait_for("refused")
            if os.fork() == 0:  # as a loader's worker that outlives its rank
                wait_for("over")
            (tmp_path / "forked").touch()
            os._exit(bool(monitor) - 1)
        wait_for("open")
        holder = (tmp_path / "open").read_text()
        with pytest.raises(brigade.UsageError, match=rf"another job \(process {holder}.* own out"):
            train(tmp_path / "run", 1)
        (tmp_path / "refused").touch()
        wait_for("forked")
        train(tmp_path / "run", 1)
        (tmp_path / "over").touch()

    def wait_for(name):
        deadline = time.monotonic() + 60
        while not (tmp_path / name).exists() and time.monotonic() < deadline:
            time.sleep(0.01)

    assert ranks.outcomes(work, 2, backend=None) == [ranks.Died(0), None]
    assert steps_in(tmp_path / "run") == [1]


def test_a_later_monitor_of_the_same_process_takes_the_folder_over(tmp_path):
    model = Known()
    earlier = brigade.Monitor(model, out=tmp_path)
    model(1).backward()
    train(tmp_path, 2)
    with logged() as lines, earlier:
        model(2).backward()
    assert steps_in(tmp_path) == [1, 2] and steps_in(tmp_path / "previous-1") == [1]
    assert len(lines) == 1 and "has taken the folder over" in lines[0]


@pytest.mark.parametrize("wrap", [lambda model: model, brigade.DistributedDataParallel])
@pytest.mark.any_device
def test_a_logged_number_goes_with_the_step_whose_forward_ran_last(wrap, tmp_path):
    def work():
        model, calls = wrap(Known()), []
        optimizer = torch.optim.Adam(model.parameters())
        options = {"out": tmp_path, "every": 2, "steps_taken": 10, "on_records": calls.append}
        with brigade.Monitor(model, optimizer, **options) as monitor:
            monitor.log(start=10)
            for step in (11, 12):
                loss = model(step)
                monitor.log(forward=loss * 0 + step)
                loss.backward()
                monitor.log(backward=np.float32(step))
                optimizer.step()
                with torch.no_grad():
                    model(step)
                monitor.log(after=torch.tensor([step]), self=step)
            for bad in ("1", torch.ones(2), None, 1j):
                with pytest.raises(brigade.UsageError, match="but loss is"):
                    monitor.log(fine=1, loss=bad)
            model(13)
            monitor.log(unfinished=13)
        with pytest.raises(brigade.UsageError, match="closed"):
            monitor.log(loss=1)
        return calls, monitor.latest()

    calls, latest = ranks.run(work, 1)[0]
    rows = read_csv(tmp_path / "scalars.csv")
    assert len(rows) == 10 and all(row["step"] == row["value"] for row in rows)
    records = [record for call in calls for record in call]
    scalars = [(r.step, r.name, r.mean) for r in records if r.kind == "scalar"]
    assert scalars == [(int(r["step"]), r["name"], float(r["value"])) for r in rows]
    assert [record for record in records if record.kind != "scalar"] == latest != []


def test_a_given_scaler_is_followed_and_torchs_class_is_left_alone():
    model, scaler, before = Known(), torch.amp.GradScaler("cpu", 64), torch.amp.GradScaler.scale
    optimizer = torch.optim.SGD(model.parameters())
    with brigade.Monitor(model, optimizer, scaler=scaler, on_nonfinite="raise") as monitor:
        assert torch.amp.GradScaler.scale is before
        for poison in ({"a": math.inf}, None):
            optimizer.zero_grad()
            loss = scaler.scale(model(1, poison))
            twin = copy.deepcopy(scaler)
            twin.load_state_dict({**scaler.state_dict(), "scale": 2.0})
            assert twin.scale(torch.ones(())) == 2
            loss.backward()
            scaler.step(optimizer)
            scaler.update()
    record = monitor.latest()[0]
    assert (record.step, record.norm) == (1, pytest.approx(model.a.weight.grad.norm().item()))
    assert "scale" not in vars(scaler)


def two_optimizers(model):
    first, *others = model.parameters()
    return torch.optim.Adam([first]), torch.optim.Adam(others)


def test_numbers_keep_their_step_while_one_of_two_optimizers_sits_out(tmp_path):
    model = Known()
    often, seldom = optimizers = two_optimizers(model)
    with brigade.Monitor(model, optimizers, out=tmp_path) as monitor:
        for step in range(1, 7):
            model(step).backward()
            monitor.log(before=step)
            for optimizer in [often] if step % 3 else [often, seldom]:
                optimizer.step()
            monitor.log(after=step)
    rows = read_csv(tmp_path / "scalars.csv")
    assert len(rows) == 12 and all(row["step"] == row["value"] for row in rows)


def test_optimizers_that_take_turns_resume_at_the_step_of_their_checkpoint(tmp_path):
    def take_turns(rounds, states=()):
        model = Known()
        optimizers = two_optimizers(model)
        for optimizer, state in zip(optimizers, copy.deepcopy(states), strict=False):
            optimizer.load_state_dict(state)
        with brigade.Monitor(model, optimizers, out=tmp_path):
            for optimizer in optimizers * rounds:
                model(1).backward()
                optimizer.step()
        return [optimizer.state_dict() for optimizer in optimizers]

    checkpoint = take_turns(3)
    take_turns(2, checkpoint)
    assert steps_in(tmp_path) == list(range(1, 11)) and not list(tmp_path.glob("superseded*"))
    take_turns(1, checkpoint)
    assert steps_in(tmp_path) == list(range(1, 9))


def test_a_resume_on_a_full_disk_leaves_the_folder_as_it_was(tmp_path):
    def work():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
        return train(tmp_path, 3, steps_taken=1)[1]

    train(tmp_path, 9)
    before = contents(tmp_path)
    (line,) = ranks.run(work, 1, backend=None)[0]
    assert "Training goes on" in line and contents(tmp_path) == before
    assert not list(tmp_path.glob("superseded*"))


@pytest.mark.parametrize("kind", [torch.optim.SGD, brigade.optim.SGD])
def test_sgd_that_has_no_momentum_yet_starts_a_new_run(kind, tmp_path):
    def make(parameters):
        return kind(parameters, momentum=0.9)

    train(tmp_path, 3, make)
    checkpoint, _ = train(tmp_path, 2, make)
    assert steps_in(tmp_path) == [1, 2] and steps_in(tmp_path / "previous-1") == [1, 2, 3]
    train(tmp_path, 2, make, checkpoint)
    assert steps_in(tmp_path) == [1, 2, 3, 4]


def test_a_version_2_folder_opens_whole_and_is_resumed_by_optimizers_that_take_turns(tmp_path):
    shutil.copytree(VERSION_2, tmp_path, dirs_exist_ok=True)
    run = read_run(tmp_path)
    assert run.rows == len(read_csv(VERSION_2 / "stats.csv")) and not run.notes
    assert (run.span(), run.hosts, list(run.scalars)) == ((1, 8), {0: "host1"}, ["loss"])
    assert [alert.kind for alert in run.alerts] == ["spike"] and run.histograms["update"]

    train(tmp_path, 1, state=train(None, 3)[0])  # each has counted every second step
    old = read_csv(VERSION_2 / "stats.csv")
    assert read_csv(tmp_path / "stats.csv")[:-6] == [row for row in old if int(row["step"]) <= 6]
    assert steps_in(tmp_path)[-1] == 7 and steps_in(tmp_path / "superseded-1", "alerts.csv") == [7]


THEIRS = {
    "run.json": '{"version": 1, "step": 3}',
    "stats.csv": "step,loss\n1,0.5\n9,0.25",
    "stats-1.csv": "epoch,accuracy\n",
    "scalars.csv": "",  # as while a script's own writer has yet to flush
    "alerts.csv": "\0\1",
    "checksums.csv": "file,md5\n",
    "report.html": "<p>mine",
    ".lock": "mine",
    "superseded-1/notes.txt": "mine",
}


@pytest.mark.parametrize("late", [False, True])
def test_the_scripts_own_files_stay_as_they_are_whatever_their_names(late, tmp_path, capsys):
    def write_theirs():
        (tmp_path / "superseded-1").mkdir()
        for name, text in THEIRS.items():
            (tmp_path / name).write_text(text)

    model = Known()
    optimizer = torch.optim.Adam(model.parameters())
    late or write_theirs()
    with brigade.Monitor(model, optimizer, out=tmp_path):
        for step in (1, 2):
            model(step).backward()
            optimizer.step()
            if late and step == 1:
                write_theirs()
    checkpoint, _ = train(tmp_path, 2)
    train(tmp_path, 4, nan_at=4)
    train(tmp_path, 1, state=checkpoint)

    run = read_run(tmp_path)
    assert run.span() == (1, 3) and not run.alerts and not run.notes
    assert read_run(tmp_path / "previous-1").span()[1] == 2
    assert _cli.main(["report", str(tmp_path)]) == 1 and "--output" in capsys.readouterr().err
    assert {name: (tmp_path / name).read_text() for name in THEIRS} == THEIRS


def test_a_run_file_of_the_scripts_own_says_nothing_of_the_format(tmp_path):
    for text in ('{"version": 7, "step": 3}', '{"version": 7, "step": 3, "seed": 1}'):
        (tmp_path / "run.json").write_text(text)
        train(tmp_path, 1)
        assert (tmp_path / "run.json").read_text() == text and steps_in(tmp_path) == [1]


def test_a_descriptor_that_the_script_has_closed_and_reused_is_not_written(tmp_path):
    def work():
        model = Known()
        optimizer = torch.optim.Adam(model.parameters())
        with brigade.Monitor(model, optimizer, out=tmp_path / "run"):
            for step in (1, 2):
                model(step).backward()
                optimizer.step()
                mine = os.open(tmp_path / "mine", os.O_WRONLY | os.O_CREAT)
                links = Path("/proc/self/fd").iterdir()
                taken = [int(at.name) for at in links if at.resolve().parent == tmp_path / "run"]
                for number in taken:
                    os.dup2(mine, number)
        return [os.fstat(number).st_size for number in taken]

    assert set(ranks.run(work, 1, backend=None)[0]) == {0}
    assert steps_in(tmp_path / "run") == [1, 2]


def test_a_folder_on_a_disk_that_is_full_from_the_start_is_written_once_there_is_room(tmp_path):
    def work():
        assert ctypes.CDLL(None).unshare(0x20000) == 0  # CLONE_NEWNS
        mount = f"mount --make-rprivate / && mount -t tmpfs -o size=64k none {tmp_path}"
        subprocess.run(mount, shell=True, check=True)
        (tmp_path / "ballast").write_bytes(bytes(1 << 16))
        model = Known()
        optimizer = torch.optim.Adam(model.parameters())
        with logged() as lines, brigade.Monitor(model, optimizer, out=tmp_path / "run"):
            for step in range(1, 5):
                model(step).backward()
                optimizer.step()
                if step == 2:
                    (tmp_path / "ballast").unlink()
        return lines, steps_in(tmp_path / "run")

    ranks.require_namespaces()
    (line,), steps = ranks.run(work, 1, backend=None)[0]
    assert "No space left" in line and "Training goes on" in line and steps == [3, 4]
