"""C++ programs as real processes: how they join a job, and what their monitor writes."""

import csv
import fcntl
import json
import math
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import ranks

from brigade import _cli
from brigade._monitor import files
from brigade._report.run import NORM, read_run

BIN = Path(__file__).parents[2] / "build" / "bin"
RANK = BIN / "library-rank"

pytestmark = pytest.mark.skipif(not RANK.exists(), reason="needs a build of the tests")


def start(*command, size=None, **env):
    launcher = ["mpirun", "-np", size, "--oversubscribe", "--bind-to", "none"] if size else []
    # A launcher that is terminated, and not killed, takes its ranks with it.
    words = [str(word) for word in ("timeout", 100, *launcher, *command)]
    return subprocess.run(words, env=os.environ | env, capture_output=True, text=True)


def assert_summed(job, local_ranks):
    assert job.returncode == 0, job.stderr
    size = len(local_ranks)
    total = size * (size + 1) // 2
    assert sorted(job.stdout.splitlines()) == [
        f"rank {rank} of {size}, local {local}, sum {total} to {total}"
        for rank, local in enumerate(local_ranks)
    ]


@pytest.mark.parametrize("env", [{}, {"RANK": "0", "WORLD_SIZE": "1"}])
def test_with_no_launcher_it_is_one_rank(env):
    assert_summed(start(RANK, "sum", **env), [0])


@ranks.needs_mpi
@pytest.mark.parametrize("task", ["sum", "own-mpi"])
def test_it_joins_under_mpirun_whoever_starts_mpi(task):
    assert_summed(start(RANK, task, size=3), [0, 1, 2])


@ranks.needs_mpi
@pytest.mark.parametrize("task", ["sum", "own-mpi"])
def test_it_joins_across_hosts(task):
    assert_summed(ranks.on_hosts(RANK, task, env={"HOST_RANKS": "2 1"}), [0, 1, 0])


def test_a_forked_child_is_refused_and_its_parent_goes_on():
    job = start(RANK, "forks")
    assert_summed(job, [0])
    assert "error: a forked child cannot use" in job.stderr


SRUN = "SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=localhost"


@ranks.needs_mpi
@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ("RANK=1 WORLD_SIZE=2", "as rank 1 of 2, but .* Start the program with mpirun or srun"),
        (SRUN, "as rank 1 of 2, but .* Give it --mpi=pmix"),
        ("PMI_RANK=0 PMI_SIZE=2", "as rank 0 of 2, but MPI sees rank 0 of 1. Use the launcher"),
        ("PMI_ID=0", "as rank 0, but MPI sees rank 0 of 1. .* Or set RANK=0 and WORLD_SIZE=1"),
    ],
)
def test_under_a_launcher_that_it_cannot_join_it_does_not_run_alone(variables, words):
    job = start("env", *variables.split(), RANK, "sum")
    assert (job.returncode, job.stdout) == (1, "")
    assert re.search(f"error: .*{words}", job.stderr)


# The ranks on each host, the timeout, what one rank does in place of the sum, and what is said.
# Between hosts, rank 0 holds the store through which the ranks ask each other.
TROUBLES = [
    ("2", 4, "sleeps 1", r"rank 1 \(host .*\) is alive, outside any collective"),
    ("2", 600, "returns 1", r"rank 1 \(host .*\) has exited"),
    ("1 1", 4, "sleeps 1", r"rank 1 \(host host2, .*\) is alive, outside any collective"),
    ("1 1", 4, "returns 0", r"rank 0 \(host host1, .*\) has exited"),
    ("1 1", 600, "differs 1", "out of step: .*rank 1 is in barrier"),
]


@ranks.needs_mpi
def test_a_rank_that_misses_a_collective_is_named_on_any_host_and_the_job_ends():
    def start_job(hosts, timeout, task):
        command = ["env", f"BRIGADE_TIMEOUT={timeout}", RANK, *task.split()]
        if hosts == "2":
            return start(*command, size=2)
        return ranks.on_hosts(*command, env={"HOST_RANKS": hosts})

    with ThreadPoolExecutor(3) as pool:  # the jobs mostly sleep
        jobs = {trouble: pool.submit(start_job, *trouble[:3]) for trouble in TROUBLES}
    for (*_, words), started in jobs.items():
        job = started.result()
        assert (job.returncode, job.stdout) == (1, "")
        assert re.search(rf"(?s)error: (?=.*\(600001 x fp64, sum\)).*{words}", job.stderr)


def record(folder, taken, last, name="w", size=None):
    return start(RANK, "record", folder, taken, last, name, size=size)


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def steps(folder):
    """Those of each table, which must agree."""
    found = [int(row["step"]) for row in rows(folder / files.SCALARS)]
    assert [int(row["step"]) for row in rows(folder / files.STATS)] == sorted(found * 3)
    return found


