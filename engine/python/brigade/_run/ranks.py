"""`-n`: starts ranks on this host with torch's launcher, and ends as they do."""

import logging
import os
import signal
import sys
import tempfile

import torch
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from brigade._run.outcome import say

_LOOPBACK = "127.0.0.1"


def start(ranks: int, arguments: list[str]) -> int:
    """Runs `python *arguments` as each rank. Returns the job's exit status."""
    cores = min(torch.get_num_threads(), len(os.sched_getaffinity(0)))
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // ranks)))
    logging.disable(logging.ERROR)  # the launcher's account of a failure would bury the script's
    with tempfile.TemporaryDirectory() as logs:
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=ranks,
            logs_specs=DefaultLogsSpecs(logs),
            rdzv_backend="c10d",
            rdzv_endpoint=f"{_LOOPBACK}:0",
            local_addr=_LOOPBACK,
            max_restarts=0,
            run_id="none",
        )
        try:
            elastic_launch(config, sys.executable)(*arguments)
            return 0
        except SignalException as interruption:
            status = -interruption.sigval
        except ChildFailedError as error:
            status = _status({rank: failure.exitcode for rank, failure in error.failures.items()})
    if -status in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # a shell's loop ends only so
        signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status if status > 0 else 128 - status


def _status(failures: dict[int, int]) -> int:
    """The most telling. A failure's peers raise, and exit with 1, or the launcher ends them."""
    lesser = {1: 1, -signal.SIGTERM: 2}
    rank, status = min(failures.items(), key=lambda failure: lesser.get(failure[1], 0))
    if status < 0:
        say(f"rank {rank} was ended by a signal: {signal.strsignal(-status)}.")
    return status
