"""Runs a script under `brigade run`, and then as under torchrun, which is its oracle.

The two are different processes, since the command changes torch for good. The first leave what
they have seen in a folder, for the second.
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from support import ranks

# Each has ranks of its own, so there are few. Every model has a layer a.
COMMANDS = [
    {"optim": True},
    {"plan": "plan.json"},
    {"monitor": "records"},
    {"optim": True, "monitor": "records", "bucket_tensors": 1},
    {"optim": True, "wire_dtype": torch.bfloat16, "wire_deny": "*.bias", "bucket_cap_mb": "auto"},
    {"wire_dtype": torch.float16, "wire_allow": "layers.a.*", "accumulate": "fp32"},
    {"optim": True, "average": False, "bucket_splits": 0},
    {"monitor": "records", "check_replicas_every": 1, "bucket_cap_mb": 1e-4},
]
PLANNED_LAYERS = {"a": "dense", "b": "shift"}
_PLAN = Path(__file__).with_name("plan.json")
_WORDS = {torch.bfloat16: "bf16", torch.float16: "fp16", "plan.json": str(_PLAN)}


def words(command):
    """The options as they are typed."""
    typed = []
    for name, value in command.items():
        typed.append(f"--{'no-' * (value is False)}{name.replace('_', '-')}")
        typed += [] if isinstance(value, bool) else [_WORDS.get(value, str(value))]
    return typed


def enter(options):
    """Does to a forked rank, which has imported torch, what the command does to a new Python."""
    from brigade import _cli
    from brigade._run.replace import replace

    os.chdir(os.environ["BRIGADE_TRACE_DIR"])  # which goes with the ranks
    os.environ.setdefault("LOCAL_RANK", os.environ["RANK"])
    os.environ.update(LOCAL_WORLD_SIZE=os.environ["WORLD_SIZE"], TORCHELASTIC_RUN_ID="test")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")  # unused, as the store is a file
    with mock.patch("os.execv", return_value=None):
        assert _cli.main(["run", *options, __file__]) == 0
    replace(json.loads(os.environ["_BRIGADE_RUN"]))


def launch(file, size, options):
    """Runs the file under the real commands. Returns the first that failed, if one did."""
    file = os.path.abspath(file)
    with tempfile.TemporaryDirectory() as folder:
        env = {"TEST_SEEN": folder, "BRIGADE_TRACE_DIR": folder}
        options = [f"{folder}/{word}" if word == "records" else word for word in options]
        command = "-m", "brigade", "run", "-n", size, *options, file
        done = ranks.launch("python", 1, *command, env=env)
        if done.returncode == 0:
            done = ranks.launch("torchrun", size, file, env={**env, "TEST_ORACLE": "1"})
    return done if done.returncode else None


def relaunch(size, options):
    """For the top of a file that was started by hand, and that only the ranks are to run on."""
    if "TEST_SEEN" not in os.environ:
        failed = launch(sys.argv[0], size, options)
        sys.exit(failed and failed.stderr)
