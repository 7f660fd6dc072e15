"""What a new group opens, and when."""

import contextlib
import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import ranks

import brigade

on_every_path = pytest.mark.parametrize("env", ranks.PATHS.values(), ids=ranks.PATHS)


def total(group):
    dist.all_reduce(tensor := torch.tensor([dist.get_rank() + 1]), group=group)
    return tensor.item()


def resources():
    """Threads that stay, which all have names, and mappings of shared memory."""
    threads = 0
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            threads += (task / "comm").read_text().startswith(("brigade-", "gloo", "pt_gloo"))
    return threads, Path("/proc/self/maps").read_text().count("memfd:brigade ")


def test_a_group_that_is_not_used_has_one_thread_and_no_shared_memory():
    def work():
        threads, segments = resources()
        groups = [dist.new_group() for _ in range(20)]
        assert resources() == (threads + 20, segments)
        assert total(groups[7]) == 3
        assert resources()[1] == segments + 2

    ranks.run(work, 2)


@on_every_path
def test_a_group_opens_after_the_stores_server_has_gone(env, tmp_path):
    def work():
        rank, server = int(os.environ["RANK"]), tmp_path / "server"
        if rank == 0:
            store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
            (tmp_path / "part").write_text(f"{store.port} {os.getpid()}")
            (tmp_path / "part").rename(server)
        while not server.exists():
            time.sleep(0.01)
        port, pid = map(int, server.read_text().split())
        store = store if rank == 0 else dist.TCPStore("127.0.0.1", port)
        dist.init_process_group("brigade", store=store, rank=rank, world_size=4)
        group = dist.new_group([1, 2, 3])
        dist.barrier()
        if rank == 0:
            os._exit(0)
        while os.path.exists(f"/proc/{pid}/fd/0"):
            time.sleep(0.01)
        return total(group)

    assert ranks.outcomes(work, 4, backend=None, env=env)[1:] == [9, 9, 9]


@on_every_path
def test_groups_may_open_in_any_order_and_beside_a_wrapper(env):
    def work():
        groups = [dist.new_group() for _ in range(3)]
        tensors = [torch.full((1,), float(i)) for i in range(3)]
        order = [(i + dist.get_rank()) % 3 for i in range(3)]
        works = [dist.all_reduce(tensors[i], group=groups[i], async_op=True) for i in order]
        brigade.DistributedDataParallel(torch.nn.Linear(2, 2), process_group=groups[0])
        for one in works:
            one.wait()
        return torch.cat(tensors).tolist()

    assert ranks.run(work, 3, env=env) == [[0, 3, 6]] * 3


def test_a_group_may_be_made_again_under_its_old_name():
    def work():
        for _ in range(3):
            group = dist.new_group([0, 1], use_local_synchronization=True)
            assert total(group) == 3
            dist.destroy_process_group(group)

    ranks.run(work, 2)


@pytest.mark.parametrize("late_for", ["new_group", "its first call"])
def test_a_rank_that_is_late_for_a_new_group_is_named(late_for):
    def work():
        try:
            if dist.get_rank() != 1 or late_for != "new_group":
                group = dist.new_group(timeout=timedelta(seconds=2))
            if dist.get_rank() != 1:
                total(group)
        finally:
            dist.barrier()  # rank 1 lives until the others have given up

    first, _, last = ranks.outcomes(work, 3)
    errors = [error for error in (first, last) if isinstance(error, brigade.TimeoutError)]
    assert errors and all("rank 1 did not arrive within 2 s" in str(error) for error in errors)


def test_a_death_in_the_middle_of_a_message_ends_its_receive():
    def work():
        tensor = torch.full((1 << 28,), dist.get_rank(), dtype=torch.uint8)
        dist.all_gather_object(pids := [0, 0], os.getpid())
        if dist.get_rank() == 1:
            dist.send(tensor, 0)
        receive = dist.irecv(tensor, 1)
        while tensor[0] == 0:
            pass
        os.kill(pids[1], signal.SIGKILL)
        receive.wait()

    # On a busy machine the whole message may arrive before the signal, and then there is no error.
    attempts = (ranks.outcomes(work, 2, timeout=600, deadline=60)[0] for _ in range(5))
    error = next(filter(None, attempts), None)
    assert isinstance(error, brigade.PeerError), error


def test_the_tags_that_carry_collectives_are_refused():
    def work():
        with pytest.raises(brigade.UsageError, match="Choose another"):
            dist.isend(torch.ones(1), 1 - dist.get_rank(), tag=0x62726701)
        return total(None)

    assert ranks.run(work, 2, env=ranks.PATHS["gloo"]) == [3, 3]


def test_a_profile_holds_no_receive_that_outlives_it():
    def work():
        with torch.profiler.profile() as profile:
            total(None)
        assert [total(None) for _ in range(3)] == [3] * 3
        return {event.name for event in profile.events() if event.name.startswith("gloo:")}

    assert ranks.run(work, 2, env=ranks.PATHS["gloo"]) == [set(), set()]


def test_a_monitored_barrier_that_opens_a_group_names_every_late_rank():
    def work():
        group = dist.new_group()
        try:
            if dist.get_rank() == 0:
                group.monitored_barrier(timedelta(seconds=1), wait_all_ranks=True)
        finally:
            dist.barrier()

    assert "Ranks 1, 2 failed to pass" in str(ranks.outcomes(work, 3)[0])
