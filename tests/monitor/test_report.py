"""What `brigade report` reads and refuses, and the command that it is part of."""

import csv
import io
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from brigade import _cli
from brigade._report.run import read_run

VERSION_1 = Path(__file__).parent / "run-1"
HEADER = "step,name,kind,rank,min,max,mean,norm,zero_fraction,nans,infs,shape,dtype\n"


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "run")


def report(*arguments):
    return _cli.main(["report", *map(str, arguments)])


def saved(rows, delimiter=",", mark=".", **options):
    text = io.StringIO()
    numeric = re.compile(r"-?\d+\.\d+")
    csv.writer(text, delimiter=delimiter, **options).writerows(
        [c.replace(".", mark) if numeric.fullmatch(c) else c for c in row] for row in rows
    )
    return text.getvalue()


def grouped(rows):
    return [rows[0]] + [[*row[:7], f"{float(row[7]):,.9f}", "0.00%", *row[9:]] for row in rows[1:]]


SAVES = {
    "BOM and CRLF": lambda rows: saved(rows).encode("utf-8-sig"),
    "semicolons and commas": lambda rows: saved(rows, ";", ",").encode("cp1252"),
    "quoted decimal commas": lambda rows: saved(rows, ",", ",", quoting=csv.QUOTE_ALL).encode(),
    "UTF-16 and tabs": lambda rows: saved(rows, "\t").encode("utf-16"),
    "titles": lambda rows: ("sep=;\nRun a;;\n\n" + saved(rows, ";", lineterminator="\r")).encode(),
    "empty rows": lambda rows: saved([*rows[:3], [], [""] * 13, *rows[3:], [""] * 13]).encode(),
    "capitals": lambda rows: saved(
        [[c.title().replace("_", " ") for c in rows[0]], *rows[1:]]
    ).encode(),
    "sorted": lambda rows: saved([["", *r[::-1], ""] for r in [rows[0], *rows[:0:-1]]]).encode(),
    "formatted numbers": lambda rows: saved(grouped(rows)).encode(),
    "joined": lambda rows: saved([*rows[:6], *rows]).encode(),
    "killed": lambda rows: (saved(rows) + "9,hidden.weight,grad,,-1,1,0.1,2").encode(),
}


@pytest.mark.parametrize("save", SAVES)
def test_a_table_that_was_saved_again_reads_the_same(save, run):
    with (run / "stats.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.reader(file))
    (run / "stats.csv").write_bytes(SAVES[save](rows))
    found = {
        (step, name, kind): values
        for kind, layers in read_run(run).figures.items()
        for name, series in layers.items()
        for step, values in zip(*(array.tolist() for array in series), strict=True)
    }
    assert found == {(int(r[0]), r[1], r[2]): [float(r[i]) for i in (7, 6, 8, 9)] for r in rows[1:]}


def test_a_repeated_step_counts_as_last_recorded_and_ranks_by_their_largest(tmp_path):
    rows = [(1, 0, 5), (1, 1, 7), (2, 0, 9), (2, 1, 1), (2, 0, 3)]
    lines = [
        f"{step},a,local_grad,{rank},0,0,0,{norm},0,0,0,[1],float32\n" for step, rank, norm in rows
    ]
    (tmp_path / "stats-1.csv").write_text(HEADER + "".join(lines[:4]))
    (tmp_path / "stats.csv").write_text(HEADER + lines[4])
    series = read_run(tmp_path).figures["local_grad"]["a"]
    assert (series.steps.tolist(), series.values[:, 0].tolist()) == ([1, 2], [7, 3])


TIMES = ["step_ms", "before_ms", "backward_ms", "communication_ms", "waiting_ms"]
SCALARS = [
    ["step", "name", "value"],
    *(["1", "loss", value] for value in ("2.5", "3.5")),
    *(["2", "loss", value] for value in ("nan", "1.25", "inf")),
    ["2", "größe", "-0.125"],
    ["3", "loss", "nan"],
]
TIMINGS = [
    ["step", "rank", "host", *TIMES],
    *(
        [step, rank, f"hôte{rank}", "1200.5", "200.25", "900.0", "100.25", "0"]
        for step in "159"
        for rank in "01"
    ),
]


@pytest.mark.parametrize("save", sorted(SAVES.keys() - {"formatted numbers", "joined", "killed"}))
def test_scalars_and_timings_that_were_saved_again_read_the_same(save, tmp_path):
    (tmp_path / "stats.csv").write_text(HEADER)
    (tmp_path / "scalars.csv").write_bytes(SAVES[save](SCALARS))
    (tmp_path / "timings.csv").write_bytes(SAVES[save](TIMINGS))
    run = read_run(tmp_path)
    assert run.scalars["loss"].steps.tolist() == [1, 2, 3]
    np.testing.assert_equal(run.scalars["loss"].values, [[3, 0], [1.25, 2], [np.nan, 1]])
    assert run.scalars["größe"].values.tolist() == [[-0.125, 0]]
    assert run.hosts == {0: "hôte0", 1: "hôte1"}
    assert run.timings[1].steps.tolist() == [1, 5, 9]
    assert run.timings[1].values.tolist() == [[1200.5, 200.25, 900, 100.25, 0]] * 3


def test_a_row_that_a_kill_cut_before_its_last_cell_is_left_out(run, capsys):
    (run / "scalars.csv").write_text("step,name,value\n1,loss,2.5\n2,loss,")
    assert read_run(run).scalars["loss"].steps.tolist() == [1]
    assert report(run) == 0
    assert "scalars.csv ends in half a row" in capsys.readouterr().err


def test_a_table_alone_still_shows_its_nans(run, tmp_path):
    shutil.copy(run / "stats.csv", tmp_path / "mailed.csv")
    assert report(tmp_path / "mailed.csv", "-o", tmp_path / "a/b.html") == 0
    page = (tmp_path / "a/b.html").read_text("utf-8")
    assert "the gradient of hidden.weight has a NaN or an infinity." in page
    assert "The heat maps need the run's histograms.csv" in page


def whole_model(folder, kind, values):
    lines = (
        f"{step},(all),{kind},,0,0,{value},{value},0,0,0,[1],float32\n"
        for step, value in enumerate(values, 1)
    )
    (folder / "stats.csv").write_text(HEADER + "".join(lines))
    assert report(folder) == 0
    return (folder / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ([0.1] * 10, "looks too high: from step 1 to 10, a step changes the weights by 0.1 of"),
        ([0.002] * 94 + [0.2] * 12 + [0.002] * 94, "looks too high: from step 95 to 106,"),
        ([0.1] * 6 + [0.002] * 50 + [5] + [0.002] * 50, "A step changes the weights by 0.002 of"),
    ],
    ids=["throughout", "for a while", "a brisk start and one jump"],
)
def test_the_learning_rate_is_blamed_only_if_the_change_stays_high(changes, words, tmp_path):
    page = whole_model(tmp_path, "delta_ratio", changes)
    assert words in page and ("too high" in page) == ("too high" in words)


