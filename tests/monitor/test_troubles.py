"""The five troubles of docs/troubles.md, each found from the log and the report alone."""

import re
import runpy
from pathlib import Path

import pytest
from support import browser, ranks

from brigade import _cli

pytestmark = pytest.mark.alone

SCRIPT = Path(__file__).parents[2] / "docs/examples/troubles.py"


@pytest.fixture
def evidence(tmp_path, capfd):
    """The log's lines, and the report's alerts, findings and late ranks."""

    def train(trouble):
        ranks.run(lambda: runpy.run_path(SCRIPT)["train"](trouble, tmp_path), 2)
        lines = [line.partition("] ")[2] for line in capfd.readouterr().err.splitlines()]
        assert _cli.main(["report", str(tmp_path)]) == 0
        with browser.opened(tmp_path / "report.html") as page:
            alerts = page.rows("#alerts")
            assert len(alerts) == len(lines)
            assert all(any(line.endswith(alert[3]) for line in lines) for alert in alerts)
            late = {int(row[0]): row[-1] for row in page.rows(".times") if row[-1]}
            return lines, [tuple(alert[1:3]) for alert in alerts], page.text("#findings"), late

    return train


def test_a_healthy_run_raises_nothing(evidence):
    lines, _, findings, late = evidence("none")
    assert lines == [] and late == {} and "too high" not in findings


@pytest.mark.parametrize(
    ("trouble", "phase"), [("slow-loader", "before backward"), ("slow-backward", "in backward")]
)
def test_a_slow_rank(evidence, trouble, phase):
    (line,), alerts, _, late = evidence(trouble)
    rank = 0 if trouble == "slow-loader" else 1
    assert re.match(rf"rank {rank} \(on .*\) keeps the others waiting.* late {phase}", line)
    assert alerts == [("straggler", str(rank))] and late == {rank: phase}


def test_a_bad_batch(evidence):
    (line,), alerts, _, _ = evidence("bad-batch")
    assert re.match("step 60: a spike .* It came from rank 1,", line) and alerts == [("spike", "1")]


def test_a_nan_in_forward(evidence):
    (line,), alerts, _, _ = evidence("nan")
    assert line.startswith(
        "step 60: rank 1 produced a NaN in forward, first in the output of root."
    )
    assert alerts == [("not finite", "1")]


def test_too_high_a_learning_rate(evidence):
    lines, alerts, findings, _ = evidence("learning-rate")
    assert re.match("step 61: a spike .* All ranks.* the learning rate", lines[0])
    assert alerts[0] == ("spike", "0, 1") and "The learning rate looks too high" in findings
