"""brigade.DistributedDataParallel."""

import copy
import dataclasses
import inspect
import math
import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import JoinHook
from torch.nn.parallel.distributed import DistributedDataParallel as TorchDDP

from brigade import _torch
from brigade._C import UsageError
from brigade._ddp.inherited import REFUSED_ARGUMENTS, Inherited, refuse
from brigade._ddp.join import ShadowRounds
from brigade._ddp.options import Options, Selector, as_list
from brigade._ddp.plan import Plan, plan_text
from brigade._ddp.tracker import ModuleTracker
from brigade._patches import Listeners

# The format of what a pickled wrapper holds beyond torch's own state.
_FORMAT_VERSION = 2

# Each module's latest wrapper, by the module's id. Frameworks show their callbacks only the module.
_wrappers: "weakref.WeakValueDictionary[int, DistributedDataParallel]" = (
    weakref.WeakValueDictionary()
)
# Monitors, whose `on_takeover()` is called when a module's entry there has changed.
takeover_observers: Listeners[Any] = Listeners()


class Timings(NamedTuple):
    """Medians in milliseconds. They are NaN, and the rank is None, until a step has been timed."""

    step_ms: float  # from the end of one averaging backward to the end of the next
    backward_ms: float  # this rank's own work in that backward
    communication_ms: float  # the averaging that backward did not hide
    waiting_ms: float  # for slower ranks
    slowest_rank: int | None  # the same on all ranks


