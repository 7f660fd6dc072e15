"""Run a script that was written for torchrun and stock DDP on brigade, with no edit.

With -n it starts the ranks on this host. Under mpirun, srun or torchrun it is one rank.
Everything after the script is the script's.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import site
import subprocess
import sys
from pathlib import Path
from typing import Any

from brigade import _C, _run
from brigade._ddp.options import Options
from brigade._ddp.plan import plan_text
from brigade._run import ranks
from brigade._run.outcome import say

EXAMPLE = """
brigade run -n 2 --monitor runs/first train.py --epochs 3
mpirun -np 16 --bind-to none brigade run --wire-dtype bf16 train.py
torchrun --nproc-per-node 8 -m -- brigade run --optim -m my_package.train
"""

_GRACE = 300


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False  # or it would look at the script's options too
    parser.usage = "%(prog)s [-n N] [options] (script.py | -m module) [argument ...]"
    add = parser.add_argument
    add("-n", type=_positive, metavar="N", help="start N ranks, each with its share of the cores")
    add("-m", action="store_true", help="the script is a module, as in python -m")
    add("--monitor", type=_folder, metavar="DIR", help="record gradients and timings there")
    add("--optim", action="store_true", help="fuse the updates of Adam, AdamW and SGD")
    add("--grace", type=_seconds, metavar="SECONDS", help=f"from SIGTERM to SIGKILL ({_GRACE})")
    add("--max-restarts", type=_count, metavar="N", help="start all ranks again after a failure")
    add("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)

    wrapper = parser.add_argument_group("the wrapper's options, which override the script's")
    add = wrapper.add_mutually_exclusive_group().add_argument
    add("--bucket-cap-mb", type=_cap, metavar="MIB", help='the size of a bucket, or "auto"')
    add("--bucket-tensors", type=_positive, metavar="N", help="the tensors in a bucket")
    add("--bucket-splits", type=_indices, metavar="I,J,...", help="cut after these parameters")
    add("--plan", type=os.path.abspath, metavar="FILE", help="the buckets of an earlier run")
    add = wrapper.add_argument
    add("--wire-dtype", type=str.lower, choices=["fp16", "bf16"], help="what gradients travel in")
    add("--wire-allow", action="append", metavar="GLOB", help="only these parameters use that")
    add("--wire-deny", action="append", metavar="GLOB", help="these travel in fp32")
    add("--accumulate", choices=["fp32", "native"], help="how 16-bit values are added")
    add("--no-average", dest="average", action="store_false", default=None, help="sum, not mean")
    add("--check-replicas-every", type=_positive, metavar="STEPS", help="compare ranks' weights")


def run(arguments: argparse.Namespace) -> int:
    command = _python_arguments(arguments)
    launch = _C.detect_launch()
    if arguments.n and (launch.size != 1 or "TORCHELASTIC_RUN_ID" in os.environ):
        raise _C.UsageError(
            f"{launch.launcher} has started the ranks already, and -n would start a job in each of "
            "them. Leave -n out."
        )
    if not arguments.n and (arguments.grace, arguments.max_restarts) != (None, None):
        raise _C.UsageError(
            "--grace and --max-restarts are for the ranks that -n starts. Add -n, or use the "
            "options of the launcher that starts them."
        )
    plan_text(arguments.plan)  # fails once, and not on each rank
    options = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(Options)}
    settings = {
        "prefix": sys.prefix,
        "several": (arguments.n or launch.size) != 1,
        "joins": not arguments.n and launch.launcher not in ("plain python", "torchrun"),
        "wrapper": {name: value for name, value in options.items() if value is not None},
        "monitor": arguments.monitor and os.path.abspath(arguments.monitor),
        "optim": arguments.optim,
    }
    if launch.rank == 0:
        say(_summary(settings, arguments.monitor))
    startup = str(Path(_run.__file__).with_name("startup"))
    os.environ.update(
        PYTHONPATH=os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")])),
        _BRIGADE_RUN=json.dumps(settings),
    )
    if arguments.n:
        grace = _GRACE if arguments.grace is None else arguments.grace
        return ranks.start(arguments.n, command, grace, arguments.max_restarts or 0)
    os.execv(sys.executable, [sys.executable, *command])


def _python_arguments(arguments: argparse.Namespace) -> list[str]:
    words = arguments.script[1:] if arguments.script[:1] == ["--"] else arguments.script
    if not words:
        raise _C.UsageError("name a script, or with -m a module.")
    if not arguments.m and words[0] != "-" and not os.path.exists(words[0]):
        cure = "Leave that word out." if words[0].startswith("python") else "For a module, use -m."
        raise _C.UsageError(f"there is no script {words[0]}. {cure}")
    installed = any(Path(folder, "brigade-run.pth").exists() for folder in site.getsitepackages())
    if sys.flags.ignore_environment and not installed:
        raise _C.UsageError("brigade reaches the script by PYTHONPATH. Leave out -E and -I.")
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    given = getattr(sys.stdout, "write_through", False) and not os.environ.get("PYTHONUNBUFFERED")
    unbuffered = arguments.n or given  # as under torchrun
    kind = ["-m"] if arguments.m else ["--"] * words[0].startswith("-")
    return [*flags, *["-u"] * bool(unbuffered), *kind, *words]


def _summary(settings: dict[str, Any], monitor: str | None) -> str:
    options = ", ".join(f"{name}={value}" for name, value in settings["wrapper"].items())
    wrapper = "DistributedDataParallel" + (f" ({options})" if options else "")
    fuses = ", fuses its optimizers' updates" if settings["optim"] else ""
    records = f", and records in {monitor}" if monitor else ""
    return f"brigade replaces torch's {wrapper} and its backends{fuses}{records}."


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < float("inf"):
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")


def _folder(text: str) -> str:
    if not text or os.path.isfile(text):
        raise argparse.ArgumentTypeError(f"name a folder, not {'the file ' * bool(text)}{text!r}")
    return text


def _cap(text: str) -> float | str:
    if text.lower() == "auto":
        return "auto"
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise argparse.ArgumentTypeError(f'{text!r} is neither a size in MiB nor "auto"')


def _indices(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not words or not all(word.isdecimal() for word in words):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of indices, such as 3,10,25")
    return [int(word) for word in words]
