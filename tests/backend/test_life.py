"""The backend's asynchronous work, its groups, and how it fails."""

import copy
import gc
import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support import ranks

import brigade

on_every_path = pytest.mark.parametrize("env", ranks.PATHS.values(), ids=ranks.PATHS)


def signal_peer(name):
    dist.distributed_c10d._get_default_store().set(name, "set")


def await_signal(name):
    dist.distributed_c10d._get_default_store().wait([name])


def total(value, group=None):
    dist.all_reduce(tensor := torch.tensor([float(value)]), group=group)
    return tensor.item()


@on_every_path
def test_asynchronous_work_waits_for_nobody_and_ends_unwatched(env):
    def work():
        tensor = torch.ones(100_000)
        if dist.get_rank() == 1:
            await_signal("issued")
            dist.all_reduce(tensor)
            signal_peer("finished")
            return
        work = dist.all_reduce(tensor, async_op=True)
        future = work.get_future().then(lambda future: future.value()[0].sum().item())
        assert not work.is_completed() and not future.done()
        with pytest.raises(brigade.TimeoutError, match="still under way"):
            work.wait(timedelta(milliseconds=20))
        signal_peer("issued")
        await_signal("finished")
        assert future.wait() == 200_000
        assert work.wait() and work.is_completed()
        assert work.get_future().value()[0] is tensor

    ranks.run(work, 2, env=env)


@on_every_path
def test_operations_run_in_order_even_if_their_work_is_dropped(env):
    def work():
        column = torch.ones(50, 2)[:, 0]
        for _ in range(10):
            dist.all_reduce(column, async_op=True)
            dist.all_reduce(torch.ones(100_000), async_op=True)
        dist.barrier()
        return column.unique().tolist()

    assert ranks.run(work, 3, env=env) == [[3**10]] * 3


