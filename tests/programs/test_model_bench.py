"""brigade-bench --model, and the `brigade bench` that launches it."""

import csv
import io
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import brigade
from brigade import _cli

BENCH = Path(__file__).parents[2] / "build" / "bin" / "brigade-bench"
PROFILE = Path(__file__).with_name("profile-1.csv")
BYTES = 4 * (64 * 3 * 7 * 7 + 64 + 512 * 512 + 1000) + 2 * 1000 * 256
CLEAN = PROFILE.read_text()

pytestmark = pytest.mark.skipif(not BENCH.exists(), reason="brigade-bench needs MPI")


def bench(model, *arguments, size=2):
    launcher = ["mpirun", "-np", str(size), "--oversubscribe"] if size else []
    command = [*launcher, BENCH, "--model", model, "--rounds", "1", *arguments]
    # Open MPI waits a second or two before it ends a job in which a rank has failed.
    quick = ["env", "OMPI_MCA_odls_base_sigkill_timeout=0"]
    return subprocess.run([*quick, *command], capture_output=True, text=True, timeout=300)


def report_of(job):
    assert job.returncode == 0, job.stderr
    return json.loads(job.stdout)


def test_a_profile_of_format_1_is_replayed_with_its_timing():
    job = bench(PROFILE, "--bucket-mb", "0.5,25MiB", "--wire-dtype", "bf16", "--json", size=3)
    report = report_of(job)
    assert (report["bytes"], report["backward_ms"]) == (BYTES, 12.5)
    assert report["wire_bytes"] == (BYTES + 2 * 1000 * 256) // 2 + 2 * 64
    # Each pair of type and wire type has buckets of its own.
    assert [(s["bucket_mb"], s["buckets"]) for s in report["sizes"][:2]] == [(0.5, 5), (25, 3)]
    for size in report["sizes"]:
        assert size["exposed_ms"] == pytest.approx(size["step_ms"]["median"] - 12.5)
        assert size["exposed_ms"] > 0
        assert size["predicted_ms"] > 12.5
    fastest = min(report["sizes"], key=lambda size: size["step_ms"]["median"])
    assert report["best"][0] == fastest["bucket_mb"]
    assert "[####" in job.stderr


@pytest.mark.parametrize(
    "content",
    [
        ("My model;;\r\n\r\n" + CLEAN.upper().replace(",", ";").replace(".5", ",5")).encode(
            "utf-8-sig"
        ),
        CLEAN.replace(",", "\t").replace("\n", "\t\t\r\n").encode("utf-16"),
    ],
)
def test_a_profile_saved_by_a_spreadsheet_reads_the_same(content, tmp_path):
    (tmp_path / "p.csv").write_bytes(content)
    report = report_of(bench(tmp_path / "p.csv", "--bucket-mb", "1", "--json"))
    assert (report["gradients"], report["bytes"], report["backward_ms"]) == (5, BYTES, 12.5)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_cell_keeps_its_letters_in_any_encoding(encoding, tmp_path):
    name = "größe.層.\U0001d464"  # the last takes two units of UTF-16
    (tmp_path / "p.csv").write_text(f"\ufeffname,shape\na,{name}\n", encoding=encoding)
    job = bench(tmp_path / "p.csv")
    assert job.returncode != 0 and name in job.stderr


def test_the_command_replays_typed_shapes_and_plots(tmp_path, capfd):
    (tmp_path / "p.csv").write_text('a,[8, 3]\nb,"(5,)"\nc, torch.Size([2, 2])\nd,7 X 2\ne,[]\n')
    arguments = ["--model", tmp_path / "p.csv", "--backward-ms", 3, "--plot", tmp_path / "p.svg"]
    assert _cli.main(["bench", *map(str, arguments), "--rounds", "1"]) == 0
    output = capfd.readouterr().out
    assert "5 gradients, 192 B, backward 3.0 ms" in output
    assert "bucket_cap_mb=" in output
    assert "backward alone" in (tmp_path / "p.svg").read_text()


def test_any_name_is_recorded_and_replayed(tmp_path):
    names = ["a\nb", "a\rb", "a\r\nb", "a", "a ", " ", "#a", "=a", "'a", "a(", '"', 'a",\n"b', "\0"]
    names += ["ax", "a\u00d7", "a;b|c\td", "brigade profile 2", "name", "\u00a0#"]
    model = torch.nn.Module()
    for name in names:
        model.register_parameter(name, torch.nn.Parameter(torch.ones(3)))
    brigade.record_profile(model, lambda: sum(model.parameters()).sum(), tmp_path / "p.csv")
    rows = list(csv.reader(io.StringIO((tmp_path / "p.csv").read_bytes().decode(), newline="")))
    assert [row[0].removeprefix("'") for row in rows[2:]] == names
    report = report_of(bench(tmp_path / "p.csv", "--bucket-mb", "1", "--json"))
    assert report["gradients"] == len(names)


