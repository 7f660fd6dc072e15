"""The script's children and descriptors, and how `-n` ends its ranks.

The command runs in a forked process, and no script here imports torch, so each test is quick.
"""

import os
import signal
import time

import psutil
import pytest
from support import ranks

from brigade._cli import main
from brigade._run import outcome

PRELUDE = """
import os, signal, subprocess, sys, time
rank, launcher = int(os.environ.get("RANK", 0)), os.getppid()
def log(*words):
    os.write(1, " ".join(map(str, words)).encode() + b"\\n")
def meet():
    open(f"ready-{rank}", "w").close()
    while not all(os.path.exists(f"ready-{other}") for other in range(2)):
        time.sleep(0.01)
"""


@pytest.fixture
def run(tmp_path, capfd):
    """Returns the command's status, the script's lines in sorted order, and brigade's."""

    def run(script, *options):
        def command():
            os.chdir(tmp_path)
            os._exit(main(["run", *options, "script.py"]))

        (tmp_path / "script.py").write_text(PRELUDE + script)
        [died] = ranks.outcomes(command, 1, backend=None, device="cpu", deadline=60)
        output, errors = capfd.readouterr()
        return died.exit_code, sorted(output.splitlines()), errors

    return run


def test_children_get_brigade_however_they_are_started(run, tmp_path):
    (tmp_path / "child.py").write_text(
        "import os, sys\n"
        "hooked = any(type(finder).__name__ == '_AfterImport' for finder in sys.meta_path)\n"
        "print(hooked, os.environ.get('PYTHONPATH'), '_BRIGADE_RUN' in os.environ, flush=True)"
    )
    status, lines, errors = run("""
child = [sys.executable, "child.py"]
subprocess.run(child, env={"PYTHONPATH": "a"})
subprocess.run(child, env={}, close_fds=False)
subprocess.run([sys.executable, "-I", "child.py"], env={})
os.system(f"PYTHONPATH=b {sys.executable} child.py")
os.environ.clear()
os.environ["PYTHONPATH"] = "c"
subprocess.run(child)
os.execve(sys.executable, child, env={"PYTHONPATH": "d"})
""")
    assert status == 0, errors
    assert lines == [f"True {path} False" for path in (None, None, *"abcd")]


@pytest.mark.parametrize(
    "loss",
    ["os.closerange(3, 99)", "sys.argv[1:] or os.execv(sys.executable, [*sys.orig_argv, '1'])"],
)
def test_a_file_that_takes_the_number_of_a_descriptor_of_ours_is_left_alone(loss, run, tmp_path):
    (tmp_path / "data").write_text("mine\n")
    status, _, errors = run(
        f"""
{loss}
files = [open("data") for _ in range(20)]
import importlib.util, json
settings = json.loads(subprocess.getoutput("printenv _BRIGADE_RUN"))
spec = importlib.util.spec_from_file_location("outcome", {outcome.__file__!r})
spec.loader.exec_module(outcome := importlib.util.module_from_spec(spec))
outcome.notes.update(settings["notes"])
outcome.note("wrapped")
""",
        "--no-average",
    )
    assert status == 0, errors
    assert (tmp_path / "data").read_text() == "mine\n"
    assert "warning" not in errors


def test_the_users_signals_reach_each_rank_and_not_its_children(run):
    status, lines, _ = run(
        """
child = subprocess.Popen(["sleep", "60"])
wanted = signal.SIGUSR1, signal.SIGUSR2
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
meet()
for number in wanted:
    rank or os.kill(launcher, number)
for number in wanted:
    log(rank, signal.Signals(signal.sigwait([number])).name, child.poll())
child.kill()
""",
        "-n",
        "2",
    )
    assert (status, lines) == (0, [f"{rank} SIGUSR{n} None" for rank in (0, 1) for n in (1, 2)])


def test_after_sigterm_a_rank_may_save_until_the_grace_is_over(run):
    status, lines, errors = run(
        """
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
meet()
rank or os.kill(launcher, signal.SIGTERM)
signal.sigwait([signal.SIGTERM])
time.sleep(50 if rank else 0.2)
log(rank, "saved")
""",
        "-n",
        "2",
        "--grace",
        "2",
        "--max-restarts",
        "1",
    )
    assert (status, lines) == (-signal.SIGTERM, ["0 saved"])
    assert "rank 1 has not ended, and is killed" in errors
    assert "rank 0 has not" not in errors


@pytest.mark.parametrize(("restarts", "status"), [(1, 4), (3, 0)])
def test_a_failed_job_starts_again(restarts, status, run):
    found, lines, errors = run(
        """
log(attempt := int(os.environ["TORCHELASTIC_RESTART_COUNT"]), rank)
sys.exit(4 if rank == 1 and attempt < 2 else 0)
""",
        "-n",
        "2",
        "--max-restarts",
        str(restarts),
    )
    attempts = min(restarts, 2) + 1
    assert (found, lines) == (status, [f"{a} {rank}" for a in range(attempts) for rank in (0, 1)])
    assert errors.count("starts again") == attempts - 1


def test_no_rank_and_no_child_of_one_outlives_a_killed_launcher(run):
    status, lines, _ = run(
        """
signal.signal(signal.SIGTERM, signal.SIG_IGN)
log(os.getpid(), subprocess.Popen(["sleep", "60"]).pid)
meet()
time.sleep(0.2)
rank or os.kill(launcher, signal.SIGKILL)
time.sleep(60)
""",
        "-n",
        "2",
    )

    def runs(pid):
        try:
            return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 10
    while any(map(runs, pids := " ".join(lines).split())):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    assert (status, len(pids)) == (-signal.SIGKILL, 4)