@pytest.mark.parametrize(
    ("scale", "words"), [(1234, "up to about 1,200 ranks help"), (0.5, "a second rank adds little")]
)
def test_the_noise_scale_is_told_as_it_ends(scale, words, tmp_path):
    assert words in whole_model(tmp_path, "noise_scale", [7] * 90 + [scale] * 10)


def test_a_page_stops_growing_with_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr("brigade._report.charts._OVERVIEW_POINTS", 1000)
    values = np.random.default_rng(0).random(40_000)
    short, long = (len(whole_model(tmp_path, "grad", values[:steps])) for steps in (4000, 40_000))
    assert long < short + 2000


GOOD = "1,a,grad,,0,1,0.5,2.5,0,0,0,[1],float32\n"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "has no stats.csv"),
        ("", "no header with step, name, kind, norm"),
        ("step,name,kind\n1,a,grad\n", "no header with norm"),
        ("PK\x03\x04", "Save it as CSV"),
        (HEADER + GOOD + GOOD.replace("2.5", "big"), 'line 3: the norm "big" is not a number'),
        (HEADER + GOOD + "x" + GOOD, 'line 3: the step "x1" is not a whole number'),
        (HEADER + "#REF!" + GOOD[1:], 'line 2: the step "#REF!" is not a whole number'),
        (HEADER + "1,a\n" + GOOD, "line 2: it has too few cells"),
        (HEADER + GOOD.replace(",a,", ",a,b,"), "line 2: it has 14 cells"),
        ("step;name;kind;norm\n1;a;grad;1.234\n", "a decimal mark or a thousands separator"),
    ],
)
def test_a_bad_file_gets_one_line_that_names_the_cause(content, words, tmp_path, capsys):
    if content is not None:
        (tmp_path / "stats.csv").write_text(content)
    assert report(tmp_path) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("brigade report: ") and words in line


@pytest.mark.parametrize(
    ("name", "rows", "words"),
    [
        ("scalars.csv", [*SCALARS[:2], [2, "a", "big"]], 'line 3: the value "big" is not a number'),
        ("timings.csv", [TIMINGS[0], [1, "", "a", 4, 1, 1, 1, 1]], 'rank "" is not a whole number'),
        ("timings.csv", [TIMINGS[0], [1, 0, "a", 4, "", 1, 1, 1]], 'before_ms "" is not a time'),
    ],
)
def test_bad_scalars_and_timings_get_one_line_too(name, rows, words, run, capsys):
    (run / name).write_text(saved([map(str, row) for row in rows]))
    assert report(run) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert name in line and words in line


def test_bad_paths_and_newer_formats_get_one_line_too(run, capsys):
    assert report(run / "nowhere") == report(run, "-o", run / "stats.csv") == 1
    assert report(run, run / "stats.csv") == 1
    (run / "run.json").write_text('{"version": 4, "step": 1}')
    assert report(run) == 1
    missing, clobber, twice, newer = capsys.readouterr().err.splitlines()
    assert "No such file" in missing and "take the place of" in clobber and "format 4" in newer
    assert "are the same run" in twice


def test_other_commands_do_without_the_plotting_library():
    code = "import sys, brigade._cli as cli; cli._parser(); print('plotly' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_every_commands_help_has_an_example(capsys):
    assert _cli.main([]) == 2
    commands = re.findall(r"^    (\w+) ", capsys.readouterr().err, re.MULTILINE)
    assert "report" in commands
    for arguments in [[], *([command] for command in commands)]:
        with pytest.raises(SystemExit):
            _cli.main([*arguments, "--help"])
        assert "brigade " in capsys.readouterr().out.partition("example:\n")[2]
