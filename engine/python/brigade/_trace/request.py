"""Asks a running job for its dumps. engine/trace/dump_request.h has the other end."""

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from brigade import _C
from brigade._trace.attempts import read_job
from brigade._trace.dump import Job, ranks_in

_SECONDS = 15


def ask(pid: int, folder: Path) -> Job:
    """`pid` is any rank's on this host, or their launcher's."""
    if not Path(f"/proc/{pid}").is_dir():
        raise _C.UsageError(f"there is no process {pid} on this host.")
    folder.mkdir(parents=True, exist_ok=True)
    requests = (_C.request_dumps(each, os.fsencode(folder.absolute())) for each in _family(pid))
    if (request := next(filter(None, requests), None)) is None:
        raise _C.UsageError(
            f"process {pid} is no rank of a brigade job, and has started none. Give the pid of a "
            "rank or of its launcher, as the user who runs it."
        )
    deadline = time.monotonic() + _SECONDS
    job = None
    while time.monotonic() < deadline:
        time.sleep(0.3)
        with contextlib.suppress(_C.UsageError):
            job = read_job(folder, request)
            peers = {rank for dump in job.dumps for rank in ranks_in(dump.state["peers"])}
            if peers <= {dump.rank for dump in job.dumps}:
                return job
    if job is None:
        raise _C.UsageError(
            f"no rank has written to {folder} within {_SECONDS} s. The job may be suspended, or "
            "unable to write there."
        )
    job.notes.append("Ranks on other hosts write to the same path, so it should be a shared one.")
    return job


def _family(pid: int) -> Iterator[int]:
    """The process, and then its descendants."""
    yield pid
    children = defaultdict(list)
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):  # it has just ended
            parent = stat.read_bytes().rpartition(b")")[2].split()[1]
            children[int(parent)].append(int(stat.parent.name))
    found = list(children[pid])
    for child in found:
        yield child
        found += children.pop(child, ())
