"""`timings()`, stragglers in the log, and profilers' ranges. Sleeps stand in for work."""

import math
import re
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.troubles import Sleepy
from torch import nn

import brigade
from brigade import _built

pytestmark = pytest.mark.alone


def train(model, steps, before=0.0, backward=0.0, between=None):
    for step in range(steps):
        time.sleep(before)
        loss = model(torch.ones(4, 8), backward).sum()
        if between:
            between(step, loss)
        loss.backward()


def sum_loss(_, loss):
    dist.all_reduce(loss.detach().clone())


@pytest.mark.parametrize("path", ranks.PATHS)
def test_timings_split_a_step_wherever_the_ranks_wait(path):
    def work():
        found = []
        for buffers, between, slow in [(False, None, 1), (True, None, 0), (False, sum_loss, 1)]:
            model = brigade.DistributedDataParallel(Sleepy(buffers))
            assert math.isnan(model.timings().step_ms) and model.timings().slowest_rank is None
            train(model, 8, 0.06 * (dist.get_rank() == slow), 0.02, between)
            found.append((slow, model.timings()))
        return found

    for rank, found in enumerate(ranks.run(work, 2, env=ranks.PATHS[path])):
        for slow, (step, backward, communication, waiting, slowest) in found:
            assert slowest == slow and step > 79 and 19.9 < backward < step - 30
            assert 0 < communication < step - backward - 30
            assert waiting < 20 if rank == slow else waiting > 40


def test_rounds_that_were_no_step_of_all_ranks_are_not_timed():
    def work():
        model = brigade.DistributedDataParallel(Sleepy())
        with model.join():
            train(model, 1 + 5 * dist.get_rank())
        assert model.timings().slowest_rank is None

        def fail(_, loss):
            if dist.get_rank() == 1:
                model.module.out.weight.register_hook(lambda _: 1 / 0)

        model = brigade.DistributedDataParallel(Sleepy())
        train(model, 1)
        for _ in range(3):
            with pytest.raises((ZeroDivisionError, brigade.RoundAborted)):
                train(model, 1, between=fail)
        assert model.timings().slowest_rank is None
        model.module.out = nn.Linear(8, 8)
        train(model, 6, 0.03 * dist.get_rank())
        assert model.timings().slowest_rank == 1

    ranks.run(work, 2)


def test_a_step_that_follows_a_failed_one_is_not_timed_together_with_it():
    def work():
        model = brigade.DistributedDataParallel(Sleepy())
        for _ in range(4):
            train(model, 1)
            hook = model.module.out.weight.register_hook(lambda _: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                train(model, 1)
            hook.remove()
        train(model, 1)
        assert model.timings().slowest_rank is None

    ranks.run(work, 2)


def test_a_straggler_is_named_once_with_no_monitor_and_a_rank_that_saves_is_not(capfd):
    def work():
        first, second = (brigade.DistributedDataParallel(Sleepy()) for _ in range(2))
        rank = dist.get_rank()
        for step in range(75):
            time.sleep(0.02 + 0.04 * (rank == 2) + 0.3 * (rank == 0 and step % 15 == 0))
            (first(torch.ones(4, 8)) + second(torch.ones(4, 8))).sum().backward()
        with brigade.Monitor(
            first, on_alert=lambda alert: pytest.fail(alert.message)
        ):  # it is old news
            train(first, 1)

    ranks.run(work, 3)
    (line,) = capfd.readouterr().err.splitlines()
    host = re.escape(socket.gethostname())
    words = rf"rank 2 \(on {host}\) keeps the others waiting, by \d+ ms .* That is \d+% of all"
    assert re.search(words, line) and "late before backward" in line


RANGES = {
    f"brigade::{name}" for name in ["buffers", "launch", "flush", "wait", "close", "optimizer"]
}


def two_steps():
    model = brigade.DistributedDataParallel(Sleepy(True), bucket_tensors=2)
    optimizer = brigade.optim.AdamW(model.parameters())
    for _ in range(2):
        train(model, 1)
        optimizer.step()


def test_torchs_profiler_shows_the_parts_of_a_step():
    def work():
        with torch.profiler.profile() as profile:
            two_steps()
        events = [event for event in profile.events() if event.name.startswith("brigade::")]
        assert {event.name for event in events} == RANGES
        assert sum(event.name == "brigade::launch" for event in events) == 2 * 3
        waits = [event for event in events if event.name == "brigade::wait"]
        assert [wait.cpu_parent.name for wait in waits] == ["brigade::close"] * 2

    ranks.run(work, 2)


# What a tool such as Nsight Systems does to hear NVTX's calls.
TOOL = """
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>
static int push(const char* name) { return dprintf(2, "push %s\\n", name); }
static int pop(void) { return dprintf(2, "pop\\n"); }
int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t table_of) {
  const NvtxExportTableCallbacks* callbacks = table_of(NVTX_ETID_CALLBACKS);
  NvtxFunctionTable table;
  unsigned size;
  callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size);
  *table[NVTX_CBID_CORE_RangePushA] = (NvtxFunctionPointer)push;
  *table[NVTX_CBID_CORE_RangePop] = (NvtxFunctionPointer)pop;
  return 1;
}
"""


@pytest.mark.skipif(not (_built.CUDA and shutil.which("nvcc")), reason="needs the CUDA Toolkit")
def test_nvtx_shows_them_too(tmp_path, capfd):
    include = Path(shutil.which("nvcc")).resolve().parents[1] / "include"
    compile_tool = [
        "cc",
        "-shared",
        "-fPIC",
        f"-I{include}",
        "-xc",
        "-",
        "-o",
        tmp_path / "tool.so",
    ]
    subprocess.run(compile_tool, input=TOOL, text=True, check=True)
    ranks.run(two_steps, 2, env={"NVTX_INJECTION64_PATH": str(tmp_path / "tool.so")})
    lines = capfd.readouterr().err.splitlines()
    pushed = [line.removeprefix("push ") for line in lines if line.startswith("push")]
    assert set(pushed) == RANGES and len(pushed) == lines.count("pop")