def test_odd_names_in_format_1_and_stray_quotes_lose_no_row(tmp_path):
    text = CLEAN.replace("stem.", "stem(").replace("norm.weight", '"norm\nweight"')
    (tmp_path / "p.csv").write_text('"A title\n' + text.replace("12.5", "1e-320"))
    report = report_of(bench(tmp_path / "p.csv", "--bucket-mb", "1", "--json"))
    assert (report["gradients"], report["bytes"]) == (5, BYTES)


def test_times_of_any_size_are_stretched(tmp_path):
    (tmp_path / "p.csv").write_text("name,shape,ready_ms\na,3,1e-310\nb,3,0\n")
    job = bench(tmp_path / "p.csv", "--bucket-mb", "1", "--backward-ms", "2000e-3", "--json")
    assert report_of(job)["backward_ms"] == 2


def test_both_commands_take_every_option_in_the_manual(capsys):
    manual = (Path(__file__).parents[2] / "docs/reference/buckets.md").read_text()
    rows = re.findall(r"^\| (`-.*?) \| (.*)", manual, re.MULTILINE)
    assert len(rows) >= 10
    with pytest.raises(SystemExit):
        _cli.main(["bench", "--help"])
    ours, its = capsys.readouterr().out, bench(PROFILE, "--help", size=0).stdout
    for options, meaning in rows:
        for option in re.findall("`(.*?)`", options):
            assert re.search(rf"[ \[]{option}\b", ours), option
            assert "Only for `brigade bench`" in meaning or option in its, option


def test_the_command_draws_no_progress_if_told_so(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    arguments = "--model", PROFILE, "--rounds", 1, "--bucket-mb", 1, "--plot", tmp_path / "p.svg"
    for flags in ([], ["--no-progress"]):
        assert _cli.main(["bench", *map(str, arguments), *flags]) == 0
        assert ("[####" in capfd.readouterr().err) == (not flags)


@pytest.mark.parametrize(("launcher", "words"), [("'", "No closing quot"), ("true", "not pass on")])
def test_a_launcher_that_is_none_is_refused(launcher, words, tmp_path, capsys):
    assert _cli.main(["bench", "--mpirun", launcher, "--plot", str(tmp_path / "p.svg")]) == 1
    assert words in capsys.readouterr().err


def test_a_shipped_profile_is_the_real_model():
    job = bench("ResNet-50", "--bucket-mb", "25", "--backward-ms", "1", "--json")
    assert (report_of(job)["gradients"], report_of(job)["bytes"]) == (161, 4 * 25_557_032)


@pytest.mark.parametrize(
    ("content", "size", "words"),
    [
        (CLEAN.replace("512x512", "512xx"), 2, 'line 5: "512xx" is not a shape'),
        (CLEAN.replace("head.bias", "norm.weight"), 0, "line 7: norm.weight is on line 4 too"),
        (CLEAN.replace("8.125", "soon"), 0, 'line 5: ready_ms is "soon"'),
        (CLEAN.replace("profile 1", "profile 2"), 0, "format 2"),
        ('a,3\nb,"2,304"\n', 0, "line 2: the shape"),
        ("a,3\n", 0, "--backward-ms"),
        ('"a\nb",3\nc,x\n', 0, 'line 3: "x" is not a shape'),
        ("a,b" + '"' * 2_000_000, 0, "is not a shape"),
        ("".join(f"t{i},1e12\n" for i in range(300)), 0, "line 251: the tensors so far have more"),
        (CLEAN, 0, "Launch it as: mpirun -np 2 brigade-bench --model"),
        (CLEAN.replace("512x512", "900000x1000000"), 2, "for each of 2 ranks, and their host has"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_bad_input_is_refused_with_its_cause(content, size, words, tmp_path):
    (tmp_path / "p.csv").write_text(content)
    job = bench(tmp_path / "p.csv", size=size)
    assert job.returncode == 2
    assert job.stderr.count(words) == 1 and len(job.stderr) < 2000, job.stderr[:2000]
