"""What each call of the backend computes, against the same sums in one process.

Each runs on one host, with a host for each rank, and on two hosts of unequal size.
"""

import functools
import math

import pytest
import torch
import torch.distributed as dist
from support import ranks
from torch.distributed import ReduceOp

import brigade

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
FLOAT8S = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
INTEGERS = [torch.int8, torch.int16, torch.int32, torch.int64]
INTEGERS += [torch.uint8, torch.uint16, torch.uint32, torch.uint64]
FOLDS = {
    ReduceOp.SUM: torch.add,
    ReduceOp.AVG: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
}
BITWISE = {
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}


@pytest.fixture(params=ranks.PATHS)
def run(request):
    return functools.partial(ranks.run, env=ranks.PATHS[request.param])


def values(rank, shape, dtype=torch.float32):
    """Whole numbers, so that float sums are exact in any order."""
    generator = torch.Generator().manual_seed(rank)
    low, high = (-4, 5) if dtype.is_floating_point or dtype.is_complex else (-100, 100)
    if dtype == torch.bool:
        low, high = 0, 2
    elif not dtype.is_signed:
        low, high = 0, 200
    result = torch.randint(low, high, shape, generator=generator).to(dtype)
    return result * (1 + 2j) if dtype.is_complex else result


def everyones(shape, dtype=torch.float32):
    return [values(rank, shape, dtype) for rank in range(dist.get_world_size())]


def combined(tensors, op):
    dtype = tensors[0].dtype
    wide = torch.float64 if dtype.is_floating_point else torch.int64
    result = functools.reduce((FOLDS | BITWISE)[op], [tensor.to(wide) for tensor in tensors])
    if op == ReduceOp.AVG:
        result = result.div(len(tensors), rounding_mode=None if wide.is_floating_point else "trunc")
    return result.to(dtype)


def assert_equal(actual, expected, context=None):
    if isinstance(actual, list):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_equal(*pair, context)
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), context
    assert actual.tolist() == expected.tolist(), context


def strided(tensor):
    """The same values as every other column of a matrix that is otherwise 77."""
    matrix = torch.full((*tensor.shape, 2), 77, dtype=tensor.dtype)
    matrix[..., 1] = tensor
    return matrix[..., 1]


@pytest.mark.parametrize("size", [1, 3])
def test_every_operator_on_every_type(run, size):
    def work():
        cases = [(dtype, op) for dtype in FLOATS + FLOAT8S + INTEGERS for op in FOLDS]
        cases += [(dtype, op) for dtype in INTEGERS for op in BITWISE]
        cases += [(torch.bool, op) for op in FOLDS | BITWISE if op != ReduceOp.AVG]
        for dtype, op in cases:
            inputs = everyones((1029,), dtype)
            tensor = inputs[dist.get_rank()].clone()
            dist.all_reduce(tensor, op)
            assert_equal(tensor, combined(inputs, op), (dtype, op))

    run(work, size)


@pytest.mark.parametrize("size", [2, 4, 8])
def test_lengths_around_every_boundary(run, size):
    def work():
        rank = dist.get_rank()
        for length in [0, 1, size - 1, 17, 32768, 32769, 300_001]:
            inputs = everyones((size, length))
            total = inputs[rank].clone()
            dist.all_reduce(total)
            assert torch.equal(total, sum(inputs))

            part = torch.empty(length)
            dist.reduce_scatter(part, list(inputs[rank]), ReduceOp.MAX)
            assert torch.equal(part, torch.stack(inputs).amax(0)[rank])

            parts = list(torch.empty(size, length))
            dist.all_gather(parts, inputs[rank][0])
            assert torch.equal(torch.stack(parts), torch.stack(inputs)[:, 0])

            dist.broadcast(total.copy_(inputs[rank]), size - 1)
            assert torch.equal(total, inputs[-1])

    run(work, size)


def test_narrow_floats_are_added_in_fp32_and_nan_wins(run):
    def work():
        rank = dist.get_rank()

        def reduced(value, dtype, op):
            tensor = torch.full((5,), value, dtype=dtype)
            dist.all_reduce(tensor, op)
            return tensor[0].item()

        assert reduced(40000, torch.float16, ReduceOp.AVG) == 40000
        assert reduced(2**-24, torch.float16, ReduceOp.AVG) == 2**-24
        assert reduced([256, 1, 1, 0][rank], torch.bfloat16, ReduceOp.AVG) == 64.5
        assert reduced(2**63 - 1, torch.int64, ReduceOp.AVG) == 2**63 - 1
        for source in range(4):
            for op in [ReduceOp.MIN, ReduceOp.MAX]:
                assert math.isnan(reduced(math.nan if rank == source else 1, torch.float32, op))

    run(work, 4)


