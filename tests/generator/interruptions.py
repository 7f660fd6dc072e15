"""Threads, forks and signal handlers of a script's."""

import contextlib
import os
import pickle
import signal
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import torch
from support import cards

_GAP = 0.001  # seconds


def in_thread(action):
    def act():
        if cards.in_use():
            torch.cuda.set_device(cards.first)
        return action()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(act).result()


@contextlib.contextmanager
def beside_a_thread(look):
    """Which calls `look` again and again. As with torch's optimizer, a dict may grow meanwhile."""
    done = threading.Event()

    def repeat():
        while not done.wait(_GAP / 10):
            try:
                look()
            except RuntimeError as error:
                if "changed size during iteration" not in str(error):
                    raise

    with ThreadPoolExecutor(1) as pool:
        thread = pool.submit(repeat)
        try:
            yield
        finally:
            done.set()
        thread.result()


@contextlib.contextmanager
def under_signals(look):
    """Whose handler calls `look`, wherever the script then is."""
    done = False

    def handle(*_):
        if not done:
            look()
            signal.setitimer(signal.ITIMER_REAL, _GAP / 4)

    signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, _GAP / 4)
    try:
        yield
    finally:
        done = True
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, lambda *_: None)  # which holds nothing of the script's


def twice_with_a_handler(collective, interrupted):
    """Calls it twice. If `interrupted`, once from a handler, while the other call is waiting."""
    if not interrupted:
        time.sleep(5 * _GAP)
        return [collective(), collective()]
    results = []
    signal.signal(signal.SIGALRM, lambda *_: results.append(collective()))
    signal.setitimer(signal.ITIMER_REAL, 2 * _GAP)
    results.append(collective())
    while len(results) < 2:
        time.sleep(_GAP)
    return results


def fork(look):
    """Returns a function that has the child call `look` only then, and gives the result."""
    (start, may_start), (answer, to_answer) = os.pipe(), os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.close(may_start)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            if os.read(start, 1):
                signal.alarm(10)
                try:
                    found = look()
                except Exception:
                    found = {"an error": traceback.format_exc()}
                with open(to_answer, "wb") as file:
                    pickle.dump(found, file)
        finally:
            os._exit(0)
    os.close(start)
    os.close(to_answer)

    def result():
        with open(may_start, "wb") as file:
            file.write(b"!")
        with open(answer, "rb") as file:
            found = file.read()
        status = os.waitpid(child, 0)[1]
        return pickle.loads(found) if found else {"the child's status": status}

    return result
