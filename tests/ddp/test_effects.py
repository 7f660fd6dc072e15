"""What docs/effects.md lists ends with its cause."""

import gc

import torch
import torch.distributed as dist
from support import ranks
from support.oracle import Net, assert_next_step_is_right
from torch.amp import GradScaler

import brigade


def engine():
    return torch.autograd.Variable._execution_engine


def test_autograds_engine_is_wrapped_until_the_last_wrapper_has_gone():
    def check():
        original = engine()
        first, second = (brigade.DistributedDataParallel(Net()) for _ in range(2))
        assert_next_step_is_right(first)
        del first
        gc.collect()
        assert engine() is not original
        assert_next_step_is_right(second)
        del second
        gc.collect()
        assert engine() is original

    ranks.run(check, 2)


def test_collect_all_is_wrapped_until_the_groups_are_destroyed(tmp_path):
    def check():
        original = torch._C._collect_all
        dist.init_process_group("brigade", f"file://{tmp_path}/store", rank=0, world_size=1)
        assert torch._C._collect_all is not original
        dist.destroy_process_group()
        gc.collect()
        assert torch._C._collect_all is original

    ranks.run(check, 1, backend=None)


def test_a_scaler_is_wrapped_until_the_monitor_closes_and_anothers_wrapper_stays():
    def check():
        scale, update = GradScaler.scale, GradScaler.update
        net = Net()
        monitor = brigade.Monitor(net, torch.optim.SGD(net.parameters()))
        ours = GradScaler.scale
        assert ours is not scale and GradScaler.update is not update
        GradScaler.scale = theirs = lambda self, loss: ours(self, loss)
        monitor.close()
        assert GradScaler.update is update and GradScaler.scale is theirs
        assert GradScaler("cpu", init_scale=4).scale(torch.ones(())) == 4

    ranks.run(check, 1)