def test_premul_sum_takes_each_ranks_own_factor(run):
    def work():
        rank = dist.get_rank()
        inputs = everyones((2, 5))
        expected = inputs[0] * 0.5 + inputs[1] * 2
        op = dist._make_nccl_premul_sum([0.5, torch.tensor(2.0)][rank])

        part, source = torch.empty(5), inputs[rank].clone()
        dist.reduce_scatter(part, list(source), op)
        assert_equal(part, expected[rank])
        dist.reduce(source, 1, op)
        assert_equal(source, [inputs[0], expected][rank])
        dist.all_reduce(source.copy_(inputs[rank]), op)
        assert_equal(source, expected)

    run(work, 2)


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("layout", [torch.clone, strided])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_every_call_on_dense_and_strided_tensors(run, layout, async_op):
    def work(dtype):
        rank, size = dist.get_rank(), dist.get_world_size()
        inputs = everyones((size, 4), dtype)
        total, made = sum(inputs), []

        def tensor(source):
            made.append(layout(source))
            return made[-1]

        def blank(*shape):
            return tensor(torch.zeros(shape, dtype=dtype))

        def call(function, *args):
            if (work := function(*args, async_op=async_op)) is not None:
                work.wait()

        call(dist.all_reduce, result := tensor(inputs[rank]))
        assert_equal(result, total)
        call(dist.reduce, result := tensor(inputs[rank]), 1)
        assert_equal(result, total if rank == 1 else inputs[rank])
        call(dist.broadcast, result := tensor(inputs[rank]), 2)
        assert_equal(result, inputs[2])
        call(dist.all_gather, result := [blank(size, 4) for _ in inputs], tensor(inputs[rank]))
        assert_equal(result, inputs)
        call(dist.all_gather_into_tensor, result := blank(size * size, 4), tensor(inputs[rank]))
        assert_equal(result, torch.cat(inputs))
        call(dist.reduce_scatter, result := blank(4), [tensor(row) for row in inputs[rank]])
        assert_equal(result, total[rank])
        call(dist.reduce_scatter_tensor, result := blank(1, 4), tensor(inputs[rank]))
        assert_equal(result[0], total[rank])

        result = [blank(size, 4) for _ in inputs] if rank == 1 else []
        call(dist.gather, tensor(inputs[rank]), result or None, 1)
        assert_equal(result, inputs if rank == 1 else [])
        call(dist.scatter, result := blank(size, 4), [*map(tensor, inputs)] * (rank == 2), 2)
        assert_equal(result, inputs[rank])
        call(dist.all_to_all_single, result := blank(size, 4), tensor(inputs[rank]))
        assert_equal(result, torch.stack(inputs)[:, rank])
        call(dist.all_to_all, result := [blank(4) for _ in inputs], [*map(tensor, inputs[rank])])
        assert_equal(result, [theirs[rank] for theirs in inputs])

        sending = dist.isend(tensor(inputs[rank]), (rank + 1) % size)
        dist.recv(result := blank(size, 4), (rank - 1) % size)
        sending.wait()
        assert_equal(result, inputs[rank - 1])

        if layout is strided:
            assert all((view._base[..., 0] == 77).all() for view in made)

    run(lambda: [work(dtype) for dtype in [torch.float32, torch.int16, torch.complex64]], 3)


