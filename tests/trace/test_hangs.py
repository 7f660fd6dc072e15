"""Ranks that die, freeze, stall or disagree: each survivor ends in time and names the right one."""

import contextlib
import gc
import os
import re
import select
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support import ranks
from torch import nn

import brigade
from brigade import _cli

pytestmark = pytest.mark.alone

TIMEOUT = 4
LIMIT = 600  # a timeout that no test lives to see


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def wait_for_files(*paths):
    eventually(lambda: all(path.exists() for path in paths))


def wait_for_exit(pid):
    try:
        process = os.pidfd_open(pid)
    except ProcessLookupError:
        return
    assert select.select([process], [], [], 60)[0]
    os.close(process)


def train(trouble, victim, folder):
    """Three ranks, of which one gets into trouble in step 3. Survivors return error and delay."""
    rank, pids = dist.get_rank(), [None] * 3
    dist.all_gather_object(pids, os.getpid())
    layers = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3)))
    model = brigade.DistributedDataParallel(layers, bucket_tensors=1)
    survivors = [folder / f"ended-{other}" for other in range(3) if other != victim]
    step = 0

    def strike(*_):
        if step < 3:
            return
        if trouble in ("killed", "stopped"):
            os.kill(os.getpid(), signal.SIGKILL if trouble == "killed" else signal.SIGSTOP)
        if trouble == "raises":
            raise ValueError("a bug in the model")
        wait_for_files(*survivors)
        os._exit(0)

    if rank == victim and trouble != "outside":
        layers[1].weight.register_hook(strike)
    for step in (1, 2, 3):
        if rank == victim and trouble == "outside":
            strike()
        model.zero_grad()
        start = time.monotonic()
        try:
            model(torch.ones(1, 4)).sum().backward()
        except brigade.Error as error:
            delay = time.monotonic() - start
            assert step == 3
            (folder / f"ended-{rank}").touch()
            wait_for_files(*survivors)
            if trouble == "stopped" and folder / f"ended-{rank}" == survivors[0]:
                os.kill(pids[victim], signal.SIGKILL)
            return error, delay
    raise AssertionError("a step without the victim was taken for good")


def chain(folder):
    first = dist.new_group([0, 1], timeout=timedelta(seconds=TIMEOUT))
    second = dist.new_group([1, 2], timeout=timedelta(seconds=LIMIT))
    if dist.get_rank() == 2:
        wait_for_files(folder / "ended")
    if dist.get_rank() > 0:
        return dist.all_reduce(torch.ones(2), group=second)
    try:
        dist.all_reduce(torch.ones(2), group=first)
    finally:
        (folder / "ended").touch()


def deadlock(_):
    groups = [dist.new_group(timeout=timedelta(seconds=TIMEOUT)) for _ in range(2)]
    dist.barrier(groups[dist.get_rank()])


def unanswered_receive(folder):
    for _ in range(2):  # a receive from any rank counts in the pair's sequence too
        dist.send(torch.ones(3), 0) if dist.get_rank() == 1 else dist.recv(torch.ones(3))
    if dist.get_rank() == 1:
        return wait_for_files(folder / "ended")
    try:
        dist.recv(torch.ones(3), 1)
    finally:
        (folder / "ended").touch()


def never_wraps(folder):
    if dist.get_rank() == 1:
        return wait_for_files(folder / "ended")
    try:
        brigade.DistributedDataParallel(nn.Linear(2, 2))
    finally:
        (folder / "ended").touch()


def long_checkpoint(_):
    """For longer than the timeout nothing is pending, though two handles are not waited for."""
    other = 1 - dist.get_rank()
    total = torch.ones(1)
    works = [dist.isend(torch.ones(1), other), dist.all_reduce(total, async_op=True)]
    dist.recv(torch.ones(1), other)
    time.sleep(TIMEOUT + 1)
    for work in works:
        work.wait()
    return total.item()


def suspended_job(_):
    """Both ranks are stopped for longer than the timeout, one of them in a wait."""
    dist.barrier()
    rank = os.getpid()
    if os.fork() == 0:
        time.sleep(0.3)
        os.kill(rank, signal.SIGSTOP)
        time.sleep(TIMEOUT + 1)
        os.kill(rank, signal.SIGCONT)
        os._exit(0)
    if dist.get_rank() == 1:
        os.wait()
        time.sleep(0.3)
    dist.barrier()
    return "healthy"


