"""Runs the CPU tests of torch's distributed_test on each backend, and compares the outcomes.

With --wrapper it compares the wrappers instead, on the tests of DDP.
"""

import argparse
import collections
import concurrent.futures
import importlib
import multiprocessing
import os
import re
import sys
import unittest
from typing import Any

# These stay locked. torch's Python refuses monitored_barrier on other backends, the next builds no
# model for them, and the last is skipped for a second reason.
LOCKED = "monitored_barrier|accumulate_gradients_no_sync|barrier_timeout_global"

OF_THE_WRAPPER = (
    "(?i)ddp|DistributedDataParallel|accumulate_grad|grad_div|unused_param|static_graph|sync_bn"
    "|_hook|localSGD|stateless|verify_model|different_graph|undefined_grad|get_data_parallel"
)

HANG_ON_CPUS = {"test_ddp_uneven_inputs"}  # with either wrapper

# Why some tests must fail with brigade's wrapper, and which.
DIFFERENCES = {
    "It expects an error for a script that brigade trains.": (
        "nested_unused_params|rebuild_buckets_exception|invalid_static_graph|static_graph_api"
    ),
    "It reads the state of torch's own reducer, logger or profiler ranges.": (
        "control_flow|actually_static|different_graph|logging_data|hook_logging|error_logged"
        "|profiling"
    ),
    "It uses what brigade refuses.": "buffer_via_hook|buffer_hook",
}

Outcomes = dict[str, str]  # by test: "passed", "skipped" or "failed"
Results = dict[str, Outcomes]


def load_cases(backend: str, wrapper: str | None, ranks: int) -> Any:
    """The suite's test class. Importing it fixes the backend and the wrapper for this process."""
    os.environ.update(BACKEND=backend, WORLD_SIZE=str(ranks), OMP_NUM_THREADS="1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # CUDA does not survive a fork
    import torch._dynamo  # noqa: F401  (once, and not in every rank that makes an optimizer)
    from torch.testing._internal import common_distributed

    import brigade

    if wrapper == "brigade":
        brigade.patch()
    if wrapper is not None:
        importlib.import_module("cpu_for_gpu").install()
    for feature in ["plugin", "ddp", "subgroup", "gpu", "cuda"]:
        common_distributed.DistTestCases.backend_feature[feature].add("brigade")
    from torch.testing._internal.distributed import distributed_test as suite

    class Cases(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        def setUp(self) -> None:
            super().setUp()
            # The suite's own way starts a fresh interpreter, and so imports torch, for each rank.
            self._start_processes(multiprocessing.get_context("fork").Process)

    if backend == "brigade":
        unlock(Cases)
    return Cases


def unlock(cases: Any) -> None:
    """Lets the tests run that are skipped only because they ask for Gloo or MPI by name."""
    for name in unittest.defaultTestLoader.getTestCaseNames(cases):
        test = getattr(cases, name)
        reason = getattr(test, "__unittest_skip_why__", "")
        if re.search("gloo|only mpi", reason, re.IGNORECASE) and not re.search(LOCKED, name):
            test.__unittest_skip__ = False


def run_test(cases: Any, name: str, ranks: int) -> unittest.TestResult:
    os.environ["WORLD_SIZE"] = str(ranks)
    result = unittest.TestResult()
    cases(name).run(result)
    return result


def run_suite(
    backend: str, wrapper: str | None, ranks: int, patterns: list[str], skip: set[str]
) -> Outcomes:
    cases = load_cases(backend, wrapper, ranks)
    outcomes = {}
    for name in unittest.defaultTestLoader.getTestCaseNames(cases):
        if not all(re.search(pattern, name) for pattern in patterns):
            continue
        if name in skip:
            outcomes[name] = "skipped"
            continue
        result = run_test(cases, name, ranks)
        if any("small world size" in reason for _, reason in result.skipped):
            result = run_test(cases, name, 8)
        troubles = [text for _, text in result.errors + result.failures]
        outcomes[name] = "failed" if troubles else "skipped" if result.skipped else "passed"
        reasons = [reason for _, reason in result.skipped]
        print(backend, wrapper or "", name, outcomes[name], *reasons, *troubles, flush=True)
    return outcomes


def run_apart(*arguments: Any) -> Outcomes:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(run_suite, *arguments).result()


def reason_to_fail(name: str) -> str | None:
    return next((why for why, names in DIFFERENCES.items() if re.search(names, name)), None)


def compare_backends(backends: list[str], ranks: int, pattern: str) -> tuple[Results, list[str]]:
    """The outcomes, and the tests that failed on brigade."""
    results = {backend: run_apart(backend, None, ranks, [pattern], set()) for backend in backends}
    return results, [name for name, end in results.get("brigade", {}).items() if end == "failed"]


def compare_wrappers(backends: list[str], ranks: int, pattern: str) -> tuple[Results, list[str]]:
    """The outcomes, and the tests whose outcome with brigade's wrapper is not the expected one."""
    results, unexpected, patterns = {}, [], [pattern, OF_THE_WRAPPER]
    for backend in backends:
        theirs = run_apart(backend, "torch", ranks, patterns, HANG_ON_CPUS)
        need_gpus = {name for name, outcome in theirs.items() if outcome == "failed"} | HANG_ON_CPUS
        ours = run_apart(backend, "brigade", ranks, patterns, need_gpus)
        results[f"brigade's wrapper on {backend}"] = ours
        results[f"torch's wrapper on {backend}"] = {
            name: "skipped" if name in need_gpus else end for name, end in theirs.items()
        }
        unexpected += [
            name
            for name, outcome in ours.items()
            if outcome != "skipped" and (outcome == "failed") != bool(reason_to_fail(name))
        ]
    return results, unexpected


def summarise(results: Results) -> None:
    for run, outcomes in results.items():
        counts = collections.Counter(outcomes.values())
        print(f"{run}:", *(f"{counts[kind]} {kind}" for kind in ["passed", "skipped", "failed"]))
    for name in next(iter(results.values())):
        ends = {run: outcomes[name] for run, outcomes in results.items()}
        if len(set(ends.values())) > 1:
            print(f"  {name}:", ", ".join(f"{run} {end}" for run, end in ends.items()))
            if "failed" in ends.values() and (reason := reason_to_fail(name)):
                print(f"    {reason}")


def main() -> int:
    parser = argparse.ArgumentParser("scripts/torch-suite", description=__doc__)
    parser.add_argument("--backend", action="append", choices=["brigade", "gloo"])
    parser.add_argument("--wrapper", action="store_true", help="compare the wrappers, on Gloo")
    parser.add_argument("--ranks", type=int, default=4, help="some tests take 8 regardless")
    parser.add_argument("-k", default="", metavar="REGEX", help="only the tests that match")
    options = parser.parse_args()

    backends = options.backend or (["gloo"] if options.wrapper else ["brigade", "gloo"])
    compare = compare_wrappers if options.wrapper else compare_backends
    results, unexpected = compare(backends, options.ranks, options.k)
    summarise(results)
    for name in unexpected:
        print("unexpected:", name)
    return 1 if unexpected or not any(results.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
