"""The engine's group, made from any torch group."""

import pickle
from datetime import timedelta

import pytest
import torch.distributed as dist
from support import ranks

import brigade
from brigade._group import group_for


def describe(group):
    return group.name, group.rank, group.global_ranks, group.timeout.total_seconds()


def test_errors_are_typed_and_survive_pickling():
    assert issubclass(brigade.Error, RuntimeError)
    assert issubclass(brigade.UsageError, ValueError)
    for name in ["UsageError", "MismatchError", "TimeoutError", "PeerError", "RoundAborted"]:
        error = pickle.loads(pickle.dumps(getattr(brigade, name)("why")))
        assert isinstance(error, brigade.Error)
        assert (type(error).__name__, str(error)) == (name, "why")


def test_a_group_before_init_is_refused():
    with pytest.raises(brigade.UsageError, match=r"brigade\.init\(\)"):
        group_for()


@pytest.mark.parametrize("backend", ["brigade", "gloo"])
def test_a_group_has_the_ranks_and_timeout_of_torchs(backend):
    def work():
        seen = [describe(group_for()) for _ in range(3)]
        part = dist.new_group([0, 2], timeout=timedelta(seconds=17))
        if dist.get_rank() == 1:
            with pytest.raises(brigade.UsageError, match="rank 1 is not a member"):
                group_for(part)
        else:
            assert describe(group_for(part))[1:] == (dist.get_rank() // 2, [0, 2], 17)
        assert group_for(dist.new_group()).timeout == timedelta(seconds=44)
        return seen

    results = ranks.run(work, 3, backend=backend, env={"BRIGADE_TIMEOUT": "44"})
    assert results == [[("world", rank, [0, 1, 2], 30)] * 3 for rank in range(3)]


def test_a_rank_that_never_comes_is_named():
    def work():
        part = dist.new_group(timeout=timedelta(seconds=1))
        try:
            if dist.get_rank() != 2:
                group_for(part)
        finally:
            dist.barrier()  # rank 2 lives until the others have given up

    first, _, _ = ranks.outcomes(work, 3, backend="gloo")
    assert isinstance(first, brigade.TimeoutError)
    assert "rank 2 did not arrive within 1 s" in str(first)
