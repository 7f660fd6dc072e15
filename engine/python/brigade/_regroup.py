"""Makes the job's groups again, with fewer ranks. Nothing public uses this yet."""

import gc
import json
from collections.abc import Iterable

import torch.distributed as dist

from brigade import _C, _backend, _group, _nccl, _torch
from brigade._ddp import tracker
from brigade._monitor.recorder import recorders

_GRACE = 5  # seconds, for a GPU's work that a peer may still need


def regroup(survivors: Iterable[int]) -> None:
    """Collective among the `survivors`, which are numbered anew in their present order.

    It may follow any error, or none. Each process group keeps those of its members that survive,
    and stays the same object. Wrappers keep their plans, and monitors their runs. Weights and
    optimizers' states stay as they are, so after an error the caller must make them equal on all
    ranks. The job's store must have survived too.
    """
    old_ranks = sorted(set(survivors))
    backends = _group.our_backends()
    if dist.get_rank() not in old_ranks or not set(old_ranks) <= set(range(dist.get_world_size())):
        raise _C.UsageError(
            f"rank {dist.get_rank()} of {dist.get_world_size()} cannot regroup with the ranks "
            f"{old_ranks}. They must be ranks of the job, and include this one."
        )
    if any(one not in _backend.restartable for one in _torch.process_groups()):
        raise _C.UsageError(
            "a job can regroup only if all its groups are on brigade's backend, and none comes "
            "from split_group."
        )
    rank = old_ranks.index(dist.get_rank())

    # All of the old generation goes first. That ends the peers' waits for this rank.
    gc.collect()  # so that a monitor whose model was dropped has closed, on every rank
    trackers = tracker.disconnect_all()
    _nccl.abort(list(backends), _GRACE)
    for process_group, backend in backends.items():
        backend.leave(False)
        ranks = [old_ranks.index(one) for one in backend.group.global_ranks if one in old_ranks]
        backend.group.regroup(ranks.index(rank), ranks)
        _torch.set_ranks(process_group, ranks)

    for process_group, backend in backends.items():  # in the order of their making
        group = backend.group
        store = dist.PrefixStore(f"generation {group.generation}", _torch.store_of(process_group))
        _backend.start(process_group, group, store, backend.options, process_group.group_name)
        own = {one.number: one for one in trackers if one.group is process_group and one.number}
        for number in _on_all_ranks(group, list(own)):
            own[number].connect()
    for one in trackers:
        if not one.number:  # a copy of a wrapper that has not trained
            one.borrow_buffers()
    for recorder in recorders:
        recorder.regroup()


def _on_all_ranks(group: _C.Group, numbers: list[int]) -> list[int]:
    """A wrapper that the script has dropped may have been freed on some ranks and not on others."""

    def common(texts: list[str]) -> list[str]:
        found = set.intersection(*(set(json.loads(text)) for text in texts))
        return [json.dumps(sorted(found))] * len(texts)

    return list(json.loads(group.consult(json.dumps(numbers), common)))
