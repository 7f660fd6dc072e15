"""`brigade trace`. In the version-1 fixture, rank 2 of three stalled in backward of step 3."""

import contextlib
import io
import itertools
import json
import os
import re
import shutil
import subprocess
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.troubles import Sleepy

import brigade
from brigade import _cli
from brigade._trace import timing
from brigade._trace.attempts import read_job

FIXTURE = Path(__file__).parents[1] / "trace" / "version-1"
VERDICT = 'bucket allreduce #15 (bucket 1, step 3) of group "world" (ranks 0-2) has waited'


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "dumps")


@pytest.fixture
def report(folder, capsys):
    def run():
        assert _cli.main(["trace", str(folder)]) == 0
        return capsys.readouterr().out

    return run


def edit_state(path, **changes):
    lines = path.read_text().splitlines()
    lines[1] = json.dumps({"state": {**json.loads(lines[1])["state"], **changes}})
    path.write_text("\n".join(lines))


def test_a_version_1_dump_gives_verdict_stack_and_timeline(folder, report):
    text = report()
    assert text.startswith(VERDICT)
    assert "is alive, in backward of step 3. Its bucket 1 still lacks 1.weight." in text
    assert "Where rank 2 was" in text

    events = json.loads((folder / "timeline.json").read_text())["traceEvents"]
    names = [event["args"]["name"] for event in events if event["name"] == "process_name"]
    assert names == ["rank 0 (n1)", "rank 1 (n1)", "rank 2 (n1)"]
    slices = [event for event in events if event["ph"] == "X"]
    assert min(event["ts"] for event in slices) == 0
    stuck = [e for e in slices if e["name"] == "bucket 1" and e["args"]["outcome"] == "aborted"]
    assert sorted(event["pid"] for event in stuck) == [1, 2]


def test_the_rank_whose_dump_is_missing_is_named(folder, report):
    (folder / "rank-2.jsonl").unlink()
    text = report()
    assert "s for rank 2.\nrank 2 has not been heard from." in text
    assert "There is no dump of rank 2." in text


