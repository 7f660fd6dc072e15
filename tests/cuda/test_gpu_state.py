"""The optimizer's state on GPUs, as it is saved and loaded."""

import copy
import os
import signal
import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import gpus
from support.gpus import GPU, batch, on_gpus
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import brigade
from brigade._regroup import regroup

pytestmark = gpus.MARKS

LAYERS, WIDTH = 32, 128


def start(**options):
    torch.manual_seed(0)
    layers = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS))
    model = brigade.DistributedDataParallel(nn.Sequential(*layers).to(GPU))
    return model, brigade.optim.AdamW(model.parameters(), **options)


def step(model, optimizer, number):
    model(batch(number, dist.get_rank(), shape=(2, WIDTH), dtype=torch.float32)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def by_load_state_dict(trained, fresh, _):
    saved = trained[1].state_dict()
    fresh[0].load_state_dict(trained[0].state_dict())
    return lambda: fresh[1].load_state_dict(saved)


def as_lightning_does(trained, fresh, folder):
    load = by_load_state_dict(trained, fresh, folder)

    def load_and_move():
        load()
        for entry in fresh[1].state.values():
            for key, value in entry.items():
                entry[key] = value if key == "step" else value.to(GPU)

    return load_and_move


def by_distributed_checkpoint(trained, fresh, folder):
    def state_of(pair):
        return dict(zip(("model", "optimizer"), get_state_dict(*pair), strict=True))

    def load():
        dcp.load(state := state_of(fresh), checkpoint_id=folder)
        set_state_dict(*fresh, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    dcp.save(state_of(trained), checkpoint_id=folder)
    return load


@pytest.mark.parametrize(
    "prepare", [by_load_state_dict, as_lightning_does, by_distributed_checkpoint]
)
def test_a_resume_takes_less_of_the_gpu_than_a_ranks_share_of_the_state(prepare, tmp_path):
    """torch.distributed.checkpoint makes zero gradients, which training has room for too."""

    def rank():
        trained, fresh = start(), start()
        for number in range(2):
            step(*trained, number)
        load = prepare(trained, fresh, tmp_path)
        weights = 4 * LAYERS * WIDTH**2
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        load()
        gradients = weights * (prepare is by_distributed_checkpoint)
        assert torch.cuda.max_memory_allocated() - before - gradients < weights / 2
        for pair in trained, fresh:
            step(*pair, 2)
        torch.testing.assert_close(fresh[0].state_dict(), trained[0].state_dict(), rtol=0, atol=0)

    on_gpus(rank)


def test_edits_to_the_state_count_whatever_the_script_looks_at_meanwhile():
    def rank():
        model, optimizer = start()
        step(model, optimizer, 0)
        first, second, third, *others = model.parameters()
        entry, view = optimizer.state[first], optimizer.state[second]["exp_avg"].data.view(-1)
        optimizer.state[third]["exp_avg"].fill_(3)
        for parameter in others:
            assert optimizer.state[parameter]["exp_avg"].is_cuda
        entry["exp_avg"].fill_(1), view.fill_(2)
        saved = optimizer.state_dict()["state"]
        return [saved[index]["exp_avg"].unique().tolist() for index in range(3)]

    assert on_gpus(rank) == [[[1], [2], [3]]] * 2


def test_one_rank_saves_while_its_peers_gpu_has_a_single_queue_and_waits_for_it():
    def rank():
        model, optimizer = start()
        step(model, optimizer, 0)
        expected = copy.deepcopy(optimizer.state_dict()["state"])
        twin, again = start()
        step(twin, again, 0)
        dist.all_reduce(total := torch.ones(1, device=GPU))
        dist.barrier()
        if dist.get_rank() == 0:
            gpus.delay(4)
            torch.cuda.synchronize()
            torch.testing.assert_close(again.state_dict()["state"], expected, rtol=0, atol=0)
        dist.all_reduce(total)
        return total.item()

    assert on_gpus(rank, env={"CUDA_DEVICE_MAX_CONNECTIONS": "1"}, timeout=15) == [4, 4]


def test_the_state_outlasts_a_regroup_while_a_peer_is_slow_to_give_it():
    def rank():
        (twin, again), (model, optimizer) = start(), start()
        step(twin, again, 0)
        expected = copy.deepcopy(again.state_dict()["state"])
        dist.barrier()
        step(model, optimizer, 0)
        torch.cuda.synchronize()
        dist.barrier()
        regroup([0, 1])
        dist.all_gather_object(pids := [0, 0], os.getpid())
        if dist.get_rank() == 0:
            os.kill(pids[1], signal.SIGSTOP)
            threading.Timer(0.5, os.kill, (pids[1], signal.SIGCONT)).start()
            torch.testing.assert_close(optimizer.state_dict()["state"], expected, rtol=0, atol=0)
        dist.barrier()

    on_gpus(rank)