def test_ranks_may_lay_one_tensor_out_differently(run):
    def work():
        inputs = everyones((2, 3, 4, 5))
        layout = [torch.contiguous_format, torch.channels_last][dist.get_rank()]
        tensor = inputs[dist.get_rank()].clone(memory_format=layout)
        dist.all_reduce(tensor)
        assert tensor.is_contiguous(memory_format=layout)
        assert_equal(tensor, sum(inputs))

        lazy = values(dist.get_rank(), (3,), torch.complex64).conj()
        dist.group.WORLD._get_backend(torch.device("cpu")).allreduce([lazy]).wait()
        assert_equal(lazy.resolve_conj(), sum(everyones((3,), torch.complex64)).conj_physical())

        # The source of a broadcast is only read.
        tensor = torch.tensor(7.0).expand(3) if dist.get_rank() == 0 else torch.zeros(3)
        dist.broadcast(tensor, 0)
        assert tensor.tolist() == [7, 7, 7]

    run(work, 2)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_shares_may_be_uneven_or_in_place(run):
    def work():
        rank = dist.get_rank()
        parts = [torch.empty(2 * peer) for peer in range(3)]
        dist.all_gather(parts, torch.full((2 * rank,), float(rank)))
        assert [part.tolist() for part in parts] == [[], [1, 1], [2, 2, 2, 2]]

        dist.reduce_scatter(part := torch.empty(2 * rank), parts)
        assert part.tolist() == [3 * rank] * 2 * rank
        assert parts[rank].tolist() == [rank] * 2 * rank

        received = torch.empty(3 * rank, 2)
        dist.all_to_all_single(received, torch.full((3, 2), float(rank)), [rank] * 3, [0, 1, 2])
        assert received[:, 0].tolist() == sorted([0, 1, 2] * rank)

        inputs = everyones((3, 70_000))
        whole = inputs[rank].clone()
        dist.reduce_scatter_tensor(whole[rank], whole.view(-1))
        dist.all_gather_into_tensor(whole.view(-1), whole[rank])
        assert torch.equal(whole, sum(inputs))
        dist.all_to_all_single(whole.copy_(inputs[rank]), whole)
        assert torch.equal(whole, torch.stack(inputs)[:, rank])

    run(work, 3)


