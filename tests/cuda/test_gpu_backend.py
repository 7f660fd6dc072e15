"""The backend on GPUs: its collectives, what it starts, and how it ends."""

import copy
import gc
import os
import re
import subprocess
import sys
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import gpus, ranks, simulation
from support.gpus import GPU, batch, contexts, delay, on_gpus, train
from support.oracle import Net, data
from torch.distributed import distributed_c10d as c10d

import brigade
from brigade import _C, _backend

pytestmark = gpus.MARKS


def every_collective(group, wait, layout):
    """What each call leaves in its tensors, which `layout` has made."""
    rank, results = dist.get_rank(), []

    def call(function, *shapes, **options):
        tensors = [
            [layout(batch(rank, i, k, shape=shape[0])) for k in range(2)]
            if isinstance(shape, list)
            else layout(batch(rank, i, shape=shape))
            for i, shape in enumerate(shapes)
        ]
        delay()
        work = function(*tensors, **options, group=group, async_op=not wait)
        if not wait:
            work.wait()
        results.append(copy.deepcopy(tensors[0]))

    half, whole = (2, 5), (4, 5)
    call(dist.all_reduce, whole)
    call(dist.all_reduce, whole, op=dist.ReduceOp.MAX)
    call(dist.broadcast, whole, src=1)
    call(dist.reduce, whole, dst=0)
    call(dist.all_gather, [half], half)
    call(dist.all_gather_into_tensor, whole, half)
    call(dist.reduce_scatter, half, [half])
    call(dist.reduce_scatter_tensor, half, whole)
    call(dist.all_to_all, [half], [half])
    call(dist.all_to_all_single, whole, whole)
    sent, received = layout(batch(rank)), layout(batch(7))
    exchange = [(dist.isend, sent), (dist.irecv, received)]
    for work in dist.batch_isend_irecv([dist.P2POp(*p, 1 - rank, group) for p in exchange]):
        work.wait()
    return [*results, received]


def test_the_backends_collectives_match_nccls_also_on_strided_tensors():
    def rank():
        expected = every_collective(dist.new_group(backend="nccl"), True, torch.clone)
        for wait in (True, False):
            for layout in (torch.clone, lambda tensor: tensor.T.contiguous().T):
                actual = every_collective(None, wait, layout)
                torch.testing.assert_close(actual, expected, rtol=0, atol=0)

    on_gpus(rank)


def strided_ones():
    """After a first collective, at which NCCL would wait for the peer."""
    dist.all_reduce(torch.ones(4, 16, 8, 8, device=GPU))
    return torch.ones(4, 16, 8, 8).to(GPU, memory_format=torch.channels_last)


def awaited_on_a_slow_stream(work, x):
    with torch.cuda.stream(torch.cuda.Stream()):
        delay(8)
        work.pop().wait()
    time.sleep(0.1)
    for _ in range(4):  # takes whatever memory the work has freed
        torch.full((64, 64), 7.0, device=GPU)
    return x


def awaited_by_two_streams(work, x):
    work[0].wait()
    with torch.cuda.stream(torch.cuda.Stream()):
        work[0].wait()
        return x.clone()


def never_awaited(work, x):
    work.clear()
    return x


def polled_and_read_on_another_stream(work, x):
    while not work[0].is_completed():
        time.sleep(0.01)
    with torch.cuda.stream(torch.cuda.Stream()):
        return x.clone()


def read_by_a_callback(work, x):
    with torch.cuda.stream(torch.cuda.Stream()):
        return work[0].get_future().then(lambda _: x.clone()).wait()


@pytest.mark.parametrize("backend", ["brigade", "nccl"])
@pytest.mark.parametrize(
    "use",
    [
        awaited_on_a_slow_stream,
        awaited_by_two_streams,
        never_awaited,
        polled_and_read_on_another_stream,
        read_by_a_callback,
    ],
)
def test_a_strided_result_arrives_however_its_work_is_used(use, backend):
    def rank():
        x = strided_ones()
        delay(2)
        result = use([dist.all_reduce(x, async_op=True)], x)
        torch.cuda.synchronize()
        return result.unique().tolist()

    assert on_gpus(rank, backend=backend) == [[2.0]] * 2