def stalled(trouble, victim):
    return lambda folder: train(trouble, victim, folder)


JOBS = {
    "inside": (stalled("inside", 2), 3, {}),
    "outside": (stalled("outside", 1), 3, {}),
    "stopped": (stalled("stopped", 0), 3, {}),
    "inside, on gloo": (stalled("inside", 0), 3, {"BRIGADE_TRANSPORT": "gloo"}),
    "chain": (chain, 3, {}),
    "deadlock": (deadlock, 2, {}),
    "receive": (unanswered_receive, 2, {}),
    "never wraps": (never_wraps, 2, {}),
    "checkpoint": (long_checkpoint, 2, {}),
    "suspended": (suspended_job, 2, {}),
    "suspended, on gloo": (suspended_job, 2, {"BRIGADE_TRANSPORT": "gloo"}),
}


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    """The jobs that sit out a timeout, which they can do side by side: outcomes and folders."""
    started = {}
    with ThreadPoolExecutor(len(JOBS)) as pool:
        for name, (work, size, env) in JOBS.items():
            folder = tmp_path_factory.mktemp("job")
            env = {
                **env,
                "BRIGADE_TRACE_DIR": f"{folder}/trace",
                "BRIGADE_LOG_FILE": f"{folder}/log",
            }

            def announced(work=work, folder=folder):
                (folder / "started").touch()
                return work(folder)

            timeout = LIMIT if name in ("chain", "deadlock") else TIMEOUT
            job = pool.submit(ranks.outcomes, announced, size, env=env, timeout=timeout)
            started[name] = job, folder
            wait_for_files(folder / "started")
    return {name: (job.result(), folder) for name, (job, folder) in started.items()}


@pytest.mark.parametrize(
    ("name", "victim", "words"),
    [
        ("inside", 2, r"alive, in backward of step 3\. Its bucket 1 still lacks 1\.weight\."),
        (
            "inside, on gloo",
            0,
            r"alive, in backward of step 3\. Its bucket 1 still lacks 1\.weight",
        ),
        ("outside", 1, r"alive, outside backward, after step 2\."),
        ("stopped", 0, "frozen"),
    ],
)
def test_a_stall_is_explained_in_one_warning_in_each_error_and_in_the_dumps(
    slow, name, victim, words, capsys
):
    outcomes, folder = slow[name]
    verdict = (
        rf"has waited [\d.]+ s for rank {victim}\.\nrank {victim} \(host .*, pid \d+\) is {words}"
    )
    for error, delay in outcomes[:victim] + outcomes[victim + 1 :]:
        assert isinstance(error, brigade.TimeoutError | brigade.PeerError)
        assert re.search(verdict, str(error))
        assert TIMEOUT / 2 < delay < TIMEOUT + 20
    assert len(re.findall(verdict, (folder / "log").read_text())) == 1

    assert _cli.main(["trace", str(folder / "trace")]) == 0
    report = capsys.readouterr().out
    assert f"s for rank {victim}.\n" in report
    assert ("in strike" in report) == (name != "stopped")


def test_a_chain_of_waits_is_followed_across_groups(slow):
    (error, *rest), _ = slow["chain"]
    assert rest == [None, None]
    assert re.search(r"rank 1 \(.*\) is busy in allreduce #0 of group", str(error))
    assert str(error).count("These waits lead back to rank 2.") == 1


def test_groups_entered_in_different_orders_are_a_deadlock(slow):
    for error in slow["deadlock"][0]:
        assert "a deadlock of ranks 0-1" in str(error)


def test_a_receive_names_the_rank_that_does_not_send(slow):
    error = slow["receive"][0][0]
    assert isinstance(error, brigade.TimeoutError)
    assert re.search(
        r'recv #2 of group "world" \(ranks 0-1\) has waited [\d.]+ s for rank 1', str(error)
    )


