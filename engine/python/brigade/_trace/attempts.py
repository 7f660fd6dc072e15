"""Chooses among the attempts in a folder of dumps. engine/trace/dump_folder.h writes them."""

import contextlib
import json
import shlex
from pathlib import Path

from brigade import _C
from brigade._trace.dump import Job, read_dumps

_MOST_STATE_BYTES = 1 << 24


def read_job(place: Path, request: str | None = None) -> Job:
    """The dumps of the latest attempt in a folder, or the one dump that `place` names.

    With a `request`, only those that answer it.
    """
    if place.is_file():
        return read_dumps([place], place)
    attempts = {folder: paths for folder in _attempts_in(place) if (paths := _dumps_in(folder))}
    # Earlier versions wrote straight into the folder, and users may gather the hosts' dumps there.
    loose = _dumps_in(place)
    if request is not None:
        answers = [
            p for paths in [loose, *attempts.values()] for p in paths if _answers(p, request)
        ]
        return read_dumps(answers, place)

    job, passed_over = None, []
    for folder, paths in attempts.items():
        try:
            job = read_dumps(paths, folder)
            break
        except _C.UsageError as error:
            passed_over.append(error)
    if job is None and passed_over and not loose:
        raise passed_over[0]
    if job is None:
        job = read_dumps(loose, place)
    else:
        with contextlib.suppress(_C.UsageError):
            job = _with_loose_dumps(job, read_dumps(loose, place), place)
    job.notes += [f"A later attempt was left out: {error}" for error in passed_over]
    shown = {dump.path.parent for dump in job.dumps}
    if others := [shlex.quote(str(folder)) for folder in attempts if folder not in shown]:
        job.notes.append("For the other attempts, the latest first, run:")
        job.notes += [f"  brigade trace {folder}" for folder in others]
    return job


def _attempts_in(folder: Path) -> list[Path]:
    """The latest first, since a name begins with the time."""
    return sorted(filter(Path.is_dir, folder.glob("attempt-*")), reverse=True)


def _dumps_in(folder: Path) -> list[Path]:
    return sorted(filter(_may_be_dump, folder.iterdir()))


def _answers(path: Path, request: str) -> bool:
    """The state, which names the request, is a dump's second line."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                lines = (file.readline(_MOST_STATE_BYTES) for _ in range(2))
                return any(json.dumps(request).encode() in line for line in lines)
    return False


def _with_loose_dumps(attempt: Job, loose: Job, folder: Path) -> Job:
    if max(dump.time for dump in loose.dumps) >= max(dump.time for dump in attempt.dumps):
        return loose
    files = f"{shlex.quote(str(folder))}/*.jsonl"
    attempt.notes.append(f"For the older dumps outside any attempt, run: brigade trace {files}")
    return attempt


def _may_be_dump(path: Path) -> bool:
    return path.suffix.lower() == ".jsonl" and not path.name.startswith(".")