def test_a_batch_of_strided_messages_can_be_awaited_by_two_streams():
    def rank():
        sent, received = strided_ones() * 2, strided_ones()
        delay(2)
        calls = [(dist.isend, sent), (dist.irecv, received)]
        work = dist.batch_isend_irecv([dist.P2POp(*call, 1 - dist.get_rank()) for call in calls])
        result = awaited_by_two_streams(work, received)
        torch.cuda.synchronize()
        return result.unique().tolist()

    assert on_gpus(rank) == [[2.0]] * 2


def broadcast_from(x):
    return dist.broadcast(x, 0, async_op=True), x


def gather_from(x):
    whole = x.new_empty(2, *x.shape)
    return dist.all_gather_into_tensor(whole, x, async_op=True), whole


def gather_into_a_list(x):
    parts = [torch.empty_like(x) for _ in range(2)]
    return dist.all_gather(parts, x, async_op=True), parts[0]


def scatter_into(x):
    x.parts = [torch.ones(x.shape, device=GPU) for _ in range(2)] if dist.get_rank() == 0 else None
    return dist.scatter(x, x.parts, async_op=True), x


@pytest.mark.parametrize("start", [broadcast_from, gather_from, gather_into_a_list, scatter_into])
def test_the_stand_in_of_a_strided_tensor_outlives_a_wait_on_another_stream(start):
    """Rank 1 comes late, so rank 0's collective is still under way as its memory is given out."""

    def rank():
        x = strided_ones()
        start(x)[0].wait()  # NCCL connects
        delay(4 * dist.get_rank())
        work, result = start(x)
        with torch.cuda.stream(torch.cuda.Stream()):
            work.wait()
        del work
        junk = [torch.full((n, 64, 64), 7.0, device=GPU) for n in (1, 1, 1, 2, 2)]
        torch.cuda.synchronize()
        return result.unique().tolist(), torch.cat(junk).unique().tolist()

    assert on_gpus(rank) == [([1], [7])] * 2


def test_a_strided_tensor_may_be_dropped_with_its_work():
    def rank():
        x = strided_ones()
        delay(4 * dist.get_rank())
        dist.all_reduce(x, async_op=True)
        del x
        junk = [torch.full((64, 64), 7.0, device=GPU) for _ in range(4)]
        torch.cuda.synchronize()
        return torch.cat(junk).unique().tolist()

    assert on_gpus(rank) == [[7]] * 2


def test_two_ranks_of_three_may_send_before_any_collective():
    def rank():
        x = torch.full((3,), dist.get_rank() + 1.0, device=GPU)
        if dist.get_rank() < 2:
            dist.send(x, 1) if dist.get_rank() == 0 else dist.recv(x, 0)
        values = x.unique().tolist()
        dist.barrier()
        return values

    assert on_gpus(rank, 3) == [[1], [1], [3]]


def test_a_barrier_waits_for_the_gpu():
    def rank():
        for _ in range(10):
            delay()
        dist.barrier()
        assert torch.cuda.current_stream().query()

    on_gpus(rank)


@gpus.needs(3)
def test_a_rank_that_never_chose_a_gpu_has_a_context_on_its_own_alone():
    def rank():
        own = 1 + dist.get_rank()
        model = brigade.DistributedDataParallel(Net().to(own))
        train(model, 3, lambda *seed: data(*seed).to(own))
        with torch.cuda.device(own):
            for _ in range(10):
                delay()
        dist.barrier()
        assert torch.cuda.current_stream(own).query()
        del model
        gc.collect()
        return contexts()

    assert ranks.run(rank, 2) == [[1], [2]]


@gpus.needs(2)
@pytest.mark.parametrize("async_op", [False, True])
def test_a_barrier_makes_no_context_on_another_gpu(async_op):
    def rank():
        torch.ones(1, device=GPU)
        for _ in range(3):
            work = dist.barrier(async_op=async_op)
            time.sleep(0.05)  # so that the group's own thread runs it
            work and work.wait()
        return contexts()

    assert on_gpus(rank) == [[0], [1]]


@pytest.mark.parametrize("start", [brigade.init, lambda: dist.init_process_group("brigade")])
def test_a_job_on_cpus_starts_no_nccl_and_makes_no_context(start):
    def rank():
        start()
        model = brigade.DistributedDataParallel(Net(), process_group=dist.new_group())
        model(data(0)).sum().backward()
        dist.all_reduce(torch.ones(1))
        dist.barrier()
        dist.destroy_process_group()
        cards = range(torch.cuda.device_count()) if simulation.ACTIVE else ()
        return contexts(), sum(simulation.counts(gpu).communicators for gpu in cards)

    assert ranks.run_as_under_torchrun(rank) == [([], 0)] * 2