@ranks.needs_mpi
def test_the_report_reads_what_a_monitor_recorded(tmp_path):
    name = '=a,"b"\nc'
    assert record(tmp_path, 0, 3, name, size=2).returncode == 0
    assert json.loads((tmp_path / "run.json").read_text()) == {"version": 3, "step": 3}
    for table in files.STATS, files.SCALARS:
        assert list(rows(tmp_path / table)[0]) == files.COLUMNS[table]
        assert f"\n1,{files.cell(name)}," in (tmp_path / table).read_text()
    assert [",".join(list(row.values())[2:]) for row in rows(tmp_path / files.STATS)[3:6]] == [
        f"grad,,-6,3,-1,{math.sqrt(45):.9g},0.333333333,0,0,[3],float32",
        "grad,,nan,nan,nan,0,0,1,0,[1],float64",
        f"grad,,-6,3,-1,{math.sqrt(45):.9g},0.25,1,0,[4],mixed",
    ]

    run = read_run(tmp_path)
    assert list(run.figures["grad"]) == [name, "b", "(all)"] and not run.notes
    norms = run.figures["grad"]["(all)"].values[:, NORM]
    assert norms**2 == pytest.approx([11.25 + 16, 45, 101.25 + 16])
    assert run.scalars[name].values[:, 0].tolist() == [0.25, 0.5, 0.75]
    assert not _cli.main(["report", str(tmp_path)])
    assert "the gradient of b has a NaN" in (tmp_path / "report.html").read_text()


def test_a_monitor_loses_nothing_of_an_earlier_run(tmp_path):
    name = "two\n9,lines"
    record(tmp_path, 0, 4, name)
    with (tmp_path / files.SCALARS).open("a") as table:
        table.write('1,"cut by a kill')
    assert "superseded-1" in record(tmp_path, 2, 3, name).stderr
    assert steps(tmp_path) == [1, 2, 3]
    later = rows(tmp_path / "superseded-1" / files.SCALARS)
    assert [row["step"] for row in later] == ["3", "4", "1"]

    assert "previous-1" in record(tmp_path, 0, 1).stderr
    assert steps(tmp_path) == [1] and steps(tmp_path / "previous-1") == [1, 2, 3]
    assert (tmp_path / "previous-1" / "superseded-1").is_dir()

    (tmp_path / files.SCALARS).write_text("step;name;value\n1;w;0,25\n")
    assert "scalars-1.csv" in record(tmp_path, 1, 2).stderr
    assert read_run(tmp_path).scalars["w"].values[:, 0].tolist() == [0.25, 0.5]


@ranks.needs_mpi
def test_every_rank_is_told_if_the_folder_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    job = start("sh", "-c", '"$0" record "$1" 0 1 w; true', RANK, tmp_path / "file/run", size=2)
    assert job.stderr.count(f"error: cannot write to {tmp_path}/file/run: Not a directory.") == 2


def test_a_monitor_leaves_a_newer_format_and_another_jobs_folder_alone(tmp_path):
    record(tmp_path, 0, 1)
    with (tmp_path / ".lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert re.search(r"error: another job .* is writing", record(tmp_path, 0, 2).stderr)
    (tmp_path / "run.json").write_text('{"step": 1, "version": 4}')
    assert f"error: {tmp_path} is in format 4" in record(tmp_path, 0, 2).stderr
    assert steps(tmp_path) == [1]


def moved(lines):
    """The step is the last column, and has decimals."""
    rows = (line.split(",") for line in lines)
    return [";".join([*rest, step + ",0" * step.isdigit()]).title() for step, *rest in rows]


SAVED = {
    "crlf": lambda lines: "\r\n".join(lines).encode() + b"\r\n",
    "bom": lambda lines: "\n".join(lines).encode("utf-8-sig"),
    "cp1252": lambda lines: "\r\n".join(lines).encode("cp1252"),
    "utf-16": lambda lines: "\r\n".join(lines).replace(",", "\t").encode("utf-16"),
    "title": lambda lines: "\r".join(["My run", "", *lines]).encode(),
    "columns": lambda lines: "\n".join(moved(lines)).encode(),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_resume_supersedes_steps_in_a_table_that_a_spreadsheet_has_saved(how, tmp_path):
    record(tmp_path, 0, 5, "Été")
    table = tmp_path / files.SCALARS
    table.write_bytes(SAVED[how](table.read_text("utf-8").splitlines()))
    assert record(tmp_path, 2, 3, "Été").returncode == 0
    assert (tmp_path / "scalars-1.csv").exists() == (how != "crlf")
    for folder, expected in [(tmp_path, [1, 2, 3]), (tmp_path / "superseded-1", [3, 4, 5])]:
        scalars = read_run(folder).scalars
        assert list(scalars) == ["Été"] and scalars["Été"].steps.tolist() == expected
        assert scalars["Été"].values[:, 0].tolist() == [step / 4 for step in expected]


def test_a_write_that_fails_is_one_warning_and_leaves_whole_rows(tmp_path):
    job = start("prlimit", "--fsize=8192", RANK, "record", tmp_path, 0, 100, "w")
    assert job.returncode == 0 and job.stderr.count("Training goes on") == 1, job.stderr
    run = read_run(tmp_path)
    assert 0 < run.rows < 300 and run.rows % 3 == 0 and not run.notes
    assert len(run.scalars["w"].steps) == 100
