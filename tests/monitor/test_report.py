"""`brigade report`, and the command that it is part of."""

import base64
import csv
import io
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from brigade import _cli
from brigade._report.run import read_run

VERSION_1 = Path(__file__).parent / "run-1"
HEADER = "step,name,kind,rank,min,max,mean,norm,zero_fraction,nans,infs,shape,dtype\n"


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "run")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("href", "src")]

    def handle_data(self, text):
        self.texts.append(text)


def report(*arguments):
    return _cli.main(["report", *map(str, arguments)])


def test_the_page_has_alerts_then_norms_then_heat_maps_and_needs_no_other_file(run, capsys):
    assert report(run) == 0
    assert capsys.readouterr().out == f"{run / 'report.html'}\n"
    page = Page(run / "report.html")
    nan = "rank 0 produced a NaN, first in the gradient of hidden.weight."
    order = [page.texts.index(text) for text in ("Alerts", nan, "Norms by layer", "Updates")]
    assert order == sorted(order)
    row = page.texts.index("größe.weight")
    assert page.texts[row + 1 : row + 5] == ["7.77", "3.82e3", "492", "0.0%"]

    assert len(page.links) == 2 and all(link.startswith("data:image/png") for link in page.links)
    pixels = np.array(Image.open(io.BytesIO(base64.b64decode(page.links[1].partition(",")[2]))))
    # At the second step, 10 of its updates are near 0.5 and 6 near -0.5.
    assert pixels.shape == (31, 3) and np.flatnonzero(pixels[:, 1]).tolist() == [10, 20]
    assert pixels[10, 1] > pixels[20, 1]


def test_names_stay_text(run):
    name = "<script>alert(1)</script><img src=x>&amp;"
    for path in run.glob("*.csv"):
        text = path.read_text("utf-8").replace("hidden.weight", name)
        path.write_text(text.replace("größe.weight", "'=1+1").replace(",update,", ",<u>,"), "utf-8")
    assert report(run) == 0
    page = Page(run / "report.html")
    assert page.tags.count("script") == 1 and not {"img", "u"} & set(page.tags)
    assert name in page.texts and "=1+1" in page.texts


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


def test_a_table_alone_still_shows_its_nans_and_an_empty_run_says_so(run, tmp_path):
    shutil.copy(run / "stats.csv", tmp_path / "mailed.csv")
    assert report(tmp_path / "mailed.csv", "-o", tmp_path / "a/b.html") == 0
    texts = Page(tmp_path / "a/b.html").texts
    assert "the gradient of hidden.weight has a NaN or an infinity." in texts
    (tmp_path / "stats.csv").write_text(HEADER)
    assert report(tmp_path) == 0
    assert "No step has been recorded yet." in Page(tmp_path / "report.html").texts


def test_a_long_run_makes_a_small_page_that_keeps_its_spike(tmp_path):
    lines = (
        f"{step},layer{layer},grad,,0,1,0.5,{1000.5 if step == 31_337 else 1.5},0,0,0,[1],float32\n"
        for step in range(1, 40_001)
        for layer in range(2)
    )
    (tmp_path / "stats.csv").write_text(HEADER + "".join(lines))
    assert report(tmp_path) == 0
    page = (tmp_path / "report.html").read_text("utf-8")
    assert len(page) < 20_000 and "80,000 records" in page
    assert re.search(r'class="line" d="M[^"]* 18\d(\.\d)? 0\.0 ', page)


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


def test_bad_paths_and_newer_formats_get_one_line_too(run, capsys):
    assert report(run / "nowhere") == report(run, "-o", run / "stats.csv") == 1
    (run / "run.json").write_text('{"version": 2, "step": 1}')
    assert report(run) == 1
    missing, clobber, newer = capsys.readouterr().err.splitlines()
    assert "No such file" in missing and "take the place of" in clobber and "format 2" in newer


def test_every_commands_help_has_an_example(capsys):
    assert _cli.main([]) == 2
    commands = re.findall(r"^    (\w+) ", capsys.readouterr().err, re.MULTILINE)
    assert "report" in commands
    for arguments in [[], *([command] for command in commands)]:
        with pytest.raises(SystemExit):
            _cli.main([*arguments, "--help"])
        assert "brigade " in capsys.readouterr().out.partition("example:\n")[2]
