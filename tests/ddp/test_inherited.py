"""Every method of the class that the wrapper subclasses works, or is refused with a reason."""

import inspect
import re

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.oracle import Net, assert_next_step_is_right, data
from support.stock import compare, normed, train
from torch.nn.parallel import DistributedDataParallel as Stock

import brigade
from brigade import DistributedDataParallel as DDP


def test_no_inherited_method_needs_torchs_reducer_or_logger():
    needy = {
        name
        for name, method in vars(Stock).items()
        if inspect.isfunction(method)
        and re.search(r"self\.(reducer|logger)\b", inspect.getsource(method))
    }
    assert len(needy) > 10
    # The first does without a logger, and the second needs them only for a refused hook.
    inherited = {name for name in needy if getattr(DDP, name) is getattr(Stock, name)}
    assert inherited <= {"_log_and_throw", "_sync_module_buffers"}


def test_those_that_work():
    def scenario(wrap):
        model = wrap(normed())
        with pytest.raises(ValueError, match="equal or greater than 1"):
            model._set_ddp_runtime_logging_sample_rate(0)
        model._set_ddp_runtime_logging_sample_rate(2)
        model._set_ddp_sink_clone(False)
        train(model)._check_reducer_finalized()
        model._update_process_group(dist.new_group())
        train(model)._sync_final_model(dist.get_rank() == 1)
        return dict(model.state_dict()), model._get_ddp_logging_data()["world_size"]

    compare(scenario)


def test_a_fused_optimizer():
    def scenario(wrap):
        model = wrap(Net())
        model._register_fused_optim(torch.optim.SGD, 0.1, momentum=0.9)
        for step in range(3):
            model.zero_grad()
            model(data(dist.get_rank(), step)).sum().backward()
        return list(model.parameters())

    compare(scenario)


def test_a_wrapper_without_its_hooks_averages_no_more():
    def scenario(wrap):
        model = train(wrap(normed()), 2)
        model._remove_autograd_hooks()
        return dict(train(model).state_dict())

    compare(scenario)


@pytest.mark.parametrize(
    "name",
    [
        "_fire_reducer_autograd_hook",
        "_match_all_reduce_for_bwd_pass",
        "_register_accum_grad_hook",
        "_register_buffer_comm_hook",
        "_register_delay_all_reduce_hook",
        "_set_sparse_metadata",
        "finalize_backward",
    ],
)
def test_those_that_are_refused_leave_the_wrapper_whole(name):
    def check():
        model = DDP(Net())
        with pytest.raises(brigade.UsageError, match=r"does not support .+: .+\. \w+"):
            getattr(model, name)(None)
        assert_next_step_is_right(model)

    ranks.run(check, 1, backend="gloo")
