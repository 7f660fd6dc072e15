"""Logged numbers go with the right step, and gradients are read before they are clipped."""

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.monitoring import Known, expect_records, logged
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import brigade


def test_arithmetic_on_the_loss_is_no_forward():
    def work():
        def compiled(net):
            return torch.compile(net, backend="eager", fullgraph=True)

        for wrap, run in [
            (nn.parallel.DistributedDataParallel, lambda model, x: model(x)),
            (compiled, lambda model, x: model(x)),
            (lambda net: net, lambda model, x: model(x)),
            (lambda net: net, lambda model, x: compiled(model)(x)),
            (lambda net: net, lambda model, x: model[1](model[0](x))),
        ]:
            model, records = wrap(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))), []
            optimizer = torch.optim.SGD(model.parameters())
            with brigade.Monitor(model, optimizer, watch=[], on_records=records.extend) as monitor:
                for step in (1, 2, 3):
                    loss = run(model, torch.ones(2)).sum()
                    monitor.log(before=step)
                    loss.backward()
                    optimizer.step()
                    monitor.log(tensor=loss * 0 + step, number=(loss * 0 + step).item())
            assert len(records) == 9 and all(record.step == record.mean for record in records)

    ranks.run(work, 1)


def test_the_monitors_hooks_leave_a_compiled_graph_whole():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    with brigade.Monitor(model) as monitor:
        torch.compile(model, backend="eager", fullgraph=True)(torch.ones(2)).sum().backward()
    expect_records(monitor.latest(), {"grad": {n: p.grad for n, p in model.named_parameters()}})


def by_hand(parameters, limit):
    for parameter in parameters:
        parameter.grad.data.clamp_(-limit, limit)


@pytest.mark.parametrize("clip", [clip_grad_norm_, clip_grad_value_, by_hand, None])
@pytest.mark.any_device
def test_gradients_that_the_script_averages_are_read_before_clipping_or_marked(clip):
    def work():
        model, inner = Known(), clip_grad_value_.__wrapped__
        optimizer = torch.optim.SGD(model.parameters())
        with logged() as lines, brigade.Monitor(model, optimizer) as monitor:
            for step in (1, 2, 3):
                model.zero_grad()
                model(step).backward()
                for parameter in model.parameters():
                    dist.all_reduce(parameter.grad)
                    parameter.grad /= 2
                means = {name: p.grad.clone() for name, p in model.named_parameters()}
                if clip is not None:
                    clip(model.parameters(), 0.01)
                optimizer.step()
                is_marked = any(record.kind == "grad_edited" for record in monitor.latest())
                assert is_marked == (clip is by_hand)
                if not is_marked:
                    expect_records(monitor.latest(), {"grad": means})
        assert len(lines) == (clip is by_hand and dist.get_rank() == 0)
        assert [cell.cell_contents for cell in clip_grad_value_.__closure__] == [inner]

    ranks.run(work, 2)
