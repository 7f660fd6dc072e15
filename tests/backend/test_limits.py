"""What the system refuses: large files, threads, and the folder for dumps."""

import ctypes
import os
import resource
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support import ranks
from torch import nn

import brigade


def start_group(folder):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("brigade", f"file://{folder}/store", rank=rank, world_size=size)


@pytest.mark.parametrize("limit", [64 << 10, 4 << 20])
def test_a_model_trains_that_is_larger_than_a_file_may_be(limit, tmp_path):
    def work():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        start_group(tmp_path)
        model = brigade.DistributedDataParallel(nn.Linear(2000, 2000, bias=False))
        ramp = torch.arange(2000.0)
        for step in range(3):
            model.zero_grad()
            (model(ramp * (2 * dist.get_rank() + step)) * ramp).sum().backward()
            torch.testing.assert_close(model.module.weight.grad, ramp.outer(ramp) * (step + 1))

    ranks.run(work, 2, backend=None)


def refuse_threads():
    """Gives new threads a stack that no address space holds."""
    libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(256)
    libc.pthread_attr_init(attributes)
    libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(1 << 60))
    assert libc.pthread_setattr_default_np(attributes) == 0


@pytest.mark.parametrize("call", ["init", "wrap", "async_op"])
def test_a_thread_that_cannot_start_is_named_as_the_cause(call, tmp_path):
    def work():
        if call != "init":
            start_group(tmp_path)
        refuse_threads()
        with pytest.raises(brigade.Error, match=r"cannot start a thread for .*ulimit -u"):
            match call:
                case "init":
                    start_group(tmp_path)
                case "wrap":
                    brigade.DistributedDataParallel(nn.BatchNorm1d(2))
                case "async_op":
                    dist.all_reduce(torch.ones(1), async_op=True)

    ranks.run(work, 2, backend=None)


def test_a_diagnosis_does_not_point_to_dumps_that_could_not_be_written(tmp_path):
    def work():
        group = dist.new_group(timeout=timedelta(seconds=2))
        try:
            if dist.get_rank() == 0:
                dist.barrier(group)
        finally:
            dist.barrier()

    (tmp_path / "file").touch()
    error, _ = ranks.outcomes(work, 2, env={"BRIGADE_TRACE_DIR": f"{tmp_path}/file/trace"})
    assert "cannot write a trace under" in str(error)
    assert "run: brigade trace" not in str(error)
