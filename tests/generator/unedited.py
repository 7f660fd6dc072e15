"""The ranks for scripts under `brigade run`: forked ones that live on, or the real commands'."""

import re
import tempfile
from pathlib import Path

from generator import commands
from support.search import Failure

_STANDALONE = """\
import os, sys
from datetime import timedelta

os.environ.update({environment!r})
sys.path.append({tests!r})
import torch
import torch.distributed as dist

import brigade
from generator import commands
from support import cards

commands.relaunch({size}, {options!r})  # under brigade run, and then under torchrun
if placement := os.environ.get("TEST_PLACEMENT"):  # run this under scripts/simulate-gpus 6
    os.environ["LOCAL_RANK"] = str(cards.take(placement, int(os.environ["RANK"])))
dist.init_process_group({backend!r}, timeout=timedelta(seconds={timeout}))

{prelude}

{program}
dist.destroy_process_group()
"""


class Forked:
    """Like `LiveRanks`. A program runs on those `under_command`, and then on those of `stock`."""

    def __init__(self, under_command, stock, options):
        self._ours, self._stock, self._options = under_command, stock, options

    def run(self, program):
        return [*self._ours.run(program), *self._stock.run(program)]

    def standalone(self, program):
        ours = self._ours
        return _STANDALONE.format(
            **vars(ours),
            environment={name: value for name, value in ours.env.items() if name != "TEST_SEEN"},
            options=self._options,
            program=program,
            tests=str(Path(__file__).parents[1]),
        )


class Launched(Forked):
    """Each program is a file for `brigade run -n` and torchrun, which takes seconds."""

    def run(self, program):
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "train.py")
            file.write_text(self.standalone(f'{program}\nassert not result, ": ".join(result)'))
            if failed := commands.launch(file, self._ours.size, self._options):
                kinds = re.findall(r"AssertionError: (\w+):|(\w+Error):", failed.stderr)
                raise Failure.of_kind("".join(kinds[0]) if kinds else "Crash", failed.stderr)
        return []
