"""Arguments, the choice of steps, and the files."""

import gc
import json
import resource
import shutil
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.monitoring import Known, logged, read_csv
from torch import nn

import brigade
from brigade._monitor import files
from brigade.monitor import Record, register_metric

VERSION_1 = Path(__file__).parent / "run-1"


def train(count, optimizer_class=torch.optim.Adam, state=None, model=None, **options):
    model = model or nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    optimizer = optimizer_class(model.parameters())
    with brigade.Monitor(model, optimizer, **options) as monitor:
        if state is not None:
            optimizer.load_state_dict(state)
        for _ in range(count):
            optimizer.zero_grad()
            model(torch.ones(3)).sum().backward()
            optimizer.step()
    return monitor, optimizer


def steps_in(folder):
    return [int(row["step"]) for row in read_csv(folder / "stats.csv") if row["name"] == "(all)"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"watch": ["grad", "grads"]}, 'no kind "grads". Use any of: grad, local_grad'),
        ({"targets": ["0.*", "2.wieght"]}, '"2.wieght" matches no .* Did you mean 2.weight'),
        ({"targets": []}, "targets is empty"),
        ({"targets": [3]}, "targets takes a string"),
        ({"targets": "1"}, "grad is watched, but the targets match no parameter"),
        ({"watch": "local_grad"}, "brigade.DistributedDataParallel"),
        ({"every": 0}, "every must be"),
        ({"every": 1.5}, "every must be"),
        ({"steps": -1}, "steps must be"),
        ({"start": "5"}, "start must be"),
        ({"eps": float("nan")}, "eps must be"),
        ({"spike": 1}, "spike must be"),
        ({"on_nonfinite": "stop"}, '"warn" or "raise"'),
        ({"on_alert": "print"}, "on_alert must be"),
        ({"on_records": []}, "on_records must be"),
        ({"scaler": 1024}, "scaler must be"),
        ({"steps_taken": -1}, "steps_taken must be"),
        ({"steps_taken": 10**30}, "steps_taken must be"),
        ({"watch": "noise_scale"}, "brigade.DistributedDataParallel"),
        ({"tensorboard": True}, "Give out"),
        ({"out": __file__}, "it is a file"),
        ({"out": 3}, "out must be"),
        ({"out": "a\0b"}, "out must be"),
        ({"out": "\ud800"}, "out must be"),
        ({"watch": torch.tensor(1)}, "watch takes a string"),
        ({"eps": 10**400}, "eps must be"),
        ({"spike": 10**400}, "spike must be"),
        ({"on_nonfinite": np.array(["warn", "raise"])}, '"warn" or "raise"'),
        ({"tensorboard": "runs/a"}, "True or False"),
        ({"process_group": [0]}, "process_group must be"),
    ],
)
def test_a_bad_argument_is_an_error_at_construction(options, words):
    with pytest.raises(brigade.UsageError, match=words):
        train(0, **options)


def test_bad_models_optimizers_and_metrics_are_errors():
    sgd = torch.optim.SGD(Known().parameters())
    for call, words in [
        (lambda: brigade.Monitor(Known().parameters()), "must be a torch.nn.Module"),
        (lambda: brigade.Monitor(nn.ReLU()), "no parameters"),
        (lambda: brigade.Monitor(nn.LazyLinear(3)), "lazy module"),
        (lambda: brigade.Monitor(Known(), "adam"), "must have a step method"),
        (lambda: brigade.Monitor(Known(), [sgd, sgd]), "one of them twice"),
        (lambda: brigade.Monitor(Known(), [sgd, None]), "a list takes optimizers"),
        (lambda: brigade.Monitor(Known(), []), "list of optimizers is empty"),
        (lambda: brigade.Monitor(Known(), watch="delta"), "comes from the optimizer"),
        (lambda: brigade.Monitor(Known(), watch="update"), "comes from the optimizer"),
        (lambda: register_metric("ratio", abs), "own kinds"),
        (lambda: register_metric("delta", abs), "own kinds"),
        (lambda: register_metric("a,b", abs), "lower-case"),
        (lambda: register_metric("size", abs, of="update"), "not of 'update'"),
    ]:
        with pytest.raises(brigade.UsageError, match=words):
            call()


