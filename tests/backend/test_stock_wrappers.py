"""torch's own wrappers train on the backend."""

import pytest
import torch
import torch.distributed as dist
from support import ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

SIZE = 3


def make_model():
    torch.manual_seed(1)
    return nn.Sequential(*(part for _ in range(6) for part in (nn.Linear(32, 32), nn.Tanh())))


def train(model, rank=None):
    """Six steps on one rank's share of each batch, or on all of it."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    batches = torch.randn(6, 2, SIZE, 8, 32, generator=torch.Generator().manual_seed(2))
    for inputs, targets in batches if rank is None else batches[:, :, rank]:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    weights = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return torch.cat([weight.detach().flatten() for weight in weights])


def assert_trained_alike(results, expected, tolerance=1e-5):
    initial = nn.utils.parameters_to_vector(make_model().parameters())
    assert (expected - initial).abs().max() > 20 * tolerance
    torch.testing.assert_close(results[0], expected, atol=tolerance, rtol=0)
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("path", ranks.PATHS)
@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True}, {"static_graph": True}])
def test_stock_ddp(path, options):
    def work():
        model = DistributedDataParallel(make_model(), bucket_cap_mb=0.005, **options)
        return train(model, dist.get_rank())

    results = ranks.run(work, SIZE, env=ranks.PATHS[path])
    assert_trained_alike(results, train(make_model()))


def test_stock_ddp_with_the_fp16_hook():
    def work():
        model = DistributedDataParallel(make_model(), bucket_cap_mb=0.005)
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        return train(model, dist.get_rank())

    assert_trained_alike(ranks.run(work, SIZE), train(make_model()), tolerance=5e-4)


@pytest.mark.parametrize("path", ranks.PATHS)
def test_stock_ddp_with_powersgd_on_buckets_of_equal_size(path):
    def work(one_at_a_time):
        def hook(state, bucket):
            future = powerSGD_hook.powerSGD_hook(state, bucket)
            if one_at_a_time:
                future.wait()
            return future

        model = DistributedDataParallel(make_model(), bucket_cap_mb=0.004)
        state = powerSGD_hook.PowerSGDState(
            None, matrix_approximation_rank=2, start_powerSGD_iter=2
        )
        model.register_comm_hook(state, hook)
        weights = train(model, dist.get_rank())
        assert len(state.p_memory_dict) >= 5
        return weights

    # Gloo gets several buckets right only if they take turns.
    expected = ranks.run(work, SIZE, True, backend="gloo")[0]
    results = ranks.run(work, SIZE, False, env=ranks.PATHS[path])
    assert_trained_alike(results, expected, tolerance=1e-4)


@pytest.mark.parametrize("path", ranks.PATHS)
def test_fsdp2(path):
    def work():
        from torch.distributed.fsdp import fully_shard

        model = make_model()
        mesh = dist.init_device_mesh("cpu", (SIZE,))
        for module in [*model[::2], model]:
            fully_shard(module, mesh=mesh)
        return train(model, dist.get_rank())

    results = ranks.run(work, SIZE, env=ranks.PATHS[path])
    assert_trained_alike(results, train(make_model()))
