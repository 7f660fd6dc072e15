"""A seeded sample of the programs that `scripts/soak calls` runs at length."""

from backend import programs


def test_generated_programs_pair_every_call_and_never_hang():
    tally = programs.run(60, shrink=False)
    assert tally["with a callback that waits for later"] and tally["with subgroups"]
