"""Runs a generator of programs, briefly in CI or for long in scripts/soak.

A generator is a `Generator`: a Hypothesis state machine whose rules write a program.
"""

import collections
import functools
import hashlib
import sys
import time

import hypothesis
from hypothesis.stateful import RuleBasedStateMachine, run_state_machine_as_test

# Hypothesis remembers every example of a run, so a long search is many short runs.
_BATCH = 500


class Failure(AssertionError):
    """A program went wrong. Hypothesis shrinks each kind apart, as it does each class."""

    @staticmethod
    def of_kind(kind, message):
        return _class_of(kind)(message)


@functools.cache
def _class_of(kind):
    return type(kind, (Failure,), {})


class Generator(RuleBasedStateMachine):
    """Its rules write a program, which runs when the last of them has had its turn."""

    def program(self):
        """The text of what the rules have written, as a file that runs by itself."""
        raise NotImplementedError

    def check(self):
        """Runs it, and raises a `Failure` or returns the labels to count it under."""
        raise NotImplementedError

    def subject(self):
        """What the program tries, by which findings are told apart."""
        return "the backend"


def search(make, count, *, seed=0, steps=10, shrink=True, progress=None, findings=None):
    """Checks at least `count` different programs, each from a `Generator` that `make()` returns.

    The same seed gives the same programs. Each has up to `steps` rules. `progress` gets a line of
    text now and then. Returns how many programs had each label, and under "programs" their number.
    A failure is raised with the smallest program that shows it. Given `findings`, a
    `defaultdict(list)`, the search goes on, and adds each failure's text under its kind.
    """
    tally, checked, start = collections.Counter(), set(), time.monotonic()

    def check(machine):
        if sys.exc_info()[0] is not None:  # Hypothesis has given up on this example
            return
        program = machine.program()
        digest = hashlib.sha256(program.encode()).digest()
        if digest in checked:
            return
        try:
            tally.update(["programs", *machine.check()])
        except Failure as failure:
            text = f"{failure}\n\nThis program shows it:\n\n{program}"
            if findings is None:
                raise type(failure)(text) from None
            findings[kind := f"{type(failure).__name__} of {machine.subject()}"].append(text)
            if progress is not None:
                progress(f"{time.monotonic() - start:.0f} s: program {len(checked) + 1}: {kind}")
            tally.update(["programs", "failed"])
        checked.add(digest)

    def machine():
        made = make()
        made.teardown = functools.partial(check, made)
        return made

    phases = [hypothesis.Phase.generate, *[hypothesis.Phase.shrink] * shrink]
    while (before := len(checked)) < count:
        settings = hypothesis.settings(
            max_examples=max(min(count - before, _BATCH), 10),
            stateful_step_count=steps,
            phases=phases,
            deadline=None,
            database=None,
            derandomize=False,
            print_blob=False,
            verbosity=hypothesis.Verbosity.quiet,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        run_state_machine_as_test(hypothesis.seed(f"{seed} {before}")(machine), settings=settings)
        assert len(checked) > before, "the generator writes no new programs"
        if progress is not None:
            counts = ", ".join(f"{number} {label}" for label, number in sorted(tally.items()))
            progress(f"{time.monotonic() - start:.0f} s: {counts}")
    return tally
