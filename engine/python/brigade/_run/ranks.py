"""`-n`: starts ranks on this host with torchrun's variables, and ends as they do.

torch's own launcher serves its store on every interface, passes on no signal but those that end a
job, and leaves its ranks running when it is killed.
"""

import contextlib
import os
import queue
import signal
import subprocess
import sys
import time

import torch

from brigade import _C, _launch
from brigade._run.outcome import say

_ENDING = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT
# The seconds in which a failed rank's peers can raise, say why, and write their records.
_NOTICE = 5


def start(ranks: int, arguments: list[str], grace: float, restarts: int) -> int:
    """Runs `python *arguments` as each rank. Returns the job's exit status."""
    cores = min(torch.get_num_threads(), len(os.sched_getaffinity(0)))
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // ranks)))
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    signals: queue.SimpleQueue[int] = queue.SimpleQueue()
    for number in (*_ENDING, signal.SIGUSR1, signal.SIGUSR2):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as by nohup
            signal.signal(number, lambda number, _: signals.put(number))
    for attempt in range(restarts + 1):
        store = _launch.serve(_launch.LOOPBACK, 0, _C.default_timeout())
        variables = _variables(ranks, store.port, attempt, restarts)
        started = [_Rank(rank, arguments, variables) for rank in range(ranks)]
        status, ending = _wait(started, signals, grace)
        if ending or not status or attempt == restarts:
            break
        say(f"the job failed, and starts again: restart {attempt + 1} of {restarts}.")
    if ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # a shell's loop ends only so
        signal.signal(ending, signal.SIG_DFL)
        signal.raise_signal(ending)
    status = -ending or status
    return status if status >= 0 else 128 - status


def _variables(ranks: int, port: int, attempt: int, restarts: int) -> dict[str, object]:
    return {
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"], ranks),
        **dict(GROUP_RANK=0, GROUP_WORLD_SIZE=1, ROLE_NAME="default"),
        **dict(MASTER_ADDR=_launch.LOOPBACK, MASTER_PORT=port, TORCHELASTIC_USE_AGENT_STORE=True),
        **dict(TORCHELASTIC_RESTART_COUNT=attempt, TORCHELASTIC_MAX_RESTARTS=restarts),
        "TORCHELASTIC_RUN_ID": "none",
    }


class _Rank:
    """A process in a session of its own, so that a terminal's signals reach it only through us."""

    def __init__(self, rank: int, arguments: list[str], variables: dict[str, object]) -> None:
        self.rank = rank
        variables = variables | dict.fromkeys(["RANK", "LOCAL_RANK", "ROLE_RANK"], rank)
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        self.process = subprocess.Popen(
            [sys.executable, *arguments], env=environment, start_new_session=True
        )
        # If the launcher dies, this shell reads the pipe's end and kills the rank and its children.
        self._keeper = subprocess.Popen(
            ["/bin/sh", "-c", f"read line || kill -s KILL -- -{self.process.pid}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def send(self, number: int, children_too: bool = False) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            (os.killpg if children_too else os.kill)(self.process.pid, number)

    def release(self) -> None:
        self._keeper.communicate(b"\n")


def _wait(ranks: list[_Rank], signals: "queue.SimpleQueue[int]", grace: float) -> tuple[int, int]:
    """Returns the failure's status and the signal that ended the job. Each is 0 if none came."""
    status = ending = 0
    stop_at = kill_at = never = float("inf")
    while ranks:
        with contextlib.suppress(queue.Empty):
            number = signals.get(timeout=0.05)
            for rank in ranks:
                # A loader's workers must live while their rank saves, and expect only Ctrl-C.
                rank.send(number, children_too=number == signal.SIGINT)
            if number in _ENDING:
                again = number == ending == signal.SIGINT
                ending, kill_at = number, min(kill_at, time.monotonic() + (0 if again else grace))
        for rank in [rank for rank in ranks if rank.process.poll() is not None]:
            ranks.remove(rank)
            code = rank.process.returncode
            # A failure's peers raise, and exit with 1, and may be the first to end.
            if code and status in (0, 1) and kill_at == never:
                status, stop_at = code, min(stop_at, time.monotonic() + _NOTICE)
                if code < 0:
                    say(f"rank {rank.rank} was ended by a signal: {signal.strsignal(-code)}.")
            if status or ending:
                rank.send(signal.SIGTERM, children_too=True)
            rank.release()
        if time.monotonic() >= stop_at and kill_at == never:
            kill_at = time.monotonic() + grace
            for rank in ranks:
                rank.send(signal.SIGTERM)
        elif ranks and time.monotonic() >= kill_at:
            for rank in ranks:
                say(f"rank {rank.rank} has not ended, and is killed. --grace gives it {grace:g} s.")
                rank.send(signal.SIGKILL, children_too=True)
            for rank in ranks:
                rank.process.wait()
    return status, ending
