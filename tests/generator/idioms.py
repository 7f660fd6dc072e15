"""What scripts and frameworks do to a model, in more than a line."""

import contextlib
import functools
import types
import weakref
from unittest import mock

import torch
import torch.distributed as dist
from support import cards
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

ONE = torch.ones((), dtype=torch.float64)


def loss_of(y):
    return (y - 0.3).square().mean()


def trainable(module):
    return [p for p in module.parameters() if p.requires_grad]


def dense(module):
    """The parameters that have a dense gradient."""
    return [p for p in module.parameters() if p.grad is not None and not p.grad.is_sparse]


def descend(module):
    for p in module.parameters():
        if p.grad is not None and p.grad.is_sparse:  # or its parts would be rounded one by one
            p.grad = p.grad.coalesce()
    torch.optim.SGD(module.parameters(), lr=0.25, foreach=False).step()


def matrices(module):
    return [p for p in module.parameters() if p.dim() == 2 and p.dtype == torch.float64]


def by_decay(module):
    """Two groups of parameters."""
    vectors = [p for p in module.parameters() if p.dim() < 2]
    others = [p for p in module.parameters() if p.dim() >= 2]
    return [{"params": others}, {"params": vectors, "weight_decay": 0.0}]


def halve(module):
    for p in dense(module):
        p.grad.mul_(0.5)


def subclass_of(kind):
    """Of an optimizer, with a step of its own. Pickles find it by its name."""
    name = f"Own{kind.__name__}Of{kind.__module__.partition('.')[0].title()}"
    kind([torch.ones(1, 1)])  # torch adds its hooks to a class's step with the first instance

    def step(self, closure=None):
        loss = kind.step(self, closure)
        for group in self.param_groups:
            group["lr"] = group["lr"] * 0.875
        return loss

    return globals().setdefault(name, type(name, (kind,), {"step": step}))


def step_wrapped(owner, before):
    """Wraps the step of an optimizer or of its class, as tools do, for the time of a `with`."""
    step = owner.step

    @functools.wraps(step)
    def wrapped(*arguments, **options):
        before()
        return step(*arguments, **options)

    return mock.patch.object(owner, "step", wrapped)


def of_a_new_group(look, **options):
    found = look(group := dist.new_group(**options))
    dist.barrier(device_ids=[cards.first.index] if cards.in_use() else None)  # all have connected
    dist.destroy_process_group(group)
    return found


@contextlib.contextmanager
def frozen(module):
    parameters = trainable(module)
    for p in parameters:
        p.requires_grad_(False)
    yield
    for p in parameters:
        p.requires_grad_(True)


def add_in_forward(net, name, layer):
    def add(*_):
        net.layers[name] = layer
        handle.remove()

    handle = net.register_forward_pre_hook(add)


def share_one_tensor(parameters):
    """Makes the float64 gradients views of one tensor."""
    alike = (torch.float64, cards.first)
    if parameters := [p for p in parameters if (p.grad.dtype, p.device) == alike]:
        flat = torch.cat([p.grad.flatten() for p in parameters])
        for p, part in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
            p.grad = part.view_as(p)


def through_numpy(tensor):
    """Or through CUDA's array interface, as CuPy would take it, with hold of the storage."""
    if tensor.numel() == 0:  # it has no memory, and NumPy would give it other strides
        return tensor
    bits = tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor  # NumPy lacks it
    if tensor.is_cpu:
        return torch.from_numpy(bits.numpy()).view(tensor.dtype)
    array = types.SimpleNamespace(
        owner=bits.detach(), __cuda_array_interface__=bits.__cuda_array_interface__
    )
    return torch.as_tensor(array).view(tensor.dtype)


def through_storage(tensor):
    where = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return tensor.new_empty(0).set_(tensor.untyped_storage(), *where)


class Address:
    """A way to a tensor's memory that does not keep it alive once `.data` is assigned."""


class Exported(Address):
    def __init__(self, tensor):
        self._view = torch.from_dlpack(torch.to_dlpack(tensor))

    def tensor(self):
        return self._view


class Pointer(Address):
    """The address of a gradient, which holds for as long as the parameter has that gradient."""

    def __init__(self, p):
        self._p, self._gradient, self._address = p, weakref.ref(p.grad), p.grad.data_ptr()

    def tensor(self):
        gradient = self._gradient()
        if gradient is None or gradient is not self._p.grad or gradient.numel() == 0:
            return None
        where = self._address, gradient.device, gradient.nbytes
        return gradient.new_empty(0).set_(torch._C._construct_storage_from_data_pointer(*where))


class CopiesAside:
    """Of those parameters' gradients, which the script may drop at once."""

    def __init__(self, parameters):
        self._copies, self._joins = [], []
        for p in parameters:
            with cards.aside(p.grad, device=p.device, number=2, joins=False) as join:
                self._copies.append(p.grad.clone())
            self._joins.append(join)

    def result(self):
        for join in self._joins:
            join()
        return self._copies


@functools.cache
def framework(wrapper):
    """A subclass of the wrapper that arms the reducer itself."""

    class Framework(wrapper):
        def arm(self):
            self.reducer._rebuild_buckets()
            self.reducer.prepare_for_backward([])

        def train_step(self, *inputs, **options):
            """Goes around the wrapper's forward, as pipelines do."""
            self._train_on(self.module(*inputs, **options))

        def manual_step(self, *inputs, **options):
            """Runs backward inside forward, as Lightning's manual optimization does."""

            def then(y):
                self._train_on(y)
                self.require_backward_grad_sync = False

            self(*inputs, **options, then=then)
            self.require_backward_grad_sync = True

        def _train_on(self, y):
            self.arm()
            loss_of(y).backward()

    return Framework


def register_hook(job, model, kind):
    """A communication hook that takes the mean, or the "sum"."""
    group = model.process_group

    def slow(_, bucket):
        def divide(future):
            job.pause(1)
            return future.value()[0] / (1 if kind == "sum" else job.size)

        work = dist.all_reduce(bucket.buffer(), group=group, async_op=True)
        return work.get_future().then(divide)

    if kind == "builtin":
        model._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
    else:
        hooks = {"plain": default_hooks.allreduce_hook, "fp16": default_hooks.fp16_compress_hook}
        model.register_comm_hook(group, hooks.get(kind, slow))
