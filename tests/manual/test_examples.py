"""Runs the manual's examples, and compares what they print. pages.py says how they are written.

A launcher and its ranks take seconds to import torch. So forked ranks stand in for it, unless the
script depends on `brigade run`. With TEST_AS_TYPED=1 every command goes to a shell as it stands.
"""

import os
import re
import runpy
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from pages import PAGES, ROOT, Command
from support import ranks

from brigade import _cli

SCRIPTS = {name: text for page in PAGES for name, text in page.scripts().items() if name}
# The launchers that forked ranks stand in for, and the program that each then runs.
LAUNCHERS = {
    r"brigade run -n (?P<ranks>\d+) ": "python ",
    r"mpirun -np (?P<ranks>\d+) --bind-to none ": "",
    r"torchrun --nproc-per-node (?P<ranks>\d+) ": "python ",
    r"torchrun --nnodes (?P<hosts>\d+) --nproc-per-node (?P<ranks>\d+) (--\S+ \S+ )*": "python ",
}


def needs_brigade_run(line):
    """Whether it gives that command options, or a script that does not join the job by itself."""
    if "brigade run" not in line:
        return False
    script = re.search(r"brigade run -n \d+ (\S+\.py)", line)
    return not script or "brigade.init()" not in Path(script[1]).read_text()


def run_as_typed(line):
    """Returns the exit status, and both streams in one."""
    script = f"unset BRIGADE_TRACE_DIR; exec 2>&1; {line}"
    if hosts := re.search(r"--nnodes (\d+)", line):  # once on each host
        job = ranks.on_hosts("bash", "-c", script, env={"HOST_RANKS": "1 " * int(hosts[1])})
    else:
        command = "timeout", "120", "bash", "-c", script
        job = subprocess.run(command, capture_output=True, text=True)
    return job.returncode, job.stdout + job.stderr


def run_forked(line, capfd):
    variables, line = re.fullmatch(r"((?:\w+=\S+ )*)(.*)", line).groups()
    env = dict(word.split("=", 1) for word in variables.split())
    size, hosts = 1, 1
    for launcher, program in LAUNCHERS.items():
        if start := re.match(launcher, line):
            line = program + line[start.end() :]
            size, hosts = int(start["ranks"]), int(start.groupdict().get("hosts", 1))
            break
    if hosts > 1:
        env["TEST_HOSTS"] = "".join(name * size for name in "abcdefgh"[:hosts])
    with socket.create_server(("127.0.0.1", 0)) as server:
        env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    program, *arguments = shlex.split(line, comments=True)
    assert program in ("brigade", "python"), f"no forked rank can stand in for {line!r}"

    def rank():
        del os.environ["BRIGADE_TRACE_DIR"]
        os.environ["LOCAL_RANK"] = str(int(os.environ["RANK"]) % size)
        os.environ["LOCAL_WORLD_SIZE"] = str(size)
        os.dup2(1, 2)
        sys.stdout.reconfigure(line_buffering=True)
        if program == "brigade":
            return _cli.main(arguments)
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
        return 0

    statuses = ranks.run(rank, size * hosts, backend=None, env=env)
    return max(statuses), capfd.readouterr().out


def case(page):
    needs_mpi = any(re.match("mpirun|brigade bench", c.line) for c in page.commands())
    return pytest.param(page, id=str(page), marks=[ranks.needs_mpi] * needs_mpi)


@pytest.mark.parametrize("page", [case(page) for page in PAGES if page.commands()])
def test_a_pages_commands_print_what_it_shows(page, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    Path("docs").symlink_to(ROOT / "docs")
    for name, text in SCRIPTS.items():
        Path(name).write_text(text)

    for command in page.commands():
        as_typed = os.environ.get("TEST_AS_TYPED") == "1" or needs_brigade_run(command.line)
        status, output = run_as_typed(command.line) if as_typed else run_forked(command.line, capfd)
        story = f"$ {command.line}\n{output}"
        # The doctor also fails for what is wrong with this machine, such as having one core.
        assert status == 0 or ("doctor" in command.line and "\nproblem: " in output), story
        assert command.missing_from(output) is None, story


def test_all_python_in_the_manual_is_run():
    unrun = [
        f"{page}: {name or 'a block before the first script'}"
        for page in PAGES
        for name, text in page.scripts().items()
        if SCRIPTS.get(name) != text or not any(name in c.line.split() for c in page.commands())
    ]
    assert unrun == []


@pytest.mark.parametrize(
    ("shown", "varies", "printed", "same"),
    [
        ("sum 81", False, "before\nsum 81\nafter", True),
        ("sum 81", False, "sum 810", False),
        ("one\ntwo", False, "two\none", False),
        ("one\none", False, "one", False),
        ("10:41:07.112 a ... z", False, "23:00:59.001 a b c z", True),
        ("rank 1 took 2.5 ms", False, "rank 1 took 2.6 ms", False),
        ("rank 1 took 2.5 ms", True, "rank 1 took 1.2e+03 ms", True),
        ("rank 1 took 2.5 ms", True, "rank 0 took 2.5 ms", False),
        ("rank 1 took 2.5 ms", True, "rank 1 took nan ms", False),
    ],
)
def test_what_counts_as_the_same_output(shown, varies, printed, same):
    command = Command("", shown.splitlines(), varies)
    assert (command.missing_from(printed) is None) == same