def test_ranks_that_disagree_or_cannot_write_all_raise():
    def work():
        with pytest.raises(brigade.MismatchError, match="every=1 on rank 0, but every=2 on rank 1"):
            brigade.Monitor(Known(), every=1 + dist.get_rank())
        with pytest.raises(brigade.MismatchError, match=r"weight has the shape \[1, 2\] on rank 0"):
            brigade.Monitor(nn.Linear(2, 1 + dist.get_rank()))
        with pytest.raises(brigade.UsageError, match="it is a file"):
            brigade.Monitor(Known(), out=__file__)

    ranks.run(work, 2)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"every": 4}, [4, 8]),
        ({"start": 8}, [8, 9, 10]),
        ({"steps": 2}, [1, 2]),
        ({"start": 2, "every": 3, "steps": 2}, [2, 5]),
        ({"start": 0, "every": 5}, [5, 10]),
    ],
)
def test_steps_are_chosen(options, steps, tmp_path):
    monitor, _ = train(10, out=tmp_path, **options)
    assert steps_in(tmp_path) == steps
    assert {record.step for record in monitor.latest()} == {steps[-1]}


def test_targets_choose_parameters_and_modules():
    monitor, _ = train(1, targets=["module.0.w*", "1", "2"], watch=["grad", "param", "activation"])
    names = {
        k: [r.name for r in monitor.latest() if r.kind == k]
        for k in ("grad", "param", "activation")
    }
    assert names["param"] == ["0.weight", "2.weight", "2.bias"]
    assert names["grad"] == [*names["param"], "(all)"]
    assert names["activation"] == ["0", "1", "2"]
    assert [r.shape for r in monitor.latest() if r.name == "(all)"] == [(26,)]


def test_the_file_holds_the_records_and_names_stay_text(tmp_path):
    names = ["=1+1", "@a", "-b", 'c,"d"\ne', "'=f", "größe;%s"]
    model = nn.Sequential()
    for name in names:
        model.add_module(name, nn.Linear(3, 3, bias=False))
    monitor, _ = train(1, model=model, out=tmp_path, watch=["grad", "activation"])
    rows = read_csv(tmp_path / "stats.csv")
    assert list(rows[0]) == list(Record._fields)
    assert not any(row["name"][0] in "=+-@" for row in rows)
    assert [files.text_of(row["name"]) for row in rows[-6:]] == names
    for row, record in zip(rows, monitor.latest(), strict=True):
        assert row["rank"] == ("" if record.kind == "grad" else "0")
        assert (tuple(json.loads(row["shape"])), row["dtype"]) == (record.shape, "float32")
        for figure in ("step", "min", "max", "mean", "norm", "zero_fraction", "nans", "infs"):
            assert float(row[figure]) == pytest.approx(record[figure], rel=1e-8)


def test_a_resumed_run_goes_on_counting_and_appends(tmp_path):
    _, optimizer = train(3, out=tmp_path / "adam")
    before = (tmp_path / "adam/stats.csv").read_bytes()
    state = optimizer.state_dict()
    assert train(1, state=state)[0].latest()[0].step == 4
    train(2, state=state, out=tmp_path / "adam")
    assert steps_in(tmp_path / "adam") == [1, 2, 3, 5, 6]
    assert (tmp_path / "adam/stats.csv").read_bytes().startswith(before)

    model = nn.Linear(3, 2)
    for _ in range(2):  # SGD keeps no count, and the last step of a run has no record
        train(5, torch.optim.SGD, model=model, out=tmp_path / "sgd", every=3)
    assert steps_in(tmp_path / "sgd") == [3, 6, 9]


