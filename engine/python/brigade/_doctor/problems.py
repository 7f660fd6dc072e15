"""What is wrong with a job's facts. Each problem ends with its cure."""

from collections.abc import Iterator

from brigade._C import describe_ranks
from brigade._doctor.facts import Facts, ranks_by


def problems(facts: list[Facts]) -> list[str]:
    affected: dict[str, list[int]] = {}  # so that a problem of many ranks is told once
    for ranks in ranks_by(lambda own: own.machine, facts).values():
        neighbours = [facts[rank] for rank in ranks]
        for rank, own in zip(ranks, neighbours, strict=True):
            for problem in (
                *_of_software(own, facts[0]),
                *_of_cores(own, neighbours),
                *_of_gpus(own, neighbours),
                *_of_memory(own, neighbours),
            ):
                affected.setdefault(problem, []).append(rank)
    return [f"{describe_ranks(sorted(ranks))}: {problem}" for problem, ranks in affected.items()]


def _of_software(own: Facts, first: Facts) -> Iterator[str]:
    if own.versions != first.versions:
        yield (
            f"{own.versions} is installed, but rank 0 has {first.versions}. Install the same "
            "versions on every host."
        )
    if own.loses_ucx:
        yield (
            "UCX was built without threads, so Open MPI leaves it unused, and may fall back from "
            "InfiniBand to TCP. Set BRIGADE_MPI_THREADS=serialized, unless the script calls MPI "
            "too."
        )
    if own.instruction_set == "scalar":
        yield (
            "the CPU offers neither AVX2 nor NEON, so the kernels are several times slower. In a "
            "virtual machine, pass the host's CPU model through."
        )


def _of_cores(own: Facts, neighbours: list[Facts]) -> Iterator[str]:
    """Ranks whose masks overlap divide those cores."""
    share = len(own.cores) / sum(not own.cores.isdisjoint(other.cores) for other in neighbours)
    fair = own.machine_cores // len(neighbours)
    # A rank on two hardware threads of one core looks no better off than a rank on one.
    if share < min(fair, own.threads) or (share <= 2 and share * 2 <= fair):
        yield (
            f"binding leaves a rank {share:g} of the {fair} cores that it could have. Start mpirun "
            f"with --bind-to none, or srun with --cpus-per-task {fair}."
        )
    elif fair == 0:
        yield (
            f"{len(neighbours)} ranks share {own.machine_cores} cores, so they wait for each "
            f"other's turns. Start at most {own.machine_cores} on this host."
        )
    elif own.threads > share:
        yield (
            f"torch computes on {own.threads} threads, but a rank has cores for {share:g}. Set "
            f"OMP_NUM_THREADS={max(int(share), 1)}."
        )


def _of_gpus(own: Facts, neighbours: list[Facts]) -> Iterator[str]:
    if own.has_driver and not own.gpus:
        yield (
            "there is an NVIDIA driver, but torch sees no GPU. Check CUDA_VISIBLE_DEVICES, and "
            "install a torch for a CUDA that the driver supports."
        )
    if own.gpus and not own.cuda:
        yield (
            "there is a GPU, but brigade was built without CUDA. Set CUDA_HOME to a CUDA Toolkit, "
            "and build brigade again."
        )
    if own.gpus and own.launches_block:
        yield "CUDA_LAUNCH_BLOCKING is 1, so averaging does not overlap with backward. Unset it."
    if own.gpu and sum(other.gpu == own.gpu for other in neighbours) > 1:
        yield "several ranks have one GPU, which NCCL refuses. Start one rank for each GPU."


def _of_memory(own: Facts, neighbours: list[Facts]) -> Iterator[str]:
    if own.enclosure != neighbours[0].enclosure:
        yield (
            "the user or network namespace is not that of the machine's first rank, so they cannot "
            "share memory. Run a host's ranks as one user, in one container."
        )
