"""`brigade run` as a command: what the script sees, how it ends, and what is said."""

import json
import os
import signal
import subprocess
import sys

import pytest
from support import ranks

from brigade._cli import main

RUN = "-m", "brigade", "run"

DESCRIBES_ITSELF = """
import json, os, signal, sys
import __main__, sitecustomize
print(json.dumps([
    __name__, __main__.__file__, sys.argv, sys.path, sys.flags.optimize, sitecustomize.MARK,
    "torch" in sys.modules, dict(os.environ), sys.stdin.read(), sys.orig_argv,
    [str(signal.getsignal(number)) for number in range(1, 32)],
]))
sys.exit(7)
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text, name="script.py"):
        (tmp_path / name).write_text(text)
        return name

    return write


@pytest.mark.parametrize("script", [["script.py"], ["-m", "script"]])
def test_the_script_runs_as_under_plain_python(script, write, tmp_path):
    write(DESCRIBES_ITSELF)
    (tmp_path / "site").mkdir()
    write("MARK = 5", "site/sitecustomize.py")
    arguments = ["-n", "3", "--mon", "--", "--help", "-m", "a b", ""]
    plain, ours = (
        subprocess.run(
            [sys.executable, "-O", *run, *script, *arguments],
            env={**os.environ, "PYTHONPATH": str(tmp_path / "site")},
            input="typed",
            capture_output=True,
            text=True,
        )
        for run in ((), RUN)
    )
    assert plain.returncode == ours.returncode == 7
    assert json.loads(ours.stdout) == json.loads(plain.stdout)
    assert ours.stderr.splitlines() == [
        "brigade run: brigade replaces torch's DistributedDataParallel and its backends."
    ]


def test_ranks_that_never_meet_are_warned_of_and_share_the_cores(write, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    script = write("import os; os.write(1, os.environ['OMP_NUM_THREADS'].encode() + b' ')")
    job = ranks.launch("python", 1, *RUN, "-n", 2, script)
    first, second = map(int, job.stdout.split())
    assert 1 <= first == second <= max(1, len(os.sched_getaffinity(0)) // 2)
    assert job.stderr.count("never met in a process group") == 1
    assert job.returncode == 0


def test_the_status_is_that_of_the_rank_that_failed_first(write):
    script = write(
        "import sys, torch.distributed as dist\n"
        "dist.init_process_group('nccl')\n"
        "sys.exit(5) if dist.get_rank() == 1 else dist.barrier()\n"
    )
    assert ranks.launch("python", 1, *RUN, "-n", 2, script).returncode == 5


@pytest.mark.parametrize(("options", "count"), [([], 1), (["-n", "2"], 2)])
def test_ctrl_c_interrupts_each_rank_once(options, count, write):
    script = write(
        "import os, time\n"
        "try:\n"
        "    os.write(1, b'ready\\n')\n"
        "    time.sleep(100)\n"
        "finally:\n"
        "    time.sleep(0.3)\n"
        "    os.write(1, b'saved\\n')\n"
    )
    # A shell's background job ignores SIGINT, and so would its children.
    command = ["env", "--default-signal=INT", sys.executable, *RUN, *options, script]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, start_new_session=True) as job:
        assert [job.stdout.readline() for _ in range(count)] == [b"ready\n"] * count
        os.killpg(job.pid, signal.SIGINT)  # as a terminal does
        output, errors = job.communicate(timeout=60)
    assert output == b"saved\n" * count
    assert errors.count(b"KeyboardInterrupt") == count
    assert job.returncode == -signal.SIGINT


def test_one_rank_needs_no_launcher_and_unused_options_are_named(write):
    script = write(
        "from torch.distributed import get_backend, get_world_size, init_process_group\n"
        "init_process_group('nccl')\n"
        "print(get_backend(), get_world_size())\n"
    )
    job = ranks.launch("python", 1, *RUN, "--no-average", "--optim", script)
    assert job.stdout == "nccl 1\n"
    assert "--no-average had no effect" in job.stderr
    assert "--optim had no effect" in job.stderr


def test_the_only_task_of_a_launcher_may_spawn_ranks_on_its_port(write):
    script = write(
        "import os, torch.distributed as dist, torch.multiprocessing as mp\n"
        "def rank(index):\n"
        "    dist.init_process_group('gloo', rank=index, world_size=2)\n"
        "    dist.barrier()\n"
        "if __name__ == '__main__':\n"
        "    print(*map(os.environ.get, ['RANK', 'LOCAL_RANK', 'WORLD_SIZE']))\n"
        "    mp.spawn(rank, nprocs=2)\n"
    )
    job = ranks.launch("mpirun", 1, *RUN, script)
    assert (job.returncode, job.stdout) == (0, "0 0 1\n"), job.stderr


def test_what_brigade_imports_does_not_come_before_the_scripts_own(write, monkeypatch):
    """torch's compiler reads its variables as it is imported. brigade imports statistics."""
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)  # set by pytest's own imports
    os.mkdir("project")
    write("import __main__; OWN = __main__.READY", "project/statistics.py")
    script = write(
        "import os, torch\n"
        "assert 'TORCHINDUCTOR_CACHE_DIR' not in os.environ\n"
        "READY = True\n"
        "import statistics\n"
        "assert statistics.OWN\n"
        "os.environ['TORCHDYNAMO_VERBOSE'] = '1'\n"
        "assert torch._dynamo.config.verbose\n",
        "project/script.py",
    )
    job = ranks.launch("python", 1, *RUN, "--optim", script)
    assert job.returncode == 0, job.stderr


