"""The warning that ranks take steps and nothing is averaged, and the jobs that must not get it."""

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.oracle import Net, data
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from brigade._run import outcome
from brigade._run.replace import replace

SETTINGS = {"several": True, "wrapper": {}, "monitor": None, "optim": False}


@pytest.fixture
def warnings(capfd):
    """Trains, and returns what was said before the ranks' exit."""

    def train(prepare=None, average=None, start=True, steps=12, noted=None):
        def script(notes):
            replace(SETTINGS | {"notes": notes})
            if noted:
                outcome.note(noted)
            if start:
                dist.init_process_group("gloo")
            model = prepare(Net()) if prepare else Net()
            optimizer = torch.optim.SGD(model.parameters(), 0.001)
            for step in range(steps):
                optimizer.zero_grad()
                (loss := model(data(start and dist.get_rank(), step)).square().mean()).backward()
                if average:
                    average(model, loss.detach(), step)
                optimizer.step()
            if start:
                dist.barrier()  # rank 0 serves the store
            return [*outcome._shortfalls(SETTINGS, outcome.events())]

        at_exit = ranks.run_as_under_torchrun(script, outcome.make_notes())[0]
        return [line for line in capfd.readouterr().err.splitlines() if "brigade" in line], at_exit

    return train


def unrelated(model, loss, step):
    dist.barrier()
    dist.all_reduce(loss)
    dist.all_gather_object([None] * 2, "a long account of the step " * 1000)
    for parameter in model.parameters():
        dist.broadcast(parameter.detach().clone(), 0)


def bypassed(net):
    net.__dict__["wrapper"] = torch.nn.parallel.DistributedDataParallel(net)
    return net


@pytest.mark.parametrize("how", [{}, {"average": unrelated}, {"prepare": bypassed}])
def test_ranks_that_train_alone_are_told_so_once_while_they_train(how, warnings):
    [warning], at_exit = warnings(**how)
    assert "10 optimizer steps, and nothing was averaged" in warning
    assert not at_exit


def test_a_short_job_is_told_at_its_end(warnings):
    during, [warning] = warnings(steps=2, average=unrelated)
    assert not during
    assert "nothing was averaged" in warning


def test_ranks_with_no_group_are_told_unless_they_are_a_healthy_jobs_helpers(warnings):
    [warning], _ = warnings(start=False)
    assert "without starting a process group" in warning
    assert warnings(start=False, noted="ranks") == ([], [])


def by_hand(model, loss, step):
    for parameter in model.parameters():
        if parameter.grad is not None:
            dist.all_reduce(parameter.grad)


def weights_now_and_then(model, loss, step):
    for parameter in model.parameters() if step % 8 == 7 else ():
        dist.all_reduce(parameter.data.div_(2))


def signs(model, loss, step):
    for parameter in model.parameters():
        if parameter.grad is not None:
            dist.all_reduce(votes := parameter.grad.sign().to(torch.int8))
            parameter.grad.copy_(votes)


def stages(model, loss, step):
    (dist.recv if dist.get_rank() else dist.send)(loss, 1 - dist.get_rank())


@pytest.mark.parametrize(
    "how",
    [
        {"prepare": torch.nn.parallel.DistributedDataParallel},
        {"prepare": lambda net: fully_shard(net, mesh=dist.init_device_mesh("cpu", (2,)))},
        {"prepare": lambda net: FullyShardedDataParallel(net, device_id=torch.device("cpu"))},
        *({"average": average} for average in (by_hand, weights_now_and_then, signs, stages)),
    ],
)
def test_no_way_to_train_together_is_accused(how, warnings):
    assert warnings(**how) == ([], [])
