"""Real ranks that outlive the programs that they run, for generators of programs.

A program is Python text that every rank runs. It finds `rank`, `size`, `torch`, `dist`, `brigade`,
a started default group, and whatever the prelude defines. It may leave a value in `result`.
"""

import contextlib
import faulthandler
import linecache
import multiprocessing.connection
import os
import signal
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist
from support import cards, ranks, simulation
from support.search import Failure

# How long the others have to report, once one rank has failed. They may be waiting for it.
_GRACE = 0.1

_STANDALONE = """\
import os, sys, tempfile
from datetime import timedelta

os.environ.update({environment!r})
import torch
import torch.distributed as dist

import brigade

size, store = {size}, f"file://{{tempfile.mkdtemp()}}/store"
rank = next((rank for rank in range(size) if os.fork() == 0), None)
if rank is None:
    sys.exit(any([os.wait()[1] for _ in range(size)]))
if placement := os.environ.get("TEST_PLACEMENT"):  # run this under scripts/simulate-gpus 6
    sys.path.append({tests!r})
    from support import cards

    os.environ["LOCAL_RANK"] = str(cards.take(placement, rank))
dist.init_process_group({backend!r}, store, timedelta(seconds={timeout}), size, rank)

{prelude}

{program}
dist.destroy_process_group()
"""


class LiveRanks:
    """`size` ranks. They start with the first program, and afresh after one that fails.

    `entry` runs once on each before the group starts, and `prelude` after. `timeout` is the default
    group's, and `deadline` is how long a program may take, both in seconds.
    """

    def __init__(
        self, size, *, backend="brigade", env=None, entry="", prelude="", timeout=10, deadline=30
    ):
        self.size, self.backend, self.entry, self.prelude = size, backend, entry, prelude
        self.timeout, self.deadline = timeout, deadline
        self.env = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **(env or {})}
        self._processes, self._pipes, self._folder, self._spawned = [], [], None, None

    def run(self, program):
        """Each rank's `result`. An error, a crash or a hang on any rank is a `Failure`."""
        self.send(program)
        return self.results()

    def send(self, program):
        """The first half of `run`, for a caller that has work to do meanwhile."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            with contextlib.suppress(BrokenPipeError):  # `results` reports the death
                pipe.send(program)

    def results(self):
        """The second half of `run`."""
        try:
            try:
                return self._collect(self.deadline)
            finally:
                if reports := simulation.take_reports():
                    raise Failure.of_kind("Reported", reports)
        except BaseException:
            self.close()
            raise

    def standalone(self, program):
        """The text of a file that starts such ranks, and runs the program on them."""
        return _STANDALONE.format(
            **vars(self),
            environment=self.env,
            program=program,
            tests=str(Path(__file__).parents[1]),
        )

    def close(self):
        for process in self._processes:
            process.kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join()
            pipe.close()
        if self._folder is not None:
            self._folder.cleanup()
        self._processes, self._pipes, self._folder, self._spawned = [], [], None, None

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        try:
            if self._spawned and failure is None:  # its ranks end without their exit handlers
                for pipe in self._pipes:
                    pipe.close()
                while not self._spawned.join(self.deadline):
                    assert any(p.exitcode is not None for p in self._processes), "no rank has ended"
        finally:
            self.close()

    def _start(self):
        self._folder = tempfile.TemporaryDirectory(prefix="brigade-ranks-")
        environment = {**os.environ, "BRIGADE_TRACE_DIR": self._folder.name, **self.env}
        self._pipes, theirs = zip(*(ranks._server.Pipe() for _ in range(self.size)), strict=True)
        group = self.backend, self.timeout, self.size
        shared = theirs, self._folder.name, environment, *group, self.entry, self.prelude
        if "TEST_SPAWN" in self.env:
            self._spawned = torch.multiprocessing.spawn(_serve, shared, self.size, False, True)
            self._processes = self._spawned.processes
        else:
            for rank in range(self.size):
                process = ranks._server.Process(target=_serve, args=(rank, *shared), daemon=True)
                process.start()
                self._processes.append(process)
        for pipe in theirs:
            pipe.close()
        try:
            self._collect(120)
            self.send("")
            self._collect(120)
        except BaseException:
            self.close()
            raise

    def _collect(self, seconds):
        deadline = time.monotonic() + seconds
        waiting, results, failures = list(self._pipes), [None] * self.size, {}
        while waiting and (
            ready := multiprocessing.connection.wait(waiting, deadline - time.monotonic())
        ):
            for pipe in ready:
                waiting.remove(pipe)
                rank = self._pipes.index(pipe)
                try:
                    results[rank], failure = cloudpickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionResetError):
                    self._processes[rank].join(5)
                    failure = ("Crash", f"exit code {self._processes[rank].exitcode}")
                if failure is not None:
                    failures[rank] = failure
                    deadline = min(deadline, time.monotonic() + _GRACE)
        if waiting and not failures:
            for rank in map(self._pipes.index, waiting):
                os.kill(self._processes[rank].pid, signal.SIGUSR1)
                failures[rank] = ("Hang", f"not done after {seconds} s")
            time.sleep(_GRACE)
        if failures:
            kinds = [kind for _, (kind, _) in sorted(failures.items())]
            kind = min(kinds, key=lambda k: (k != "Crash", k in ("PeerError", "TimeoutError")))
            raise Failure.of_kind(kind, self._report(failures))
        return results

    def _report(self, failures):
        parts = [f"rank {rank}: {kind}: {text}" for rank, (kind, text) in sorted(failures.items())]
        for rank in range(self.size):
            file = Path(self._folder.name, f"output-{rank}")
            if file.exists() and (output := file.read_text(errors="replace")):
                parts.append(f"rank {rank} printed:\n{output[-4000:]}")
        return "\n".join(parts)


def execute(text, name, namespace):
    """Runs text so that tracebacks and TorchScript find its lines."""
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    exec(compile(text, name, "exec"), namespace)
    return namespace


def _serve(rank, pipes, folder, environment, backend, timeout, size, entry, prelude):
    pipe = pipes[rank]
    for other in set(pipes) - {pipe}:  # or a rank's death would not end its pipe
        other.close()
    output = os.open(f"{folder}/output-{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    os.environ.clear()
    os.environ.update(environment, RANK=str(rank), WORLD_SIZE=str(size))
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    torch.set_num_threads(1)

    import brigade

    def answer(text, name, namespace):
        try:
            reply = cloudpickle.dumps((execute(text, name, namespace).get("result"), None))
        except Exception as error:
            reply = cloudpickle.dumps((None, (type(error).__name__, traceback.format_exc())))
        pipe.send_bytes(reply)

    if placement := os.environ.get("TEST_PLACEMENT"):
        os.environ["LOCAL_RANK"] = str(cards.take(placement, rank))  # which stock may bind to
    # Spawned ranks import torch at their own pace, which must not count against `timeout`.
    answer(entry, "<entry>", {})
    pipe.recv()
    store = f"file://{folder}/store"
    dist.init_process_group(backend, store, timedelta(seconds=timeout), size, rank)
    shared = {"rank": rank, "size": size, "torch": torch, "dist": dist, "brigade": brigade}
    shared["__name__"] = "__main__"
    answer(prelude, "<prelude>", shared)
    with contextlib.suppress(EOFError):
        while True:
            program = pipe.recv()
            os.ftruncate(output, 0)
            answer(program, "<program>", dict(shared))
