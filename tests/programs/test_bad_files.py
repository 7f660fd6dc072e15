"""Plans, dumps and monitors' folders that are damaged, or nested or sized past reason."""

import copy
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import ranks
from support.monitoring import logged
from torch import nn

import brigade
from brigade import _cli
from brigade._ddp.plan import plan_text
from brigade._report.run import read_run

TESTS = Path(__file__).parents[1]
PLAN = TESTS / "ddp" / "plan-1.json"
DUMPS = TESTS / "trace" / "version-1"
RUN = TESTS / "monitor" / "run-1"
DEEP = "[" * 100_000 + "]" * 100_000

ODD_VALUES = [None, True, -1, 0, 1.5, 2**20, 2**31, 2**63, 10**30, 10**400, 1e308, float("nan")]
ODD_VALUES += ["", "é", "\ud800", [], [[]], [[0, 2**22, 1]], {}, {"name": 1}]
ODD_BYTES = [b"", b"\0", b"\r", b"\n", b'"', b",", b"-", b"[", b"\xff", b"\xc3\xa9", b"9" * 5000]
ODD_CELLS = ["", "nan", "inf", "-inf", "-1", "0", "1e308", "-1e308", "5e-324", "4e18", "1e400", "²"]

fuzzing = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 60)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


def changed(value, path, new):
    holder = parent = [copy.deepcopy(value)]
    *way, last = 0, *path
    for key in way:
        parent = parent[key]
    parent[last] = new
    return holder[0]


def with_odd_value(value):
    paths = st.sampled_from(list(places(value)))
    return st.builds(changed, st.just(value), paths, st.sampled_from(ODD_VALUES))


def with_odd_bytes(data):
    def splice(at, length, new):
        return data[:at] + new + data[at + length :]

    return st.builds(
        splice, st.integers(0, len(data)), st.integers(0, 9), st.sampled_from(ODD_BYTES)
    )