@pytest.mark.parametrize("cut", [0, 1, 20])
def test_a_version_1_run_is_resumed_even_if_it_was_cut_short(cut, tmp_path):
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    whole = (tmp_path / "stats.csv").read_bytes()
    (tmp_path / "stats.csv").write_bytes(whole[: len(whole) - cut])
    (tmp_path / "run.json").unlink()
    train(1, torch.optim.SGD, out=tmp_path)
    rows = read_csv(tmp_path / "stats.csv")
    old = read_csv(VERSION_1 / "stats.csv")[: -1 if cut > 1 else None]
    assert rows[:-5] == old
    assert [row["step"] for row in rows[-5:]] == ["9"] * 5


def test_a_file_in_another_layout_is_kept_and_a_newer_format_refused(tmp_path):
    (tmp_path / "stats.csv").write_text(text := "Step;Name;Kind;Norm\n1;a;grad;2\n")
    with logged() as lines:
        train(1, out=tmp_path, steps_taken=1)
    assert (tmp_path / "stats-1.csv").read_text() == text
    assert steps_in(tmp_path) == [2] and "stats-1.csv" in lines[0]
    (tmp_path / "run.json").write_text('{"version": 4, "step": 1}')
    with pytest.raises(brigade.UsageError, match="format 4"):
        train(1, out=tmp_path)


def test_a_full_disk_warns_once_and_leaves_whole_rows(tmp_path):
    def work():
        model = Known()
        optimizer = torch.optim.SGD(model.parameters())
        with logged() as lines, brigade.Monitor(model, optimizer, out=tmp_path) as monitor:
            _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
            for step in range(1, 7):
                resource.setrlimit(resource.RLIMIT_FSIZE, (1500 if step < 6 else most, most))
                model(step).backward()
                optimizer.step()
                monitor.flush()
        return lines

    (lines,) = ranks.run(work, 1, backend=None)
    assert len(lines) == 1 and "Training goes on" in lines[0]
    assert steps_in(tmp_path) == [1, 2, 6]
    assert all(row["dtype"] == "float32" for row in read_csv(tmp_path / "stats.csv"))


@pytest.mark.parametrize("missing", ["google_crc32c", "tensorboard.compat.proto.event_pb2"])
def test_tensorboard_without_its_extra_is_an_error_that_names_the_cure(
    missing, tmp_path, monkeypatch
):
    monkeypatch.delitem(sys.modules, "brigade._monitor.tensorboard_writer", raising=False)
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(brigade.UsageError, match=r"extra.*pip install tensorboard google-crc32c"):
        train(1, out=tmp_path, tensorboard=True)
    train(1, out=tmp_path)


def test_tensorboard_reads_figures_and_histograms(tmp_path):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    monitor, _ = train(2, out=tmp_path, watch=["grad", "update"], tensorboard=True)
    events = accumulator.EventAccumulator(str(tmp_path)).Reload()
    points = events.Scalars("grad.norm/0.weight")
    assert [point.step for point in points] == [1, 2]
    for record in monitor.latest():
        for figure in ("norm", "mean", "min", "max", "zero_fraction"):
            point = events.Scalars(f"{record.kind}.{figure}/{record.name}")[1]
            assert point.value == pytest.approx(record[figure])
    assert sum(events.Histograms("update/0.weight")[0].histogram_value.bucket) == 12


def test_memory_stays_flat_over_ten_thousand_steps(tmp_path):
    def work():
        model = brigade.DistributedDataParallel(nn.Linear(4, 4))
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        watch = ["grad", "update", "activation_grad"]
        monitor, sizes = brigade.Monitor(model, optimizer, out=tmp_path, watch=watch), []
        for step in range(1, 10_001):
            optimizer.zero_grad()
            model(torch.ones(4)).sum().backward()
            optimizer.step()
            if step % 100 == 0:
                monitor.flush()  # or what waits for the disk would depend on the machine's load
            if step in (1000, 10_000):
                gc.collect()
                sizes.append(psutil.Process().memory_info().rss)
        return sizes[1] - sizes[0]

    assert ranks.run(work, 1, deadline=400)[0] < 1 << 20
