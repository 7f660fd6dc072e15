"""All that a generated program imports: the words of its script, and the check that runs it."""

# ruff: noqa: F401
import gc
import warnings

import torch.distributed as dist
from generator import one_process
from generator.idioms import (
    ONE,
    CopiesAside,
    Exported,
    Pointer,
    add_in_forward,
    dense,
    descend,
    frozen,
    loss_of,
    share_one_tensor,
    through_numpy,
    through_storage,
    trainable,
)
from generator.models import LAYERS, Chain, Net, random_from
from generator.on_ranks import OnBrigade, OnStock, torchs_group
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
    del ours, jobs
    gc.collect()
    return next(iter(differences), None)


def _unequal_means(ours, first):
    """Ranks must agree on a mean to the last bit."""
    for key, reading in ours.items():
        theirs = first.get(key)
        if key[1] == "Mean" and reading and theirs and reading.bits() != theirs.bits():
            yield "UnequalMeans", f"{key}: {reading}, and on rank 0 {theirs}"
