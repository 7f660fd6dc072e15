"""`brigade.patch()`, and a script's own start after `brigade.init()`."""

import copy
import io
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.oracle import Net, assert_next_step_is_right, data
from torch.distributed import init_process_group
from torch.distributed._composable.replicate import replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.distributed.tensor.parallel.ddp import _pre_dp_module_transform
from torch.nn.parallel import DistributedDataParallel as Early

import brigade


class Named(Early):
    def __init__(self, name, module, *args, **kwargs):
        super().__init__(module, *args, **kwargs)
        self.name, self.forwards = name, 0

    def forward(self, *args):
        self.forwards += 1
        return super().forward(*args)


def test_it_reaches_names_and_subclasses_from_before_and_after():
    def check():
        stock = Early(Net())
        brigade.patch(bucket_tensors=4)

        class Late(torch.nn.parallel.DistributedDataParallel):
            pass

        for kind, name in (Early, ()), (Named, ("a",)), (Late, ()):
            model = kind(*name, Net(), None, None, 0, bucket_cap_mb=1)
            assert isinstance(model, kind) and isinstance(model, brigade.DistributedDataParallel)
            assert isinstance(model, Named) == (kind is Named)
            assert type(model).__name__ == kind.__name__
            assert len(model.plan().buckets) == 2
            assert_next_step_is_right(model)
        assert isinstance(stock, torch.nn.parallel.DistributedDataParallel)
        assert issubclass(Named, torch.nn.parallel.DistributedDataParallel)
        assert_next_step_is_right(stock)
        assert len(brigade.DistributedDataParallel(Net()).plan().buckets) == 1
        brigade.patch()
        assert len(Early(Net()).plan().buckets) == 1

    ranks.run(check, 2)


def test_a_subclass_is_copied_and_pickled_whole():
    def check():
        brigade.patch(bucket_tensors=4)
        model = Named("mine", Net())
        torch.save(model, file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        for twin in copy.deepcopy(model), loaded:
            assert_next_step_is_right(twin)
            assert (type(twin), twin.name, twin.forwards) == (type(model), "mine", 1)
            assert len(twin.plan().buckets) == 2

    ranks.run(check, 2)


def test_what_brigade_cannot_do_is_left_to_torch_with_a_warning():
    def check():
        brigade.patch(bucket_tensors=4)
        with pytest.warns(UserWarning, match="skip_all_reduce_unused_params.*torch's own wrapper"):
            model = Early(Net(), skip_all_reduce_unused_params=True)
        assert type(model) is Early
        assert_next_step_is_right(model)

    ranks.run(check, 2)


def test_a_wrappers_type_equals_the_class_that_was_called():
    def check():
        brigade.patch()
        model, named = Early(Net()), Named("mine", Net())
        assert type(model) in (torch.nn.DataParallel, Early)
        assert type(named) in (Named,) and type(named) not in (Early,)
        assert type(model) not in (Named,) and type(model) is brigade.DistributedDataParallel
        assert not issubclass(Early, brigade.DistributedDataParallel)
        torch.compile(model, backend="eager")(data(0)).sum().backward()

    ranks.run(check, 2)


def test_a_tensor_parallel_model_with_local_parameters_is_left_to_torch():
    def check():
        mesh = dist.init_device_mesh("cpu", (2, 1), mesh_dim_names=("data", "tensor"))
        net = torch.nn.Sequential(torch.nn.Linear(4, 4))
        parallelize_module(net, mesh["tensor"], {"0": ColwiseParallel()})
        _pre_dp_module_transform(net)
        with pytest.raises(brigade.UsageError, match="DTensor"):
            brigade.DistributedDataParallel(net)
        brigade.patch()
        with pytest.warns(UserWarning, match="DTensor.*torch's own wrapper"):
            assert not isinstance(Early(net), brigade.DistributedDataParallel)

    ranks.run(check, 2)


def test_replicate_which_builds_a_wrapper_inside_torch():
    def check():
        brigade.patch()
        model = replicate(Net())
        for _ in range(2):
            assert_next_step_is_right(model)
        assert isinstance(replicate.state(model)._ddp, brigade.DistributedDataParallel)
        with torch.no_grad():
            model(data(0))

    ranks.run(check, 2)


def test_a_scripts_own_start_may_follow_init_once():
    def check():
        timed = init_process_group.__wrapped__
        brigade.init()
        world = dist.group.WORLD
        with pytest.raises(brigade.UsageError, match=r"given world_size=3, but .* it is 2"):
            init_process_group("nccl", world_size=3)
        init_process_group("nccl", None, timedelta(seconds=77), rank=dist.get_rank())
        assert dist.group.WORLD is world
        assert brigade._group.backend_of(world).options._timeout == timedelta(seconds=77)
        assert_next_step_is_right(Early(Net()))
        with pytest.raises(ValueError, match="twice"):
            init_process_group("gloo")
        assert [cell.cell_contents for cell in timed.__closure__] == [timed.__wrapped__]

        dist.destroy_process_group()
        brigade.init()
        world = dist.group.WORLD
        dist.destroy_process_group()
        init_process_group("gloo")
        assert dist.get_backend() == "gloo"

    ranks.run_as_under_torchrun(check)
