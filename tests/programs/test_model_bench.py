"""brigade-bench --model, and the `brigade bench` that launches it."""

import json
import subprocess
from pathlib import Path

import pytest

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


def test_the_command_replays_typed_shapes_and_plots(tmp_path, capfd):
    (tmp_path / "p.csv").write_text('a,[8, 3]\nb,"(5,)"\nc, torch.Size([2, 2])\nd,7 X 2\ne,[]\n')
    arguments = ["--model", tmp_path / "p.csv", "--backward-ms", 3, "--plot", tmp_path / "p.svg"]
    assert _cli.main(["bench", *map(str, arguments), "--rounds", "1"]) == 0
    output = capfd.readouterr().out
    assert "5 gradients, 192 B, backward 3.0 ms" in output
    assert "bucket_cap_mb=" in output
    assert "backward alone" in (tmp_path / "p.svg").read_text()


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
        (CLEAN, 0, "Launch it as: mpirun -np 2 brigade-bench --model"),
        (CLEAN.replace("512x512", "900000x1000000"), 2, "for each of 2 ranks, and their host has"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_bad_input_is_refused_with_its_cause(content, size, words, tmp_path):
    (tmp_path / "p.csv").write_text(content)
    job = bench(tmp_path / "p.csv", size=size)
    assert job.returncode == 2
    assert job.stderr.count(words) == 1, job.stderr
