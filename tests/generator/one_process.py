"""The oracle where stock DDP is wrong: one process plays every rank, and averages in float64.

Each rank is a thread. They take turns in rank order, each running until it needs the others. So
whatever rank 0 has sent by that point of the script is there when another rank looks for it.
"""

import collections
import contextlib
import threading
import types

import torch
from generator.job import Job, ignored
from torch import nn


class World:
    def __init__(self, size):
        self.turns = [threading.Semaphore(0) for _ in range(size)]
        self.meetings = collections.defaultdict(list)
        self.sent = {}  # by rank 0, from each forward
        self.errors = []

    def pass_turn(self, rank):
        self.turns[(rank + 1) % len(self.turns)].release()


def play(script, seen):
    """Runs the script against what each rank has seen on brigade. Returns the ranks' jobs."""
    world = World(len(seen))
    jobs = [InOneProcess(world, script, rank, len(seen), its) for rank, its in enumerate(seen)]
    threads = [threading.Thread(target=job.take_part, daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    world.turns[0].release()
    for thread in threads:
        thread.join()
    if world.errors:
        raise world.errors[0]
    return jobs


class Wrapper(nn.Module):
    """It sends buffers when stock DDP would. The script says which backwards average."""

    reducer = types.SimpleNamespace(_rebuild_buckets=bool, prepare_for_backward=bool)

    def __init__(self, module, job, syncs_buffers):
        super().__init__()
        self.module, self.job = module, job
        self.require_backward_grad_sync = self.require_forward_param_sync = True
        self._syncs_buffers = syncs_buffers and any(True for _ in module.buffers())
        self._known = {}
        self.settle(module.named_parameters(), copies(module.named_buffers()))

    def settle(self, parameters, buffers):
        """The ranks have met: they now share those parameters, and these are rank 0's buffers."""
        self._latest = buffers
        self._known.update((p, p.shape) for _, p in parameters)
        self._shapes = {name: p.shape for name, p in self.module.named_parameters()}

    def new_parameters(self):
        """Those that are to take rank 0's values."""
        return [(n, p) for n, p in self.module.named_parameters() if self._known.get(p) != p.shape]

    def forward(self, *inputs, **options):
        new = self.new_parameters()
        if not any(p.requires_grad and self._shapes.get(name) != p.shape for name, p in new):
            new = []
        sent, place = self.job.world.sent, self.job.place("forward")
        if self.job.rank == 0:
            sent[place] = copies([*new, *self.module.named_buffers()])
        if new and torch.is_grad_enabled() and self.module.training:
            overwrite(new, sent.get(place, {}))
            self.settle(new, self._latest)
        if self._syncs_buffers and self.require_forward_param_sync and self.job.rank != 0:
            self._latest = sent.get(place, self._latest)
            overwrite(self.module.named_buffers(), self._latest)
        output = self.module(*inputs, **options)
        synchronised = torch.is_grad_enabled() and self.require_backward_grad_sync
        self.require_forward_param_sync = synchronised
        return output

    @contextlib.contextmanager
    def no_sync(self):
        self.require_backward_grad_sync = False
        yield
        self.require_backward_grad_sync = True


class InOneProcess(Job):
    name, wrapper, aborted = "one process", Wrapper, None

    def __init__(self, world, *arguments):
        super().__init__(*arguments)
        self.world, self._met = world, 0

    def take_part(self):
        self.world.turns[self.rank].acquire()
        try:
            self.run()
        except Exception as error:
            self.world.errors.append(error)
        self._model = None
        self.world.pass_turn(self.rank)

    def meet(self, value):
        """Every rank's value."""
        self._met += 1
        values = self.world.meetings[self._met]
        values.append(value)
        self.world.pass_turn(self.rank)
        self.world.turns[self.rank].acquire()
        assert len(values) == self.size, "a rank of the oracle has ended early"
        return values

    def _wrap(self, wrapper, net, init_sync=True, broadcast_buffers=True, **options):
        if init_sync:
            state = [*shared(net), *(net.named_buffers() if broadcast_buffers else ())]
            overwrite(state, self.meet(copies(state))[0])
        self._model = wrapper(net, self, options.get("forward_sync_buffers", broadcast_buffers))
        return self._model

    def averaged(self, net):
        new = self._model.new_parameters()
        gradients = copies((name, p.grad) for name, p in shared(net) if p.grad is not None)
        met = self.meet((gradients, copies(new), copies(net.named_buffers())))
        overwrite(new, met[0][1])
        self._model.settle(new, met[0][2])
        sums = self.options.get("hook") == "sum" or not self.options.get("average", True)
        for name, p in shared(net):
            if parts := [theirs[name] for theirs, *_ in met if name in theirs]:
                _put_gradient(p, _mean(parts, 1 if sums else self.size))
        super().averaged(net)

    def all_reduce(self, tensor):
        tensor.copy_(sum(self.meet(tensor.clone())))

    def start_sum(self, tensor, strided):
        self.all_reduce(tensor)
        return lambda aside: tensor.flatten()

    def normalize_together(self, x):
        rows = _Gathered.apply(x, self)
        return (x - rows.mean(0)) * (rows.var(0, correction=0) + 0.5).rsqrt()

    def sums_with_a_handler(self, ranks):
        return [sum(self.meet(self.data()))] * 2

    def barrier(self):
        self.meet(None)


class _Gathered(torch.autograd.Function):
    """All ranks' rows."""

    @staticmethod
    def forward(context, x, job):
        context.job = job
        return torch.cat(job.meet(x.detach().clone()))

    @staticmethod
    def backward(context, gradient):
        job = context.job
        return sum(job.meet(gradient.clone())).chunk(job.size)[job.rank], None


def shared(net):
    return [(name, p) for name, p in net.named_parameters() if name not in ignored(net)]


def copies(named):
    return {name: tensor.detach().clone() for name, tensor in named}


def overwrite(named, values):
    for name, tensor in named:
        if name in values:
            tensor.data.copy_(values[name])


def _mean(parts, divisor):
    wide = [part.to(torch.promote_types(part.dtype, torch.float64)) for part in parts]
    return (sum(wide[1:], wide[0]) / divisor).to(parts[0].dtype)


def _put_gradient(p, mean):
    """Like stock DDP it writes into a dense gradient that is there, so that views follow."""
    if mean.is_sparse:
        p.grad = mean
    elif p.grad is None:
        p.grad = torch.empty_like(p, dtype=mean.dtype).copy_(mean)
    else:
        p.grad.data.copy_(mean)