def test_a_dump_may_be_cut_anywhere(folder, report):
    path = folder / "rank-1.jsonl"
    whole = path.read_bytes()
    for size in range(0, len(whole) - 2, len(whole) // 23):
        path.write_bytes(whole[:size])
        text = report()
        assert "s for rank 2.\n" in text
        assert "rank-1.jsonl was left out" in text or "rank 1 is cut short" in text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_dump_that_an_editor_has_saved_reads_the_same(encoding, folder, report):
    expected = report()
    for path in folder.glob("*.jsonl"):
        path.write_text(
            f"our job\n\n{path.read_text()}\n".replace("\n", "\r\n"), encoding, newline=""
        )
    assert report() == expected


def test_an_earlier_run_and_an_earlier_warning_are_not_believed(folder, report):
    edit_state(folder / "rank-1.jsonl", time=1, lanes=[], fate="alive")
    assert "s for rank 2.\n" in report()
    edit_state(folder / "rank-1.jsonl", circles=["another"])
    assert "Left out, as from an earlier run: rank-1.jsonl." in report()


def test_what_cannot_be_read_is_refused_with_the_cause(folder, capsys):
    def refusal(path):
        assert _cli.main(["trace", str(path)]) == 1
        return capsys.readouterr().err

    assert "No such file" in refusal(folder / "nowhere")
    (folder / "empty").mkdir()
    assert "BRIGADE_TRACE_DIR" in refusal(folder / "empty")
    edit_state(folder / "rank-0.jsonl", peers=[[0, 2**31 - 1, 1]])
    assert "out of range" in refusal(folder / "rank-0.jsonl")
    path = folder / "rank-1.jsonl"
    path.write_text(path.read_text().replace('"version":1', '"version":2'))
    assert "version 2, and this brigade reads version 1" in refusal(path)


@pytest.mark.alone
def test_a_healthy_job_shows_its_straggler_and_every_kind_of_operation(tmp_path, capsys):
    def work():
        rank = dist.get_rank()
        for _ in range(5):
            time.sleep(0.3 if rank == 1 else 0)
            dist.all_reduce(torch.ones(7))
        dist.all_to_all_single(torch.empty(3), torch.ones(3))
        for peer in (1, 2, 2):
            if rank in (0, peer):
                dist.send(torch.ones(2), peer) if rank == 0 else dist.recv(torch.ones(2), 0)

    ranks.run(work, 3, env={"BRIGADE_TRACE_DIR": str(tmp_path)})
    assert _cli.main(["trace", str(tmp_path)]) == 0
    assert capsys.readouterr().out.startswith("No rank was waiting")

    dumps = read_job(tmp_path).dumps
    first, straggler, _ = splits = timing.splits(dumps, timing.stays(dumps))
    assert max(splits, key=lambda split: split.kept_waiting) is straggler
    assert first.waiting > straggler.waiting + 0.5
    seen = [
        (dumps[0].lanes[task.lane]["carrier"], task.operation, task.sequence, task.count)
        for task in dumps[0].tasks
    ]
    assert ("shm", "allreduce", 4, 7) in seen
    assert ("gloo", "all_to_all", 0, 3) in seen
    assert [sequence for _, name, sequence, _ in seen if name == "send"] == [0, 0, 1]
    assert all(0 < task.queued <= task.started <= task.ended for task in dumps[0].tasks)


def test_the_last_ten_attempts_are_kept_apart_and_nothing_else_is_removed(folder, report):
    def attempt(number):
        errors = ranks.outcomes(
            lambda: dist.all_reduce(torch.ones(number + dist.get_rank())),
            2,
            env={"BRIGADE_TRACE_DIR": str(folder)},
        )
        assert all("out of step" in str(error) for error in errors)
        return max(folder.glob("attempt-*"))

    first = attempt(100)
    assert "(100 x float32" in report()  # which leaves a timeline
    older = [shutil.copytree(first, folder / f"attempt-2020010{n}-120000.000-a") for n in range(9)]
    theirs = [older[0] / "notes.txt", older[0] / "rank-7.jsonl", folder / "attempt-1/rank-0.jsonl"]
    theirs[2].parent.mkdir()
    theirs += folder.glob("*.jsonl")
    for path in theirs[:2]:
        path.write_text("mine")
    shutil.copy(first / "rank-0.jsonl", theirs[2])
    second, third = attempt(200), attempt(300)

    assert all(map(Path.exists, theirs))
    assert sorted(older[0].iterdir()) == theirs[:2] and not older[1].exists()
    assert all(len(list(kept.glob("rank-*"))) == 2 for kept in [*older[2:], first, second, third])
    text = report()
    assert "(300 x float32" in text and "(200 x float32" not in text
    assert f"  brigade trace {second}\n  brigade trace {first}\n" in text
    assert f"brigade trace {folder}/*.jsonl" in text


def test_dumps_may_be_named_one_by_one(folder, capsys):
    assert _cli.main(["trace", *map(str, folder.iterdir())]) == 0
    assert capsys.readouterr().out.startswith(VERDICT)


def test_a_folder_that_cannot_be_written_is_a_warning_and_the_error_stands(tmp_path, capfd):
    (tmp_path / "file").touch()
    errors = ranks.outcomes(
        lambda: dist.all_reduce(torch.ones(1 + dist.get_rank())),
        2,
        env={"BRIGADE_TRACE_DIR": str(tmp_path / "file" / "dumps")},
    )
    assert all("out of step" in str(error) for error in errors)
    assert capfd.readouterr().err.count("cannot write a trace under") == 2


@pytest.mark.alone
@pytest.mark.parametrize(("path", "slow"), [("shm", 0), ("hosts", 2), ("shm", None)])
def test_a_running_job_is_asked_for_dumps_whose_verdict_names_the_straggler(path, slow, tmp_path):
    def load_batch():
        time.sleep(0.01 + 0.03 * (dist.get_rank() == slow))

    def work():
        model, rank = brigade.DistributedDataParallel(Sleepy(buffers=True)), dist.get_rank()
        output = io.StringIO()

        def ask():
            with contextlib.redirect_stdout(output):
                _cli.main(["trace", "--pid", str(os.getpid()), str(tmp_path / "a b")])

        asker = threading.Thread(target=ask)
        for step in itertools.count():
            load_batch()
            time.sleep(0.5 * (rank == 1 and step == 20))  # a checkpoint
            model(torch.randn(4, 8)).sum().backward()
            if rank == 1 and step == 50:
                asker.start()
            answered = torch.tensor(int(rank == 1 and step > 50 and not asker.is_alive()))
            dist.all_reduce(answered)
            if answered:
                return output.getvalue()

    env = {**ranks.PATHS[path], "BRIGADE_LOG": "error"}
    text = ranks.run(work, 3, env=env)[1]
    assert text.startswith("No rank was waiting") and "no dump" not in text
    named = re.findall(r"^rank (\d) \(on .*\) is a straggler", text, re.MULTILINE)
    assert named == ([] if slow is None else [str(slow)]), text
    assert "None is a straggler" in text if slow is None else f"Where rank {slow} was" in text


def test_a_process_that_is_no_rank_is_refused(tmp_path, capsys):
    with subprocess.Popen(["sleep", "60"]) as process:
        assert _cli.main(["trace", "--pid", str(process.pid), str(tmp_path)]) == 1
        process.kill()
    assert _cli.main(["trace", "--pid", str(process.pid), str(tmp_path)]) == 1
    no_rank, gone = capsys.readouterr().err.splitlines()
    assert "is no rank of a brigade job" in no_rank and "there is no process" in gone
