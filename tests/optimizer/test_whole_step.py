"""Whatever cuts into a step, the script finds the weights and the state of one whole step."""

import copy
import ctypes
import faulthandler
import mmap
import os
import resource
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.optimizers import Pair, Wide

import brigade


def die_on_writing(weights, fraction):
    """The process then crashes in the middle of the kernel, between its moments and its weights."""
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    page = (weights.data_ptr() + int(weights.nbytes * fraction)) // mmap.PAGESIZE * mmap.PAGESIZE
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(page), 1, mmap.PROT_READ) == 0


@pytest.mark.parametrize(
    ("kind", "size", "steps", "fraction", "options"),
    [
        ("AdamW", 2, 1, 0.8, {"amsgrad": True}),  # in the rank's own slice
        ("AdamW", 2, 0, 0.2, {}),  # in its peer's, at the first step
        ("SGD", 3, 1, 0.5, {"nesterov": True, "weight_decay": 0.1}),
        ("Adam", 3, 1, 0.5, {"master_weights": True}),
        ("Muon", 2, 1, 0.5, {}),
    ],
)
def test_the_survivors_finish_a_step_in_which_a_rank_dies(kind, size, steps, fraction, options):
    def check():
        dtype = torch.bfloat16 if options.get("master_weights") else torch.float64
        net = Wide(120 if kind == "Muon" else 600, dtype)
        lone = copy.deepcopy(net)
        model = brigade.DistributedDataParallel(net)
        ours, theirs = (
            getattr(brigade.optim, kind)(
                [p for p in each.parameters() if p.dim() == 2],
                **({"momentum": 0.9} if kind == "SGD" else {}) | options,
            )
            for each in (net, lone)
        )
        for step in range(steps + 1):
            model(torch.ones(2, net.a.in_features, dtype=dtype) * dist.get_rank()).sum().backward()
            for p, twin in zip(net.parameters(), lone.parameters(), strict=True):
                twin.grad = p.grad.clone()
            theirs.step()
            if step < steps:
                ours.step()
        if dist.get_rank() == 1:
            die_on_writing(net.b.weight, fraction)
        with pytest.raises(brigade.PeerError, match="rank 1 has died"):
            ours.step()
        torch.testing.assert_close(net.state_dict(), lone.state_dict(), rtol=0, atol=0)
        states = ours.state_dict()["state"], theirs.state_dict()["state"]
        torch.testing.assert_close(*states, rtol=0, atol=0)

    assert ranks.outcomes(check, size) == [None, ranks.Died(-signal.SIGSEGV), None][:size]


@pytest.mark.any_device
@pytest.mark.parametrize("kind", ["AdamW", "Muon"])
def test_a_handler_may_save_at_any_line_of_a_step(kind):
    """Python runs a handler between any two lines, as it does a function that traces."""

    def check():
        pair = Pair(kind, parameters=lambda net: [net.a.weight, net.b.weight])

        def save(optimizer, net):
            return copy.deepcopy([net.state_dict(), optimizer.state_dict()["state"]])

        def handler(frame, event, _):
            if event == "line" and (line := (frame.f_code, frame.f_lineno)) not in lines:
                lines.add(line)
                weights, state = save(pair.ours, pair.net)
                stepped = not torch.allclose(weights["a.weight"], before[0]["a.weight"])
                expected = after if stepped else before
                torch.testing.assert_close([weights, state], expected, check_device=False)
                found.add(stepped)
            return handler

        for _ in range(2):
            pair.backward()
            before = save(pair.theirs, pair.twin)
            pair.follow()
            after, lines, found = save(pair.theirs, pair.twin), set(), set()
            sys.settrace(handler if dist.get_rank() == 0 else None)
            pair.ours.step()
            sys.settrace(None)
            assert dist.get_rank() > 0 or found == {False, True}
            held = [pair.ours.state[pair.net.a.weight]]
        assert held[0]
        pair.assert_same_state()

    ranks.run(check, 2)


@pytest.mark.any_device
def test_a_thread_may_read_the_state_while_the_ranks_train():
    def check():
        pair, done, looks = Pair("AdamW"), threading.Event(), []
        pair.step()

        def dawdle(frame, *_):
            time.sleep(0.0001)  # so that steps come between any two of the reader's lines
            return dawdle

        def read():
            sys.settrace(dawdle)
            while not done.wait(0.0001):
                looks.append([pair.ours.state[p]["exp_avg"].sum() for p in pair.net.parameters()])

        thread = threading.Thread(target=read)
        thread.start()
        try:
            for _ in range(20):
                time.sleep(0.001)
                pair.ours.step()
                pair.follow()
        finally:
            done.set()
            thread.join()
        assert looks
        pair.assert_same_state()

    ranks.run(check, 2)


def test_a_forked_child_keeps_the_state_of_its_fork():
    def check():
        pair = Pair("AdamW")
        pair.step()
        for forker, path in (0, "abcd"), (1, "ab"):
            go, tell = os.pipe()
            if dist.get_rank() == forker and (child := os.fork()) == 0:
                try:
                    os.read(go, 1)
                    pair.assert_same_state()
                    os._exit(0)
                finally:
                    os._exit(1)
            pair.step(path)
            pair.step()
            os.write(tell, b".")
            assert dist.get_rank() != forker or os.waitpid(child, 0)[1] == 0
        pair.assert_same_state()

    ranks.run(check, 2)