def test_importing_brigade_changes_no_variable_of_nccls():
    program = "import brigade, os; print([name for name in os.environ if 'NCCL' in name])"
    env = {name: value for name, value in os.environ.items() if "NCCL" not in name}
    assert subprocess.check_output([sys.executable, "-c", program], env=env, text=True) == "[]\n"


@gpus.needs(4)
def test_collectives_run_on_the_gpu_of_their_tensors_whatever_the_ranks_number():
    def rank():
        own = 3 - dist.get_rank()
        torch.cuda.set_device(own)
        for group in None, dist.new_group():
            dist.all_reduce(total := torch.ones(1, device=GPU), group=group)
            assert total.item() == 2
        return contexts()

    assert ranks.run(rank, 2) == [[3], [2]]


def test_init_gives_each_rank_its_own_gpu():
    program = "import brigade, torch; brigade.init(); print(f'<{torch.cuda.current_device()}>')"
    finished = ranks.launch("torchrun", 2, "--no-python", sys.executable, "-c", program)
    assert finished.returncode == 0, finished.stderr
    expected = ["0", "1" if torch.cuda.device_count() > 1 else "0"]
    assert sorted(re.findall(r"<(\d+)>", finished.stdout)) == expected


def test_a_job_can_start_again_after_an_abort(tmp_path):
    def rank():
        number = dist.get_rank()
        dist.all_reduce(torch.ones(1, device=GPU))
        torch.cuda.synchronize()
        dist.barrier()
        if number == 0:  # which its peer never joins
            dist.all_reduce(torch.ones(1, device=GPU))
        c10d._abort_process_group()
        torch.cuda.synchronize()
        dist.init_process_group("brigade", f"file://{tmp_path}/store", world_size=2, rank=number)
        dist.all_reduce(total := torch.ones(1, device=GPU))
        return total.item()

    assert on_gpus(rank) == [2, 2]


@pytest.mark.parametrize(
    ("end", "grace"), [(_backend._end_groups, 5), (lambda: c10d._abort_process_group(), 0)]
)
def test_an_exit_or_an_abort_ends_all_nccl_communicators_in_one_call(end, grace):
    def rank():
        for group in None, dist.new_group(), dist.new_group():
            dist.all_reduce(torch.ones(1, device=GPU), group=group)
        torch.cuda.synchronize()
        with (
            mock.patch.object(_C, "abort_together", wraps=_C.abort_together) as abort,
            mock.patch.object(_C.Backend, "shutdown") as destroy,  # which would wait for peers
        ):
            end()
        destroy.assert_not_called()
        return [(len(call.args[0]), call.args[1].seconds) for call in abort.call_args_list]

    assert on_gpus(rank) == [[(3, grace)]] * 2


def test_nccls_options_reach_a_wrapper_on_that_group():
    def narrow(options):  # apart from `dist`, or cloudpickle takes `config` for a module of it
        options.config.max_ctas, options.config.net_name = 4, "Socket"

    def rank():
        narrow(options := dist.ProcessGroupNCCL.Options())
        told, configure = [], _C.Group.configure_nccl
        _C.Group.configure_nccl = lambda to, *what: told.append(what) or configure(to, *what)
        brigade.DistributedDataParallel(Net(), process_group=dist.new_group(pg_options=options))
        brigade.DistributedDataParallel(Net())
        (numbers, network), of_world = told
        assert (numbers["max_ctas"], network, of_world) == (4, "Socket", ({}, ""))

    on_gpus(rank)


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize(
    "extend",
    [
        lambda by, _: c10d._add_ephemeral_timeout_for_all_pgs(by),
        lambda *to: c10d._set_pg_timeout(*to),
    ],
)
def test_torchs_timeout_calls_reach_nccl_whether_or_not_it_has_started(extend, started):
    """The collective takes longer than the group's first timeout."""

    def rank():
        group = dist.new_group(timeout=timedelta(seconds=2))
        if started:
            dist.all_reduce(torch.ones(1, device=GPU), group=group)
        torch.cuda.synchronize()
        extend(timedelta(seconds=77), group)
        delay(70)
        dist.all_reduce(total := torch.ones(1, device=GPU), group=group)
        return total.item()

    assert on_gpus(rank) == [2, 2]