class DistributedDataParallel(Inherited):
    """torch's DistributedDataParallel, with brigade averaging the gradients.

    It takes all of torch's arguments, and works on any initialised process group. Unused
    parameters and changing graphs need no flag.

    Args:
        bucket_cap_mb: As in torch, or "auto", which picks the cuts by timing the first four steps.
        bucket_tensors: Cut buckets at this many tensors, instead of at `bucket_cap_mb`.
        bucket_splits: Cut buckets after these indices of `parameters()`.
        plan: Use the buckets that `plan()` returned in an earlier run, or their file.
        average: False gives the sum of the ranks' gradients instead of their mean.
        wire_dtype: torch.float16 or torch.bfloat16, the type that gradients travel in.
        wire_allow: Globs on parameter names, or module classes. Only these use `wire_dtype`.
        wire_deny: The same, for parameters that travel in fp32, as normalisation layers do.
        accumulate: "fp32" adds 16-bit values in fp32, and "native" leaves the sum to NCCL, MPI or
            Gloo. The default is "fp32" on CPUs and "native" on GPUs.
        check_replicas_every: Compare the ranks' weights every so many steps. If they differ,
            backward raises a MismatchError that names the parameter and the odd rank.
    """

    def __init__(
        self,
        module: nn.Module,
        *args: Any,
        bucket_tensors: int | None = None,
        bucket_splits: Iterable[int] | None = None,
        plan: Plan | str | os.PathLike[str] | None = None,
        average: bool = True,
        wire_dtype: torch.dtype | str | None = None,
        wire_allow: Selector | Iterable[Selector] | None = None,
        wire_deny: Selector | Iterable[Selector] | None = None,
        accumulate: str | None = None,
        check_replicas_every: int | None = None,
        **kwargs: Any,
    ) -> None:
        arguments = (
            inspect.signature(TorchDDP.__init__).bind(self, module, *args, **kwargs).arguments
        )
        _check_arguments(arguments)
        del arguments["self"]
        init_sync = arguments.pop("init_sync", True)
        options = Options(
            bucket_cap_mb=arguments.pop("bucket_cap_mb", None),
            bucket_tensors=bucket_tensors,
            bucket_splits=as_list(bucket_splits),
            average=average,
            wire_dtype=wire_dtype,
            wire_allow=as_list(wire_allow),
            wire_deny=as_list(wire_deny),
            accumulate=accumulate,
            check_replicas_every=check_replicas_every,
            plan=plan_text(plan),
        )
        # torch's constructor reads its own arguments, and then calls _ddp_init_helper.
        self._brigade = {
            "version": _FORMAT_VERSION,
            "options": vars(options),
            "patched": vars(self).pop("_is_patched", False),  # the script asked for torch's class
        }
        super().__init__(**arguments, init_sync=False)
        if not isinstance(options.bucket_cap_mb, str | None):
            # torch.compile splits its graphs by this, and refuses less than 1 MiB.
            self.bucket_bytes_cap = int(min(max(options.bucket_cap_mb, 1), 2**40) * 2**20)

        buffers = self.broadcast_buffers or arguments.get("forward_sync_buffers") is not None
        self.reducer.connect(self.reducer.state(buffers) if init_sync else [])

    def plan(self) -> Plan:
        """The present buckets. With `bucket_cap_mb="auto"` they are final after four steps."""
        if (text := self.reducer.native.plan()) is None:
            raise UsageError("a copy of a wrapper has no plan until its first backward.")
        return Plan(text)

    def timings(self) -> Timings:
        """Where this rank's time went in its last 21 steps. Any one rank may ask, at any time."""
        if (recent := self.reducer.native.timings()) is None:
            return Timings(math.nan, math.nan, math.nan, math.nan, None)
        step, _, backward, communication, waiting = (seconds * 1000 for seconds in recent[0])
        return Timings(step, backward, communication, waiting, recent[1])

    def _ddp_init_helper(self, *_: Any, **__: Any) -> None:
        """Makes the reducer, also for a copy. A copy meets its peers in its first backward."""
        if self._use_python_reducer:
            self._register_accum_grad_hook()  # which refuses, before anything is connected
        options = Options(**self._brigade["options"])  # type: ignore[arg-type]
        is_remade = "_comm_hooks" in vars(self)  # torch's constructor sets that after this call
        self.reducer = ModuleTracker(self, options, is_remade, bool(self._brigade["patched"]))
        self._take_over()
        self.logger = None
        self._join_hook: ShadowRounds | None = None
        self._passing_sync_batchnorm_handle(self.module)
        for hook, state in self._comm_hooks if is_remade else ():
            self.reducer.set_comm_hook(hook, state)

    def _take_over(self) -> None:
        children = _torch.children(self.module)  # a script module's has no get()
        is_compiled = _torch.COMPILED in children
        key = id(children[_torch.COMPILED] if is_compiled else self.module)
        if _wrappers.get(key) is not self:
            _wrappers[key] = self
            for observer in takeover_observers:
                observer.on_takeover()

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "_join_hook": None}
        state.pop("_bucket_config", None)  # unused here, and its class is not in every torch
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state["_brigade"]["version"]) > _FORMAT_VERSION:
            raise UsageError(
                f"this wrapper was saved in format {version}, and this brigade reads formats up to "
                f"{_FORMAT_VERSION}. Upgrade brigade."
            )
        _require_init()
        ours = {"patched": False, **state["_brigade"], "version": _FORMAT_VERSION}
        # With a static graph, torch would tell its logger.
        super().__setstate__({**state, "_brigade": ours, "static_graph": False})
        self.static_graph = state["static_graph"]
        self.reducer.borrow_buffers()

    def __deepcopy__(self, memo: dict[int, Any]) -> "DistributedDataParallel":
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        twin.reducer.share_buffers(self.reducer)
        return twin

    @_torch.not_compiled
    def _pre_forward(self, *inputs: Any, **kwargs: Any) -> tuple[Any, Any]:
        if not self._lazy_init_ran:
            self._lazy_init()
        wants_buffers = bool(self._check_sync_bufs_pre_fwd())
        if self._joining():
            assert self._join_hook is not None
            self._join_hook.before_forward(wants_buffers)
        else:
            self.reducer.before_forward(wants_buffers)
        self.reducer.begin_forward()
        if not self.device_ids:
            return inputs, kwargs
        device = torch.device(self.device_type, self.device_ids[0])
        moved = _torch.move_inputs(inputs, kwargs, device, self.use_side_stream_for_tensor_copies)
        return moved[0][0], moved[1][0]

    @_torch.not_compiled
    def _post_forward(self, output: Any) -> Any:
        self.require_forward_param_sync = (
            torch.is_grad_enabled() and self.require_backward_grad_sync
        )
        self._has_rebuilt_buckets = self.reducer.native.rounds > 0
        if torch.is_grad_enabled():
            self._take_over()
            self.reducer.after_forward(output, self.require_backward_grad_sync)
        return output

    @_torch.not_compiled
    def _sync_buffers(self) -> None:
        """For subclasses that run another method than forward."""
        self.reducer.take_buffers(self.reducer.walk(), wanted=True)

    def _joining(self) -> bool:
        hook = self._join_hook
        return self._join_config.enable and hook is not None and not hook.over

    def join_hook(self, **kwargs: Any) -> JoinHook:
        """The hook that `Join` runs on ranks that have no inputs left."""
        divide_by_all = kwargs.get("divide_by_initial_world_size", True)
        self._join_hook = ShadowRounds(self, self.reducer, divide_by_all)
        return self._join_hook

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """Has `hook(state, bucket)` average each bucket, in place of brigade's transport."""
        if self._comm_hooks:
            raise UsageError("register_comm_hook can only be called once.")
        for field in dataclasses.fields(Options):
            given = getattr(self.reducer.options, field.name)
            # "auto" would time a transport that the hook replaces.
            cuts = field.name.startswith("bucket_") and not isinstance(given, str)
            if (
                not cuts
                and field.name not in ("plan", "check_replicas_every")
                and given != field.default
            ):
                raise UsageError(
                    f"a communication hook does the averaging itself, so {field.name}={given!r} "
                    "would have no effect. Use one or the other."
                )
        self._check_comm_hook(hook)
        self._comm_hooks.append((hook, state))
        self.reducer.set_comm_hook(hook, state)


