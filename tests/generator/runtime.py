"""All that a generated program imports: the words of its script, and the check that runs it."""

# ruff: noqa: F401
import collections
import copy
import gc
import os
import pickle
import warnings
from pathlib import Path

import torch.distributed as dist
from generator import one_process
from generator.checkpoints import counts, moments, moved, owned, pickled, saved, set_last
from generator.idioms import (
    ONE,
    CopiesAside,
    Exported,
    Pointer,
    add_in_forward,
    by_decay,
    dense,
    descend,
    frozen,
    halve,
    loss_of,
    matrices,
    of_a_new_group,
    share_one_tensor,
    step_wrapped,
    subclass_of,
    through_numpy,
    through_storage,
    trainable,
)
from generator.interruptions import beside_a_thread, in_thread, under_signals
from generator.models import LAYERS, Chain, Net, random_from
from generator.on_ranks import OnBrigade, OnStock, UnderCommand, torchs_group
from support import cards, jit
from torch import nn
from torch.func import functional_call


def prepare():
    warnings.simplefilter("ignore")
    torchs_group()
    gc.freeze()


def check(script, oracle, subject="brigade", find_unused_parameters=False):
    """Collective. Runs the script on brigade and on the oracle, "stock" or "one process".

    Returns the kind and the text of the first difference, if there is one. It is not raised, so
    that the ranks can go on to the next script. With "stock" as its subject, it checks one oracle
    against the other.
    """
    rank, size = dist.get_rank(), dist.get_world_size()
    OnStock.find_unused_parameters = find_unused_parameters
    ours = (OnStock if subject == "stock" else OnBrigade)(script, rank, size)
    ours.run()
    seen = [None] * size
    dist.all_gather_object(seen, ours.seen)
    if oracle == "stock":
        jobs = [OnStock(script, rank, size, ours.seen)]
        jobs[0].run()
    else:
        with cards.on_host():
            jobs = one_process.play(script, seen) if rank == 0 else []
    differences = [job.difference for job in jobs if job.difference]
    differences += _unequal_means(ours.seen, seen[0])
    gc.collect()
    differences += _leaks(ours.left(), jobs[0].left()) if jobs else ()
    return next(iter(differences), None)


def check_unedited(script, command, find_unused_parameters=False):
    """The same in two halves: under `brigade run` with these options, and then without brigade."""
    rank, size = dist.get_rank(), dist.get_world_size()
    files = [Path(os.environ["TEST_SEEN"], f"seen-{one}") for one in (rank, 0)]
    if "TEST_ORACLE" not in os.environ:
        (ours := UnderCommand(script, rank, size, command=command)).run()
        gc.collect()
        files[0].write_bytes(pickle.dumps((ours.seen, ours.left())))
        return None
    (seen, left), (first, _) = (pickle.loads(file.read_bytes()) for file in files)
    OnStock.find_unused_parameters = find_unused_parameters
    (stock := OnStock(script, rank, size, seen, command)).run()
    gc.collect()
    differences = [stock.difference, *_unequal_means(seen, first), *_leaks(left, stock.left())]
    return next(filter(None, differences), None)


def _leaks(ours, oracles):
    if left := [name for name in ours if name not in oracles]:
        yield "Leak", f"after the script has ended, these are still in memory: {', '.join(left)}"


def _unequal_means(ours, first):
    """Ranks must agree on a mean, and on weights that they update alike, to the last bit."""
    for key, reading in ours.items():
        theirs = first.get(key)
        if (
            key[1] in ("Mean", "SharedWeight")
            and reading
            and theirs
            and reading.bits() != theirs.bits()
        ):
            yield "UnequalMeans", f"{key}: {reading}, and on rank 0 {theirs}"
