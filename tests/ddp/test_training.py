"""Whole training runs: against one process under mpirun, and against stock DDP on real models."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.oracle import Net, assert_equal_on_all_ranks, data
from torch import nn
from torch.nn.parallel import DistributedDataParallel as Stock

import brigade


def train(model, rows):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for step in range(10):
        optimizer.zero_grad()
        model(data(step, shape=(12, 300))[rows]).square().mean().backward()
        optimizer.step()
    return list(model.parameters())


def train_under_mpirun():
    brigade.init()
    rank = dist.get_rank()
    expected = train(Net(300), slice(None))
    groups = {size: dist.new_group(range(size)) for size in (1, 2, 3, 4)}
    for transport in ("shm", "mpi"):
        os.environ["BRIGADE_TRANSPORT"] = transport
        for size, group in groups.items():
            if rank < size:
                net = Net(300)
                net.a.bias.data += rank  # rank 0's weights must win
                model = brigade.DistributedDataParallel(net, process_group=group, bucket_cap_mb=1)
                weights = train(model, slice(rank, None, size))
                torch.testing.assert_close(weights, expected)
                for weight in weights:
                    assert_equal_on_all_ranks(weight, group)
    dist.destroy_process_group()


def test_ten_steps_on_one_to_four_ranks_match_one_process_on_both_transports():
    result = ranks.launch("mpirun", 4, __file__, env={"BRIGADE_LOG": "debug"}, deadline=400)
    assert result.returncode == 0, result.stderr[-5000:]
    for words in ("(ranks 0-2) go over shm", "(ranks 0-2) go over mpi", "bucket 1 launched: "):
        assert words in result.stderr


def resnet50():
    import torchvision

    def loss(model, step):
        images = data(dist.get_rank(), step, shape=(2, 3, 32, 32), dtype=torch.float32)
        return nn.functional.cross_entropy(model(images), torch.tensor([step, dist.get_rank()]))

    return torchvision.models.resnet50(num_classes=20), loss


def distilgpt2():
    from transformers import AutoModelForCausalLM

    def loss(model, step):
        tokens = torch.arange(8)[None] * (step + 1) + 100 * dist.get_rank()
        return model(tokens, labels=tokens).loss

    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), loss


@pytest.mark.parametrize("build", [resnet50, distilgpt2])
def test_a_real_model_has_stock_ddps_loss_over_twenty_steps(build):
    def losses(model, loss):
        optimizer = torch.optim.SGD(model.parameters(), 1e-4, fused=True)
        for step in range(20):
            optimizer.zero_grad()
            (value := loss(model, step)).backward()
            optimizer.step()
            yield value.item()

    def check():
        net, loss = build()
        ours = list(losses(brigade.DistributedDataParallel(copy.deepcopy(net)), loss))
        stock = list(losses(Stock(net, gradient_as_bucket_view=True), loss))
        assert ours == pytest.approx(stock, rel=1e-5)

    ranks.run(check, 2, timeout=300, deadline=550)


if __name__ == "__main__":
    train_under_mpirun()