def test_a_rank_that_never_wraps_its_model_is_named(slow):
    outcomes, folder = slow["never wraps"]
    assert "rank 1 did not arrive" in str(outcomes[0])
    assert re.search(r"s for rank 1\.\nrank 1 \(.*\) is alive", (folder / "log").read_text())


def test_a_healthy_job_is_left_alone(slow):
    outcomes, folder = slow["checkpoint"]
    assert (outcomes, (folder / "log").read_text()) == ([2, 2], "")
    assert slow["suspended"][0] == slow["suspended, on gloo"][0] == ["healthy"] * 2


@pytest.mark.parametrize(("victim", "transport"), [(0, "shm"), (2, "shm"), (0, "gloo")])
def test_a_death_is_noticed_without_a_timeout(victim, transport, tmp_path):
    env = {"BRIGADE_TRANSPORT": transport}
    outcomes = ranks.outcomes(train, 3, "killed", victim, tmp_path, timeout=LIMIT, env=env)
    assert outcomes.pop(victim) == ranks.Died(-signal.SIGKILL)
    for error, _ in outcomes:
        assert isinstance(error, brigade.PeerError)
        assert re.search(rf"rank {victim} \(host .*, pid \d+\) has died", str(error))


@pytest.mark.parametrize("victim", [0, 2])
def test_a_death_is_named_when_no_neighbour_saw_it(victim, tmp_path):
    env = {"TEST_HOSTS": "abc"}
    outcomes = ranks.outcomes(train, 3, "killed", victim, tmp_path, timeout=LIMIT, env=env)
    assert outcomes.pop(victim) == ranks.Died(-signal.SIGKILL)
    for error, _ in outcomes:
        assert isinstance(error, brigade.PeerError)
        assert re.search(rf"rank {victim} \(host .*, pid \d+\) has died", str(error))


def test_a_death_during_set_up_is_noticed_without_a_timeout():
    def work():
        if dist.get_rank() == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        brigade.DistributedDataParallel(nn.Linear(2, 2))

    _, error = ranks.outcomes(work, 2, timeout=LIMIT)
    assert re.search(r"rank 0 \(.*\) has died", str(error))


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("moment", [0.003, 0.007, 0.012, 0.02, 0.03, 0.045])
def test_a_death_at_any_moment_of_set_up_is_named(victim, moment):
    def work():
        dist.barrier()
        if dist.get_rank() == victim:
            signal.setitimer(signal.ITIMER_REAL, moment)
        while True:
            brigade.DistributedDataParallel(nn.BatchNorm1d(2), process_group=dist.new_group())

    error = ranks.outcomes(work, 2, timeout=LIMIT, deadline=30)[1 - victim]
    assert isinstance(error, brigade.PeerError), error
    assert re.search(rf"rank {victim} \(.*\) has died", str(error))


def test_a_death_in_the_middle_of_a_write_to_a_file_store_is_named():
    def work():
        path = dist.distributed_c10d._get_default_store()._underlying_non_prefix_store.path
        if dist.get_rank() == 1:
            with open(path, "ab") as file:
                file.write((50).to_bytes(4, sys.byteorder))  # the length of a key that never comes
        dist.barrier()
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.new_group()

    error, _ = ranks.outcomes(work, 2, timeout=LIMIT, deadline=30)
    assert isinstance(error, brigade.PeerError), error
    assert re.search(r"rank 1 \(.*\) has died", str(error))


def test_a_rank_that_ended_because_of_a_death_during_set_up_is_not_blamed(tmp_path):
    def work():
        if dist.get_rank() == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        if dist.get_rank() == 0:
            wait_for_files(tmp_path / "ended")
            wait_for_exit(int((tmp_path / "ended").read_text()))
        try:
            dist.new_group()
        finally:
            if dist.get_rank() == 1:
                (tmp_path / "pid").write_text(str(os.getpid()))
                (tmp_path / "pid").rename(tmp_path / "ended")
                os._exit(1)

    error, *_ = ranks.outcomes(work, 3, timeout=LIMIT)
    assert re.search(r"but rank 2 \(.*\) has died", str(error))