def hollow(path, size):
    with path.open("wb") as file:
        file.truncate(size)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"others": []', f'"others": {DEEP}', "nested over 32 deep"),
        ('"brigade plan"', DEEP, "nested over 32 deep"),
        ('"elements": 24', '"elements": -24', '"elements" is -24, not a whole number'),
        ('"elements": 24', '"elements": 24.5', '"elements" is 24.5, not a whole number'),
        ('"elements": 24', '"elements": 1e400', "damaged or cut short at byte"),
        ('"name": "0.weight"', '"name": 0', '"name" is not a string'),
        ('"name": "0.weight"', '"name": é', "damaged or cut short at byte"),
        ('"version": 1', '"version": 4294967297', "format 4294967297"),
        ('"buckets"', '"pails"', '"buckets" is missing'),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_plan_is_refused_with_its_cause(old, new, words, tmp_path):
    def work():
        with pytest.raises(brigade.UsageError, match=words):
            brigade.DistributedDataParallel(nn.Linear(2, 2), plan=tmp_path / "plan.json")

    text = json.dumps(json.loads(PLAN.read_text()))
    assert old in text
    (tmp_path / "plan.json").write_text(text.replace(old, new), "utf-8")
    ranks.run(work, 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_name_keeps_its_letters_wherever_it_stands_in_a_file(encoding, tmp_path):
    text = PLAN.read_text().replace('"name": "', '"name": "größe.', 1)
    (tmp_path / "plan.json").write_text(" " * (2 << 20) + text, encoding)
    assert brigade.Plan(plan_text(tmp_path / "plan.json")).buckets[0][0].startswith("größe.")

    shutil.copy(RUN / "stats.csv", tmp_path)
    rows = f"1,{'loss' * 100},0.5\n" * 5_000 + "2,précision,1\n"
    (tmp_path / "scalars.csv").write_text("step,name,value\n" + rows + "\0" * (1 << 20), encoding)
    assert "précision" in read_run(tmp_path).scalars


def test_a_plan_may_be_large_but_not_without_end(tmp_path):
    tensors = [{"name": f"layers.{index}.weight", "elements": 2**44} for index in range(50_000)]
    plan = {"format": "brigade plan", "version": 1, "buckets": [tensors]}
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    assert json.loads(plan_text(tmp_path / "plan.json"))["buckets"] == [tensors]
    hollow(tmp_path / "plan.json", 2**28 + 1)
    with pytest.raises(brigade.UsageError, match="larger than 256 MiB"):
        plan_text(tmp_path / "plan.json")


@fuzzing
@given(
    data=with_odd_bytes(PLAN.read_bytes())
    | with_odd_value(json.loads(PLAN.read_text())).map(lambda plan: json.dumps(plan).encode())
)
def test_any_plan_is_read_as_it_stands_or_refused(data, tmp_path):
    (tmp_path / "plan.json").write_bytes(data)
    try:
        plan = brigade.Plan(plan_text(tmp_path / "plan.json"))
    except brigade.UsageError as error:
        assert "plan.json" in str(error) and "exception" not in str(error)
    else:
        written, _ = json.JSONDecoder().raw_decode(data.decode(errors="replace").lstrip())
        assert plan.buckets == [[t["name"] for t in bucket] for bucket in written["buckets"]]
        assert "first and last" in repr(plan)


DUMP = [json.loads(line) for line in (DUMPS / "rank-0.jsonl").read_text().splitlines()]
TASK = next(index for index, entry in enumerate(DUMP) if "sequence" in entry)
WAIT = next(index for index, lane in enumerate(DUMP[1]["state"]["lanes"]) if lane["head"])


def as_lines(entries):
    return "\n".join(map(json.dumps, entries if isinstance(entries, list) else [entries])).encode()


@pytest.fixture
def trace(tmp_path, capsys):
    """Runs the command with rank 0's dump replaced, and returns its status and what it said."""
    folder = shutil.copytree(DUMPS, tmp_path / "dumps")

    def run(data):
        path = folder / "rank-0.jsonl"
        hollow(path, data) if isinstance(data, int) else path.write_bytes(data)
        return _cli.main(["trace", str(folder)]), "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        ((TASK, "ended"), 10**400, '"ended" is not a whole number from 0 to'),
        ((1, "state", "time"), 10**30, '"time" is not a whole number from 0 to'),
        ((1, "state", "rank"), 0.5, '"rank" is not a whole number'),
        ((1, "state", "lanes", WAIT, "head"), [], '"head" is not an object'),
        ((1, "state", "peers"), [[0, 2**22, 1]], "at most 1,048,576 ranks"),
        ((1, "state", "peers"), [[0, 2**19, 2]], "and others, 524,286 in all"),
        ((1, "state", "host"), json.loads("[" * 40 + "]" * 40), "nested over 32 deep"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_value_in_a_dump_is_named_and_the_other_dumps_are_used(path, value, words, trace):
    status, text = trace(as_lines(changed(DUMP, path, value)))
    assert status == 0 and words in text and "s for rank 2" in text


def test_dumps_past_the_limits_are_not_read(trace, tmp_path):
    assert "rank-0.jsonl was left out: it is larger than 256 MiB." in trace(2**28 + 1)[1]
    assert "it has over 65,536 lines" in trace(as_lines(DUMP) + b"\n{}" * 2**16)[1]
    lane = DUMP[1]["state"]["lanes"][WAIT] | {"ranks": [[0, 2**20, 1]]}
    lanes = [lane | {"key": str(key)} for key in range(1000)]
    status, text = trace(as_lines(changed(DUMP, (1, "state", "lanes"), lanes)))
    assert status == 1 and "over 8,388,608 members" in text
    os.mkfifo(tmp_path / "dumps" / "pipe.jsonl")
    assert "pipe.jsonl was left out: it is not a file." in trace(as_lines(DUMP))[1]


SHORT_DUMP = [*DUMP[: TASK + 2], DUMP[-1]]


@fuzzing
@given(data=with_odd_bytes(as_lines(SHORT_DUMP)) | with_odd_value(SHORT_DUMP).map(as_lines))
def test_any_dump_gives_a_report(data, trace):
    status, text = trace(data)
    assert status == 0 and "for the timeline" in text


def resume(folder):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    with brigade.Monitor(model, optimizer, out=folder) as monitor:
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    return monitor.latest()[0].step


DAMAGED_RUNS = [f'{{"version": 1, "step": {step}}}' for step in ("", "-5", "1" + "0" * 400, "[]")]


@pytest.mark.parametrize("text", [*DAMAGED_RUNS, DEEP, " " * 2**21], ids=len)
def test_a_damaged_run_file_is_left_alone_and_the_table_gives_the_step(text, tmp_path):
    shutil.copytree(RUN, tmp_path, dirs_exist_ok=True)
    (tmp_path / "run.json").write_text(text)
    assert read_run(tmp_path).span()[1] == 8
    with logged() as lines:
        assert resume(tmp_path) == 9
    goes_on, damaged = lines
    assert "run.json is not a monitor's" in damaged and "the folder's step 8" in goes_on
    assert (tmp_path / "run.json").read_text() == text


def test_a_table_with_an_endless_line_is_refused(tmp_path, capsys):
    shutil.copytree(RUN, tmp_path, dirs_exist_ok=True)
    with (tmp_path / "stats.csv").open("a") as table:
        table.write("9" * 2**25)
    assert _cli.main(["report", str(tmp_path)]) == 1
    assert "a line of over 16,777,216 characters" in capsys.readouterr().err


def with_odd_cells(data):
    def replace(edits):
        cells = data.split(b",")
        for at, cell in edits:
            cells[at % len(cells)] = cell.encode()
        return b",".join(cells)

    edit = st.tuples(st.integers(0, data.count(b",")), st.sampled_from(ODD_CELLS))
    return st.lists(edit, min_size=1, max_size=4).map(replace)


def damaged(path):
    data = path.read_bytes()
    return st.tuples(st.just(path.name), with_odd_bytes(data) | with_odd_cells(data))


@fuzzing
@given(file=st.one_of(*map(damaged, sorted(RUN.iterdir()))))
def test_any_monitors_folder_is_reported_and_resumed_or_refused(file, tmp_path, capsys):
    folder, (name, data) = tmp_path / "run", file
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(RUN, folder)
    (folder / name).write_bytes(data)
    status = _cli.main(["report", str(folder)])
    assert (
        (folder / "report.html").exists() if status == 0 else str(folder) in capsys.readouterr().err
    )
    try:
        assert resume(folder) >= 1
    except brigade.UsageError as error:
        assert "is in format" in str(error)


TABLES = {
    "scalars.csv": "step,name,value\n" + "".join(f"{step},loss,2.5\n" for step in (6, 7, 7, 8)),
    "timings.csv": "step,rank,host,step_ms,before_ms,backward_ms,communication_ms,waiting_ms\n"
    + "".join(f"{step},0,a,9,1,2,1,5\n{step},1,b,9,6,2,1,0\n" for step in range(5, 9)),
}


def damaged_table(name):
    data = TABLES[name].encode()
    return st.tuples(st.just(name), with_odd_bytes(data) | with_odd_cells(data))


@fuzzing
@given(file=st.one_of(*map(damaged_table, TABLES)))
def test_any_scalars_and_timings_are_reported_or_refused(file, tmp_path_factory, capsys):
    folder, (name, data) = tmp_path_factory.mktemp("run"), file
    shutil.copy(RUN / "stats.csv", folder)
    (folder / name).write_bytes(data)
    status = _cli.main(["report", str(folder)])
    assert (folder / "report.html").exists() if status == 0 else name in capsys.readouterr().err
    shutil.rmtree(folder)