def test_a_script_that_needs_a_launchers_variable_is_told_of_n(write):
    job = ranks.launch("python", 1, *RUN, write("import os; os.environ['LOCAL_RANK']"))
    assert job.returncode == 1
    assert "Use -n 1" in job.stderr.splitlines()[-1]


def test_a_rank_that_cannot_join_does_not_run_the_script(write):
    env = {"SLURM_PROCID": "1", "SLURM_NTASKS": "2", "SLURM_STEP_NODELIST": "localhost"}
    env |= {"SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0", "BRIGADE_TIMEOUT": "never"}
    job = ranks.launch("python", 1, *RUN, write("print('trained')"), env=env)
    assert (job.returncode, job.stdout) == (1, "")
    assert "BRIGADE_TIMEOUT" in job.stderr


@pytest.mark.parametrize(
    ("words", "env", "cause"),
    [
        ([], {}, "name a script"),
        (["trian.py"], {}, "there is no script trian.py"),
        (["python", "script.py"], {}, "Leave that word out"),
        (["--plan", "plan.json", "script.py"], {}, "plan.json"),
        (["-n", "0", "script.py"], {}, "'0' is not a positive whole number"),
        (["--bucket-cap-mb", "nan", "script.py"], {}, "neither a size"),
        (["--bucket-splits", "3;4", "script.py"], {}, "not a list of indices"),
        (["--bucket-tensors", "2", "--bucket-cap-mb", "1", "script.py"], {}, "not allowed with"),
        (["--grace", "5", "script.py"], {}, "Add -n"),
        (["-n", "2", "--grace", "-1", "script.py"], {}, "not a number of seconds"),
        (["-n", "2", "--max-restarts", "1.5", "script.py"], {}, "not a whole number"),
        (["--monitor", "", "script.py"], {}, "name a folder"),
        (["--monitor", "script.py"], {}, "name a folder"),
        (
            ["-n", "2", "script.py"],
            {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"},
            "mpirun has started the ranks already",
        ),
    ],
)
def test_mistakes_are_named_before_anything_starts(words, env, cause, write, monkeypatch, capsys):
    write("")
    monkeypatch.setattr(os, "execv", None)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit) as end:
        sys.exit(main(["run", *words]))
    assert end.value.code in (1, 2)
    assert cause in capsys.readouterr().err