DistributedDataParallel.__module__ = "brigade"  # pickles name it by this


def wrapper_of(module: nn.Module) -> DistributedDataParallel | None:
    """Of the wrappers of a module or its compiled form, the one last made or last trained."""
    return _wrappers.get(id(module))


def _require_init() -> None:
    if not dist.is_initialized():
        raise UsageError(
            "torch.distributed is not initialised. Call brigade.init() before wrapping the model."
        )


def _check_arguments(arguments: dict[str, Any]) -> None:
    module = arguments["module"]
    if not isinstance(module, nn.Module):
        raise UsageError(f"the model must be a torch.nn.Module, not {type(module).__name__}.")
    _require_init()
    group = arguments.get("process_group")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise UsageError(f"rank {dist.get_rank()} is not a member of that process_group.")
    if found := unsupported(arguments):
        refuse(*found)
    if not any(p.requires_grad for p in _parameters(module).values()):
        raise UsageError(
            f"{type(module).__name__} has no trainable parameter, so there is nothing to average. "
            "Use it without the wrapper, or unfreeze a parameter first."
        )


def unsupported(arguments: dict[str, Any]) -> tuple[str, str] | None:
    """What only torch's wrapper can do with these arguments, and why."""
    for name, reason in REFUSED_ARGUMENTS.items():
        if arguments.get(name) is not None and arguments[name] is not False:
            return name, reason
    module = arguments.get("module")
    for name, parameter in _parameters(module).items() if isinstance(module, nn.Module) else ():
        # Given a device_mesh, torch would put new local parameters in their place at every forward.
        if hasattr(parameter, "device_mesh") or hasattr(parameter, _torch.LOCALIZED_DTENSOR):
            return f"DTensor parameters such as {name}", "use torch's wrapper on brigade's backend"
    return None


def _parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    ignored = getattr(module, _torch.IGNORED, ())
    return {name: p for name, p in module.named_parameters() if name not in ignored}
