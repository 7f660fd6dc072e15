"""Check the installation and the job's layout, and say how to cure what is wrong.

Run it alone, or under the launcher and options that you train with. It times the links between
hosts, ends with a short verified allreduce, and exits with status 1 if it found a problem.
"""

import argparse
import math
from datetime import timedelta

import torch.distributed as dist

import brigade
from brigade import _C
from brigade._doctor.facts import Facts, describe, describe_network, hosts_of
from brigade._doctor.links import Link, measure_links, slow_links
from brigade._doctor.problems import problems
from brigade._doctor.trial import Trial, run_trials

EXAMPLE = """
mpirun -np 8 --bind-to none brigade doctor
torchrun --nproc-per-node 8 -m brigade doctor
brigade doctor
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--timeout", type=float, default=60, metavar="SECONDS", help="for a peer (default: 60)"
    )


def run(arguments: argparse.Namespace) -> int:
    if not (math.isfinite(arguments.timeout) and 0.001 <= arguments.timeout <= 1e9):
        raise _C.UsageError(f"--timeout must be from 0.001 to 1e9, not {arguments.timeout:g}.")
    brigade.init(timedelta(seconds=arguments.timeout))
    # What is known goes out first, since the trials may be what hangs.
    facts = _gathered(Facts.here())
    _say(describe(facts))
    hosts = hosts_of(facts)
    links: list[Link] = [link for own in _gathered(measure_links(hosts)) for link in own]
    if links:
        _say(describe_network(facts, links))
    trials: list[list[Trial]] = _gathered(run_trials(facts))
    _say("\n".join(trial.describe() for trial in trials[0]))
    failures = {trial.problem for own in trials for trial in own if trial.problem}
    names = [facts[ranks[0]].machine[0] for ranks in hosts]
    found = [*problems(facts), *slow_links(names, links), *sorted(failures)]
    _say("".join(f"\nproblem: {one}" for one in found) or "\nNo problem found.")
    dist.barrier()  # a launcher ends the job when the first rank fails
    dist.destroy_process_group()
    return 1 if found else 0


def _gathered(mine: object) -> list:
    everyone = [mine] * dist.get_world_size()
    dist.all_gather_object(everyone, mine)
    return everyone


def _say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)
