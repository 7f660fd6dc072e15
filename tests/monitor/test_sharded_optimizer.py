"""The monitor with brigade.optim, whose update measures the moments."""

import pytest
import torch
from support import monitoring, ranks
from support.monitoring import STATE_KINDS, Known

import brigade


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("size", "transport", "wrapper", "dtype"),
    [
        (1, "auto", brigade.DistributedDataParallel, torch.float32),
        (2, "auto", brigade.DistributedDataParallel, torch.bfloat16),
        (3, "auto", brigade.DistributedDataParallel, torch.float32),
        (2, "gloo", brigade.DistributedDataParallel, torch.float64),
        (2, "auto", torch.nn.parallel.DistributedDataParallel, torch.float32),
    ],
)
def test_every_figure_is_that_of_adam_in_float64(size, transport, wrapper, dtype, tmp_path):
    def check():
        model = wrapper(net := Known().to(dtype))
        optimizer = brigade.optim.Adam(net.groups(), max_grad_norm=1.0, master_weights=True)
        monitor = brigade.Monitor(model, optimizer, out=tmp_path, watch=("grad", *STATE_KINDS))

        def train(step):
            optimizer.zero_grad()
            model(step).backward()
            optimizer.step()

        monitoring.expect_training(monitor, train, tmp_path, clip=1.0)

    ranks.run(check, size, env={"BRIGADE_TRANSPORT": transport})


def test_a_parameter_with_no_gradient_a_metric_and_a_resumed_count():
    def check():
        brigade.monitor.register_metric("doubled", lambda values: values * 2, of="exp_avg")
        model = brigade.DistributedDataParallel(net := Known())
        optimizer = brigade.optim.AdamW(net.parameters())
        model(1).backward()
        optimizer.step()
        with brigade.Monitor(
            model, optimizer, watch=("exp_avg", "exp_avg_sq", "doubled")
        ) as monitor:
            model(2).backward()
            net.a.weight.grad = None
            optimizer.step()
        assert {record.step for record in monitor.latest()} == {2}
        first = {name: optimizer.state[p]["exp_avg"] for name, p in net.named_parameters()}
        expected = {"exp_avg": first, "doubled": {name: 2 * m for name, m in first.items()}}
        monitoring.expect_records(monitor.latest(), expected)

    ranks.run(check, 2)
