"""brigade.get_logger, and the engine's log beside it."""

import logging
import re

import pytest
import torch.distributed as dist
from support import ranks

import brigade


def lines_of(text):
    return sorted(re.findall(r"^\d\d:\d\d:\d\d\.\d{3} (brigade.*)$", text, re.MULTILINE))


def test_before_init_only_rank_0_speaks_once_but_any_rank_warns(capfd):
    def work():
        logging.basicConfig(level=logging.ERROR, format="root: %(message)s")
        before = logging.root.level, list(logging.root.handlers)
        log = brigade.get_logger("train")
        assert log is brigade.get_logger("train")
        log.debug("detail")
        log.info("loss %s", 2)
        log.warning("disk full")
        assert before == (logging.root.level, logging.root.handlers)
        assert not logging.getLogger("train").handlers

    ranks.run(work, 2, backend=None)
    text = capfd.readouterr().err
    assert "root:" not in text
    assert lines_of(text) == [
        "brigade.train info [rank 0] loss 2",
        "brigade.train warning [rank 0] disk full",
        "brigade.train warning [rank 1] disk full",
    ]


@pytest.mark.parametrize(
    ("level", "speakers"), [("info", [0]), ("INFO:all", [0, 1]), ("error", [])]
)
def test_one_level_and_one_file_serve_python_and_the_engine(level, speakers, tmp_path, capfd):
    def work():
        brigade.get_logger("train").info("hello")
        dist.barrier()

    file = tmp_path / "logs" / "job.log"
    ranks.run(work, 2, env={"BRIGADE_LOG": level, "BRIGADE_LOG_FILE": str(file)})
    engine = 'brigade info [rank {}] group "world" moves host tensors through shared memory'
    expected = [
        line.format(r) for line in (engine, "brigade.train info [rank {}] hello") for r in speakers
    ]
    assert lines_of(file.read_text()) == lines_of(capfd.readouterr().err) == expected


def test_bad_settings_are_refused(monkeypatch):
    with pytest.raises(brigade.UsageError, match="must be a string"):
        brigade.get_logger(3)
    monkeypatch.setenv("BRIGADE_LOG", "loud")
    with pytest.raises(brigade.UsageError, match="debug, info, warning, error, off"):
        brigade.get_logger("train")