@pytest.mark.parametrize("count", [5, 600_000])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_an_input_may_be_another_ranks_part_of_the_output(run, count):
    def work():
        rank, rows = dist.get_rank(), everyones((count,))
        whole = rows[rank].repeat(3)
        dist.all_gather_into_tensor(whole, whole[:count])
        assert torch.equal(whole, torch.cat(rows))
        whole = values(rank, (3 * count,))
        dist.reduce_scatter_tensor(part := whole[count // 2 :][:count], whole)
        assert torch.equal(part, sum(everyones((3 * count,))).view(3, -1)[rank])

    run(work, 3)


@pytest.mark.parametrize("device", [None, torch.device("cpu")])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_coalesced_forms(run, device):
    def work():
        rank = dist.get_rank()
        inputs = [everyones((2, 3)), everyones((2, 5), torch.int64)]
        mine = [strided(each[rank]) for each in inputs]

        lists = [[torch.zeros_like(each[0]) for each in inputs[:1]] for _ in range(2)]
        dist.all_gather_coalesced(lists, mine[:1])
        assert_equal([each[0] for each in lists], inputs[0])

        wholes = [torch.zeros_like(torch.cat(each)) for each in inputs]
        parts = [torch.zeros_like(each[0][0]) for each in inputs]
        with dist._coalescing_manager(device=device):
            for whole, tensor in zip(wholes, mine, strict=True):
                dist.all_gather_into_tensor(whole, tensor)
        with dist._coalescing_manager(device=device, async_ops=True) as manager:
            for part, tensor in zip(parts, mine, strict=True):
                dist.reduce_scatter_tensor(part, tensor)
        manager.wait()
        with dist._coalescing_manager(device=device):
            for tensor in mine:
                dist.all_reduce(tensor)
        assert_equal(wholes, [torch.cat(each) for each in inputs])
        assert_equal(parts, [sum(each)[rank] for each in inputs])
        assert_equal(mine, [sum(each) for each in inputs])

    run(work, 2)


def test_objects(run):
    def work():
        rank = dist.get_rank()
        expected = [{"rank": peer, "text": "x" * 1000 * peer} for peer in range(3)]
        dist.all_gather_object(gathered := [None] * 3, expected[rank])
        assert gathered == expected
        dist.broadcast_object_list(shared := [expected[rank], rank], src=2)
        assert shared == [expected[2], 2]
        dist.gather_object(expected[rank], gathered := [None] * 3 if rank == 1 else None, dst=1)
        assert gathered == (expected if rank == 1 else None)
        dist.scatter_object_list(mine := [None], expected if rank == 0 else None, src=0)
        assert mine == [expected[rank]]
        if rank == 0:
            dist.send_object_list(expected, dst=2)
        elif rank == 2:
            dist.recv_object_list(received := [None] * 3, src=0)
            assert received == expected

    run(work, 3)


def test_sparse_tensors_stay_sparse(run):
    def work():
        inputs = [torch.eye(4) * (torch.arange(4) <= rank) for rank in range(2)]
        for op, divisor in [(ReduceOp.SUM, 1), (ReduceOp.AVG, 2)]:
            tensor = inputs[dist.get_rank()].to_sparse(1)
            dist.all_reduce(tensor, op)
            assert tensor.is_sparse
            assert_equal(tensor.to_dense(), sum(inputs) / divisor)

    run(work, 2)


def test_point_to_point_needs_only_its_two_ranks():
    def work():
        rank = dist.get_rank()
        if rank == 0:
            tensor = torch.zeros(1)
            assert dist.recv(tensor, tag=5) == 3
            receiving = dist.irecv(tensor, 3, tag=4)
            assert tensor.item() in (4, 5)
            assert receiving.wait() and receiving.wait() and receiving.is_completed()
            assert tensor.item() == 4
        elif rank == 3:
            for sending in [dist.isend(torch.tensor([float(tag)]), 0, tag=tag) for tag in (4, 5)]:
                sending.wait()

        received = strided(torch.zeros(3))
        batch = [
            dist.P2POp(dist.irecv, received, (rank - 1) % 4),
            dist.P2POp(dist.isend, torch.full((3,), float(rank)), (rank + 1) % 4),
        ]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        assert received.tolist() == [(rank - 1) % 4] * 3

    ranks.run(work, 4)


def test_inference_tensors_and_parameters_are_written(run):
    def work():
        inputs = everyones((4,))
        for layout in [torch.clone, strided]:
            with torch.inference_mode():
                tensor, gathered = layout(inputs[dist.get_rank()]), layout(torch.zeros(2, 4))
                dist.all_to_all(list(gathered), [tensor, tensor], async_op=True).wait()
                dist.all_reduce(tensor, ReduceOp.AVG, async_op=True).get_future().wait()
            assert_equal(gathered, torch.stack(inputs))
            assert_equal(tensor, sum(inputs) / 2)
            dist.all_gather(list(gathered), tensor)
            assert_equal(gathered[1], tensor)

            parameter = torch.nn.Parameter(layout(inputs[dist.get_rank()]))
            version = parameter._version
            dist.broadcast(parameter, 1)
            assert_equal(parameter, inputs[1])
            assert parameter._version == version

    run(work, 2)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_bad_arguments_are_refused_and_the_group_goes_on():
    def work():
        four, world = torch.zeros(4), dist.group.WORLD
        cases = {
            "band is not defined for float32": lambda: dist.all_reduce(four, ReduceOp.BAND),
            "avg is not defined for bool": lambda: dist.all_reduce(four.bool(), ReduceOp.AVG),
            "PREMUL_SUM is not defined for int64": lambda: dist.all_reduce(
                four.long(), dist._make_nccl_premul_sum(2.0), async_op=True
            ),
            "elements share memory": lambda: dist.all_reduce(four.expand(2, 4)),
            "one tensor or list from each process, not 2": lambda: world.allreduce([four, four]),
            "list of 2 tensors, but was given 3": lambda: dist.all_gather([four] * 3, four),
            "8 elements .* given one of 4": lambda: dist.all_gather_into_tensor(four, four),
            "one type": lambda: dist.reduce_scatter_tensor(four, torch.zeros(8).double()),
            "rank 2, but the group's ranks are 0 to 1": lambda: world.broadcast(four, 2),
            r"4 rows among 2 ranks as \[3, 2\]": lambda: dist.all_to_all_single(
                four, four, [2, 2], [3, 2]
            ),
            "SUM and AVG": lambda: dist.all_reduce(four.to_sparse(), ReduceOp.MAX),
            "another rank": lambda: world.send([four], dist.get_rank(), 0),
            "negative tag": lambda: dist.isend(four, 1 - dist.get_rank(), tag=-1),
            "pg_options": lambda: dist.new_group(pg_options="fast"),
        }
        for message, call in cases.items():
            with pytest.raises(brigade.UsageError, match=message):
                call()
        dist.all_reduce(tensor := torch.ones(1))
        return tensor.item()

    assert ranks.run(work, 2) == [2, 2]