def test_a_backward_that_raises_ends_the_step_everywhere(tmp_path):
    *survivors, own = ranks.outcomes(train, 3, "raises", 2, tmp_path, timeout=LIMIT)
    assert isinstance(own, ValueError)
    for error, _ in survivors:
        assert isinstance(error, brigade.RoundAborted)
        assert "backward failed on rank 2" in str(error)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: dist.all_reduce(torch.ones(5)), "allreduce #0 (5 x float32, sum)"),
        (lambda: dist.all_reduce(torch.ones(4).double()), "allreduce #0 (4 x float64, sum)"),
        (lambda: dist.gather(torch.ones(4), dst=0), "gather #0 (4 x float32, root 0)"),
    ],
)
def test_different_calls_are_shown_at_once_with_both_sides(call, words):
    def work():
        call() if dist.get_rank() == 1 else dist.all_reduce(torch.ones(4))

    for error in ranks.outcomes(work, 2, timeout=LIMIT):
        assert isinstance(error, brigade.MismatchError)
        assert f"rank 1 is in {words}" in str(error)
        assert "rank 0 is in allreduce #0 (4 x float32, sum)" in str(error)


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_ctrl_c_ends_a_wait_and_the_peers_are_told(transport, tmp_path):
    def work():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        model = brigade.DistributedDataParallel(nn.Linear(2, 2))
        loss = model(torch.ones(2)).sum()
        if dist.get_rank() == 1:
            wait_for_files(tmp_path / "interrupted")
            return loss.backward()
        loss.register_hook(
            lambda _: threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        )
        with pytest.raises(KeyboardInterrupt):
            loss.backward()
        (tmp_path / "interrupted").touch()
        wait_for_files(tmp_path / "told")

    def watched():
        try:
            return work()
        finally:
            (tmp_path / "told").touch()

    env = {"BRIGADE_TRANSPORT": transport}
    first, second = ranks.outcomes(watched, 2, timeout=LIMIT, env=env)
    assert first is None
    assert isinstance(second, brigade.PeerError)
    assert re.search("rank 0 gave up: .*KeyboardInterrupt", str(second))


def test_the_watchdog_is_one_thread_that_ends_with_the_last_group(tmp_path):
    def watchdogs():
        names = []
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm") as file:
                names.append(file.read())
        return names.count("brigade-watch\n")

    def work():
        os.chdir(tmp_path)
        model = brigade.DistributedDataParallel(nn.Linear(2, 2), process_group=dist.new_group())
        model(torch.ones(2)).sum().backward()
        during = watchdogs()
        del model
        gc.collect()
        dist.destroy_process_group()
        gc.collect()
        eventually(lambda: watchdogs() == 0)  # the kernel lists a thread for a moment after its end
        return during, watchdogs()

    assert ranks.run(work, 2, env={"BRIGADE_TRACE_DIR": ""}) == [(1, 0)] * 2
    assert not list(tmp_path.iterdir())  # a healthy job writes nothing unless it is asked to


RESTARTED = """
import os, pathlib, sys, torch, brigade
saved = pathlib.Path(sys.argv[1], "saved.pt")
os.chdir(saved.parent)
brigade.init()
rank = int(os.environ["RANK"])
model = brigade.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
weight = model.module.weight
first, weight.data = torch.load(saved) if saved.exists() else (0, torch.zeros(1, 1))
for step in range(first, 6):
    if step == 3 and first == 0 and rank == 1:
        raise ValueError("a bad batch")
    model(torch.full((1,), 2.0 * rank)).backward()
    weight.data += weight.grad
    weight.grad = None
    if rank == 1:
        torch.save((step + 1, weight.data), saved)
print(f"from {first} to {weight.item()}")
"""


def test_a_job_that_torchrun_restarts_goes_on_training(tmp_path, capsys):
    script = tmp_path / "train.py"
    script.write_text(RESTARTED)
    env = {"BRIGADE_TRACE_DIR": ""}
    result = ranks.launch(
        "torchrun", 2, "--max-restarts=1", script, tmp_path, env=env, deadline=300
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("from 3 to 6.0") == 2

    assert _cli.main(["trace", str(tmp_path / "brigade-trace")]) == 0
    assert "rank 1 ended with ValueError: a bad batch" in capsys.readouterr().out
