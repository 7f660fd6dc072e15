"""Jobs on real ranks: on brigade's wrapper, and on stock DDP over Gloo or NCCL."""

import contextlib
import copy
import functools
import tempfile
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from generator import interruptions
from generator.checkpoints import owned
from generator.idioms import register_hook
from generator.job import Job
from generator.models import WIDTH
from generator.optimizers import Ours
from support import cards
from support.search import Failure
from torch import nn
from torch.distributed.algorithms.join import Join, _JoinConfig
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel as StockDDP

import brigade

TIMEOUT = 10  # seconds


@functools.cache
def torchs_group():
    bound = {"device_id": cards.first} if cards.in_use() and not cards.GROUPS_SPAN_CARDS else {}
    backend = "nccl" if cards.in_use() else "gloo"
    return dist.new_group(backend=backend, timeout=timedelta(seconds=TIMEOUT), **bound)


class OnRanks(Job):
    def all_reduce(self, tensor):
        dist.all_reduce(total := tensor.to(cards.first), group=self.group)
        tensor.copy_(total)

    def sum_in_place(self, tensor):
        """By the collective itself, where the group takes such a tensor."""
        if tensor.device == cards.first and tensor.is_contiguous():
            dist.all_reduce(tensor, group=self.group)
        else:
            self.all_reduce(tensor)

    def sums_with_a_handler(self, ranks):
        """Two equal sums, so their order does not matter. Those ranks make one in a handler."""
        values = self.data()

        def total():
            dist.all_reduce(result := values.clone(), group=self.group)
            return result

        return interruptions.twice_with_a_handler(total, self.rank in ranks)

    def start_sum(self, tensor, strided):
        if strided:  # in the one way that NCCL takes too
            tensor = tensor.view(2, 2, -1, 1).contiguous(memory_format=torch.channels_last)
        work = dist.all_reduce(tensor, group=self.group, async_op=True)

        def result(aside):
            with cards.aside(tensor) if aside else contextlib.nullcontext():
                work.wait()
                return tensor.flatten().cpu()

        return result

    def normalize_together(self, x):
        options = {"affine": False, "track_running_stats": False, "process_group": self.group}
        return nn.SyncBatchNorm(WIDTH, eps=0.5, **options)(x)

    def barrier(self):
        on_nccl = self.group is not None and cards.in_use()  # which would have to guess the card
        dist.barrier(self.group, device_ids=[cards.first.index] if on_nccl else None)

    def are_alike(self, value):
        values = [None] * self.size
        dist.all_gather_object(values, repr(value))
        return len(set(values)) == 1

    def join(self, model, **options):
        return Join([model], **options)


class OnBrigade(OnRanks):
    wrapper, aborted = brigade.DistributedDataParallel, brigade.RoundAborted
    optimizer, optim, refusal = Ours, brigade.optim, brigade.MismatchError
    _monitor = None

    def _wrap(self, wrapper, net, group=None, hook=None, plan=None, **options):
        self.group = None if group is None else torchs_group()
        if group == "mesh":
            options["device_mesh"] = DeviceMesh.from_group(self.group, cards.first.type)
        elif group == "torch's":
            options["process_group"] = self.group
        if plan is not None:
            options["plan"] = self.wrapper(plan, bucket_tensors=2, **_of_wire(options)).plan()
        model = wrapper(net, **options)
        if hook is not None:
            register_hook(self, model, hook)
        return model

    def pause(self, rank):
        if rank == self.rank:
            time.sleep(0.002)

    def copy(self, model):
        return copy.deepcopy(model)

    def snapshot(self, state):
        return state

    def monitor(self, model, optimizer, out=False, **options):
        self._close_monitor()
        folder = self.stack.enter_context(tempfile.TemporaryDirectory()) if out else None
        self._monitor = brigade.Monitor(model, optimizer, out=folder, **options)
        self.stack.callback(self._close_monitor)

    def _close_monitor(self):
        if self._monitor is not None:
            self._monitor.close()
        self._monitor = None

    def disturbed(self, disturbance):
        return disturbance

    def _fork(self, look):
        return interruptions.fork(look)

    @contextlib.contextmanager
    def spoiling(self):
        with contextlib.suppress(brigade.NonFiniteError), self.muted():
            yield

    def stopped(self, optimizer, on_nonfinite):
        optimizer.step()
        finite = all(p.isfinite().all() for p in owned(optimizer))
        if on_nonfinite == "raise" or not finite:
            raise Failure.of_kind("Unguarded", f"the step went on. Its weights are {finite=}")


class UnderCommand(OnBrigade):
    """It names only what is torch's, and `brigade run` does the rest."""

    wrapper = StockDDP


def _of_wire(options):
    return {name: value for name, value in options.items() if name.startswith("wire_")}


class OnStock(OnRanks):
    """It gets only the options that may change a result by more than rounding."""

    name, wrapper, aborted = "stock", StockDDP, None
    find_unused_parameters = False

    def _wrap(self, wrapper, net, hook=None, **options):
        self.group = torchs_group()
        shared = options.keys() & {"broadcast_buffers", "forward_sync_buffers", "init_sync"}
        model = wrapper(
            net,
            process_group=self.group,
            find_unused_parameters=self.find_unused_parameters,
            **{name: options[name] for name in shared},
        )
        if hook := hook if self.options.get("average", True) else "sum":
            register_hook(self, model, hook)
        return model

    @contextlib.contextmanager
    def join(self, model, **options):
        # A rank that has joined would send a stale or uninitialised map of the used parameters.
        def use_none():
            self.all_reduce(model.reducer._get_local_used_map().zero_())

        model._match_unused_params_allreduce = use_none
        with super().join(model, **options):
            yield
        # Stock never leaves a Join, and would take the last rank's buffers for ever after.
        model._join_config = _JoinConfig.construct_disabled_join_config()
        ended = dist.all_reduce(torch.ones(1, device=cards.first), group=self.group, async_op=True)
        model.reducer._set_forward_pass_work_handle(ended, True)  # it divides by all ranks again