@on_every_path
def test_collectives_in_callbacks_keep_one_order_on_all_ranks(env):
    def work():
        def start(value):
            return dist.all_reduce(torch.tensor([value]), async_op=True).get_future()

        def chain(future):
            return start(future.value()[0].item() + 1).wait()

        futures = []
        for value in range(0, 2000, 100):
            future = start(value)
            if (value // 100 + dist.get_rank()) % 3 == 0:
                future.wait()  # so on this rank alone, the callbacks run where they are attached
            futures.append(future.then(chain).then(chain))
        return [future.wait()[0].item() for future in futures]

    expected = [((value * 2 + 1) * 2 + 1) * 2 for value in range(0, 2000, 100)]
    assert ranks.run(work, 2, env=env) == [expected] * 2


@on_every_path
@pytest.mark.parametrize("pauses", [(0.8, 0), (0, 0.8), (0.6, 0.9)])
def test_a_slow_callback_changes_no_ranks_order_alone(env, pauses):
    def work():
        def callback(_):
            time.sleep(pauses[dist.get_rank()])
            return total(10)

        if dist.get_rank() == 1:
            await_signal("attached")
        chained = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(callback)
        later = dist.all_reduce(tensor := torch.tensor([1000.0]), async_op=True)
        signal_peer("attached")
        later.wait()
        return chained.wait(), tensor.item()

    assert ranks.run(work, 2, env=env) == [(20, 2000)] * 2


def test_callbacks_of_related_futures_run_in_the_order_of_their_attaching():
    def work():
        if dist.get_rank() == 1:
            await_signal("attached")
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
        if dist.get_rank() == 1:
            future.wait()
        first = torch.futures.collect_all([future]).then(lambda _: total(1))
        second = future.then(lambda _: total(10))
        third = torch.futures.collect_all([future]).then(lambda _: total(100))
        fourth = first.then(lambda _: total(1000))
        signal_peer("attached")
        return [each.wait() for each in (first, second, third, fourth)]

    assert ranks.run(work, 2, timeout=10) == [[2, 20, 200, 2000]] * 2


def test_callbacks_may_wait_for_later_operations():
    def work():
        if dist.get_rank() == 1:
            await_signal("attached")
        works = [dist.all_reduce(torch.tensor([i]), async_op=True) for i in range(6)]
        last = works[-1].get_future()
        futures = [work.get_future().then(lambda _: last.wait()[0].item()) for work in works]
        signal_peer("attached")
        return [future.wait() for future in futures]

    assert ranks.run(work, 2) == [[10] * 6] * 2


def test_overlapping_subgroups_work_from_several_threads():
    def work():
        rank = dist.get_rank()
        members = [[0, 1, 2, 3], [0, 1], [1, 2, 3], [0, 3], [2]]
        groups = [dist.new_group(each) for each in members]
        results = {}

        def use(each, group):
            results[tuple(each)] = [total(rank + step, group) for step in range(200)]

        threads = [
            threading.Thread(target=use, args=pair)
            for pair in zip(members, groups, strict=True)
            if rank in pair[0]
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert results == {
            tuple(each): [sum(each) + step * len(each) for step in range(200)]
            for each in members
            if rank in each
        }

    ranks.run(work, 4)


def test_a_device_mesh_and_its_tensors():
    def work():
        from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

        mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("rows", "columns"))
        whole = torch.arange(48.0).view(6, 8)
        left = distribute_tensor(whole, mesh, [Shard(0), Shard(1)])
        right = distribute_tensor(whole.T, mesh, [Replicate(), Shard(0)])
        product = left @ right
        assert product.placements[1] == Partial()
        assert torch.equal(product.full_tensor(), whole @ whole.T)
        return total(dist.get_rank(), mesh.get_group("rows"))

    assert ranks.run(work, 4) == [2, 4, 2, 4]


def test_a_group_splits_as_a_mesh_on_gpus_would_have_it():
    def work():
        world = dist.group.WORLD
        options = copy.deepcopy(world._get_backend(torch.device("cpu")).options)
        members = [0, 2] if dist.get_rank() != 1 else [1]
        part = world.split_group(members, timedelta(seconds=9), options, group_name=str(members))
        backend = part._get_backend(torch.device("cpu"))
        assert backend.options._timeout == timedelta(seconds=9)
        assert backend.options.global_ranks_in_group == members
        part.allreduce([tensor := torch.tensor([dist.get_rank() + 1])]).wait()
        part.shutdown()
        return tensor.item()

    assert ranks.run(work, 3) == [4, 2, 4]


@pytest.mark.parametrize("debug", ["OFF", "DETAIL"])
def test_the_group_knows_its_name_its_count_and_its_device(debug):
    def work():
        group, gpu = dist.group.WORLD, torch.device("cuda", 3)
        assert type(group) is dist.ProcessGroup
        total(1)
        assert (group.name(), group._get_sequence_number_for_group()) == ("brigade", 1)
        # What init_process_group does with its device_id.
        assert group._get_backend(gpu).supports_splitting
        group._get_backend(gpu).eager_connect_single_device(gpu)
        assert group.bound_device_id == gpu

    ranks.run(work, 1, env={"TORCH_DISTRIBUTED_DEBUG": debug, "CUDA_VISIBLE_DEVICES": ""})


def test_torchs_detailed_debugging_wraps_it():
    def work():
        assert hasattr(dist.group.WORLD._get_backend(torch.device("cpu")), "wrapped_pg")
        assert total(1) == total(1, dist.new_group()) == 2
        with pytest.raises(RuntimeError, match="Detected mismatch between collectives"):
            dist.all_reduce(torch.ones(1 + dist.get_rank()))

    ranks.run(work, 2, env={"TORCH_DISTRIBUTED_DEBUG": "DETAIL"})


def test_torchs_profiler_sees_the_operations():
    def work():
        with torch.profiler.profile() as profile:
            total(1)
            dist.barrier(async_op=True).wait()
        return [event.name for event in profile.events() if event.name.startswith("brigade")]

    assert ranks.run(work, 1) == [["brigade:all_reduce", "brigade:barrier"]]


def test_destroy_and_init_on_one_store_leave_nothing_behind(tmp_path):
    def work():
        store = dist.FileStore(str(tmp_path / "store"), 2)
        held, counts = [], []
        for cycle in range(6):
            dist.init_process_group(
                "brigade", store=store, rank=int(os.environ["RANK"]), world_size=2
            )
            held.append(dist.new_group())
            pending = torch.tensor([cycle])
            dist.all_reduce(pending, group=held[-1], async_op=True)
            assert total(cycle) == 2 * cycle
            dist.destroy_process_group()
            assert pending.item() == 2 * cycle
            gc.collect()
            counts.append([len(os.listdir(f"/proc/self/{what}")) for what in ("fd", "task")])
        assert counts[-1] == counts[0]
        with pytest.raises(brigade.UsageError, match="was destroyed"):
            held[0].allreduce([pending])

    ranks.run(work, 2, backend=None)


def test_a_forked_child_is_refused_and_harms_nothing():
    def work():
        dist.all_reduce(torch.ones(1), async_op=True).wait()
        if (child := os.fork()) == 0:
            try:
                with pytest.raises(brigade.UsageError, match="forked child"):
                    total(1)
                dist.destroy_process_group()
                gc.collect()
                os._exit(0)
            finally:
                os._exit(1)
        return os.waitpid(child, 0)[1], total(1)

    assert ranks.run(work, 2) == [(0, 2)] * 2


@pytest.mark.parametrize(
    ("odd_call", "words"),
    [
        (lambda: dist.all_reduce(torch.ones(5)), "(5 x float32, sum)"),
        (lambda: dist.all_reduce(torch.ones(4).int()), "(4 x int32, sum)"),
        (lambda: dist.all_reduce(torch.ones(4), dist.ReduceOp.MAX), "(4 x float32, max)"),
        (lambda: dist.reduce(torch.ones(4), 1), "(4 x float32, sum, to 1)"),
        (dist.barrier, "barrier #0"),
    ],
)
@on_every_path
def test_ranks_in_different_calls_all_see_both_sides(odd_call, words, env):
    def work():
        odd_call() if dist.get_rank() == 2 else dist.all_reduce(torch.ones(4))

    for error in ranks.outcomes(work, 3, env=env):
        assert isinstance(error, brigade.MismatchError)
        assert words in str(error) and "(4 x float32, sum)" in str(error)


@on_every_path
def test_a_dead_peer_fails_work_and_future(env):
    def work():
        if dist.get_rank() == 1:
            await_signal("issued")
            os.kill(os.getpid(), signal.SIGKILL)
        work = dist.all_reduce(torch.ones(1), async_op=True)
        future = work.get_future()
        signal_peer("issued")
        for wait in [future.wait, work.wait, dist.barrier, lambda: dist.recv(torch.ones(1), 1)]:
            with pytest.raises(brigade.PeerError):
                wait()

    assert ranks.outcomes(work, 2, env=env) == [None, ranks.Died(-signal.SIGKILL)]


@pytest.mark.parametrize("path", ["gloo", "hosts"])
def test_after_a_failure_between_hosts_a_send_raises_the_same_error(path):
    def work():
        dist.barrier()
        signal_peer(f"{dist.get_rank()} has met")
        if dist.get_rank() == 2:
            await_signal("0 has met"), await_signal("1 has met")
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(brigade.PeerError) as first:
            total(1)
        with pytest.raises(brigade.PeerError) as second:
            dist.send(torch.ones(1), 1 - dist.get_rank())
        assert str(second.value) == str(first.value)

    assert ranks.outcomes(work, 3, env=ranks.PATHS[path])[:2] == [None, None]


@on_every_path
def test_a_calls_own_timeout_beats_the_groups(env):
    def work():
        def barrier(seconds):
            options = dist.BarrierOptions()
            options.timeout = timedelta(seconds=seconds)
            group.barrier(options).wait()

        group = dist.new_group()
        group.set_timeout(timedelta(seconds=0.1))
        time.sleep(0.4 * dist.get_rank())
        barrier(30)
        if dist.get_rank() == 0:
            with pytest.raises(brigade.TimeoutError, match=r"did not arrive|not every rank"):
                total(1, group)
        dist.barrier()

    ranks.run(work, 2, env=env)


@on_every_path
@pytest.mark.parametrize("async_op", [False, True])
def test_ctrl_c_ends_a_wait(env, async_op):
    def work():
        if dist.get_rank() == 1:
            return await_signal("interrupted")
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            work = dist.barrier(async_op=async_op)
            time.sleep(0.05)  # so that a worker has it
            work.wait()
        dist.group.WORLD.abort()
        signal_peer("interrupted")

    ranks.run(work, 2, env=env)


@on_every_path
def test_a_handler_runs_when_the_call_that_it_met_has_returned(env):
    def work():
        totals = []
        reader, writer = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(writer)
        for number in (signal.SIGINT, signal.SIGUSR2):
            signal.signal(number, lambda number, _: totals.append(total(number)))
            dist.barrier()
            if dist.get_rank() == 0:
                threading.Timer(0.1, os.kill, (os.getpid(), number)).start()
                dist.barrier()
            else:
                time.sleep(0.3)
                dist.barrier()
                signal.raise_signal(number)
        dist.barrier()
        return totals, list(os.read(reader, 8))

    numbers = [signal.SIGINT, signal.SIGUSR2]
    assert ranks.run(work, 2, env=env) == [([2 * number for number in numbers], numbers)] * 2


@on_every_path
def test_abort_fails_what_is_pending(env):
    def work():
        if dist.get_rank() == 1:
            return await_signal("aborted")
        works = [dist.barrier(async_op=True) for _ in range(3)]
        dist.group.WORLD.abort()
        for work in works:
            with pytest.raises(brigade.Error, match="aborted"):
                work.wait()
        signal_peer("aborted")

    ranks.run(work, 2, env=env)


@on_every_path
def test_sizes_that_differ_between_ranks_are_a_mismatch(env):
    def work():
        rank = dist.get_rank()
        odd = 3 if rank == 2 else 2
        memory = torch.zeros(9)

        def outputs(*sizes):
            return list(memory[: sum(sizes)].split(sizes))

        def inputs(*sizes):
            return list(torch.ones(sum(sizes)).split(sizes))

        calls = [
            lambda on: dist.all_to_all(outputs(odd, 2, 2), inputs(2, 2, 2), on),
            lambda on: dist.all_to_all(outputs(2, 2, 2), inputs(odd, 2, 2), on),
            lambda on: dist.all_to_all_single(memory[: 3 * odd], torch.ones(3 * odd), group=on),
            lambda on: dist.all_to_all_single(
                memory[:6], torch.ones(6), [odd, 4 - odd, 2], [2, 2, 2], on
            ),
            lambda on: dist.all_to_all_single(
                *(torch.ones(3, dtype=torch.int32 if rank else None) for _ in range(2)), group=on
            ),
            lambda on: dist.gather(torch.ones(odd), None if rank else outputs(2, 2, 2), 0, on),
            lambda on: dist.scatter(memory[:odd], None if rank else inputs(2, 2, 2), 0, on),
            lambda on: dist.all_gather(outputs(odd, 1, 1), torch.ones(1 if rank else 2), on),
            lambda on: dist.reduce_scatter(memory[: 1 if rank else 2], inputs(odd, 1, 1), group=on),
        ]
        errors = []
        for call in calls:
            with pytest.raises(brigade.MismatchError) as error:
                call(dist.new_group())
            errors.append(str(error.value))
            assert len(errors) > 5 or not memory.any()
        return errors

    for errors in ranks.run(work, 3, env=env):
        assert "rank 0 sends 2 x float32 to rank 2, which expects 3 x float32" in errors[0]
        assert "rank 0 sends 1 x float32 to rank 1, which expects 1 x int32" in errors[4]
