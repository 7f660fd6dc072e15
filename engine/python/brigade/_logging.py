"""`brigade.get_logger`: standard loggers under the engine's level, file and line format."""

import logging
import os
import sys
import threading
from pathlib import Path

import torch.distributed as dist

from brigade import _C

_LEVELS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "off": logging.CRITICAL + 1,
}
_lock = threading.Lock()


def get_logger(name: str | None = None) -> logging.Logger:
    """The logger "brigade.NAME". Below a warning it speaks on rank 0 only.

    Warnings and errors show on every rank, and each line says which. `BRIGADE_LOG` sets the level
    (by default info), `BRIGADE_LOG=info:all` lets all ranks speak, and `BRIGADE_LOG_FILE` keeps a
    copy. It works before `init`, and touches no logger outside "brigade".
    """
    if name is not None and not isinstance(name, str):
        raise _C.UsageError(f"a logger's name must be a string, not {name!r}.")
    level, all_ranks, file = _C.log_settings()
    with _lock:
        parent = logging.getLogger("brigade")
        if not any(isinstance(handler, _Stderr) for handler in parent.handlers):
            _set_up(parent, _LEVELS[level or "info"], file, all_ranks)
        name = (name or "brigade").removeprefix("brigade.")
        logger = parent if name == "brigade" else parent.getChild(name)
        # On the logger too, so that it holds for the handlers that the user adds.
        if not any(isinstance(existing, _RankFilter) for existing in logger.filters):
            logger.addFilter(_RankFilter(all_ranks))
    return logger


def adopt(logger: logging.Logger) -> None:
    """For one of brigade's own loggers, which like the engine shows only warnings unless asked."""
    get_logger(logger.name)
    if logger.level == logging.NOTSET and _C.log_settings()[0] is None:
        logger.setLevel(logging.WARNING)


def _set_up(logger: logging.Logger, level: int, file: str, all_ranks: bool) -> None:
    handlers: list[logging.Handler] = [_Stderr()]
    if file:
        try:
            Path(file).parent.mkdir(parents=True, exist_ok=True)
            handlers.append(logging.FileHandler(file, encoding="utf-8", errors="backslashreplace"))
        except OSError as error:
            raise _C.UsageError(f"BRIGADE_LOG_FILE cannot be written: {error}") from error
    for handler in handlers:
        handler.addFilter(_RankFilter(all_ranks))
        handler.setFormatter(_Formatter())
        logger.addHandler(handler)
    if logger.level == logging.NOTSET:
        logger.setLevel(level)
    logger.propagate = False  # or a handler of the root logger would say each line again


def _rank() -> int:
    if dist.is_initialized():
        return dist.get_rank()
    try:
        return _C.detect_launch().rank
    except _C.UsageError:  # init() reports that; a job that starts its group by hand may set RANK
        rank = os.environ.get("RANK", "")
        return int(rank) if rank.isdecimal() else 0


class _RankFilter(logging.Filter):
    def __init__(self, all_ranks: bool) -> None:
        super().__init__()
        self._all_ranks = all_ranks

    def filter(self, record: logging.LogRecord) -> bool:
        return self._all_ranks or record.levelno >= logging.WARNING or _rank() == 0


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        time = f"{self.formatTime(record, '%H:%M:%S')}.{int(record.msecs):03}"
        return f"{time} {record.name} {record.levelname.lower()} [rank {_rank()}] {record.message}"


class _Stderr(logging.Handler):
    """Writes to whatever `sys.stderr` is at the time."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(self.format(record) + "\n")
            sys.stderr.flush()
        except Exception:
            self.handleError(record)
