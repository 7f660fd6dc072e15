"""The report's page, in a real browser. Each test also fails on a console error or a request."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import browser

from brigade import _cli
from brigade._monitor import files

VERSION_1 = Path(__file__).parent / "run-1"


def write(folder, name, rows):
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / name).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([files.COLUMNS[name], *rows])


def record(step, name, norm, kind="grad"):
    return step, name, kind, "", 0, 1, 0.5, norm, 0, 0, 0, "[1]", "float32"


def opened(*folders):
    assert _cli.main(["report", *map(str, folders)]) == 0
    return browser.opened(folders[0] / "report.html")


def chart_of(page, selector):
    chart = page.tab.locator(f"{selector} .chart")
    chart.scroll_into_view_if_needed()
    page.settle()
    return chart


def drawn(page, selector, what="curve"):
    """The traces that the library has drawn in that chart."""
    traces = chart_of(page, selector).evaluate("chart => chart.data")
    return [trace for trace in traces if trace.get("meta", {}).get("is") == what]


def steps_in_view(page, selector):
    return chart_of(page, selector).evaluate("chart => chart.layout.xaxis.range")


def point_at(page, selector, step):
    """Moves the mouse to that step."""
    first, last = steps_in_view(page, selector)
    box = page.tab.locator(f"{selector} .nsewdrag").first.bounding_box()
    x = box["x"] + box["width"] * (step - first) / (last - first)
    page.tab.mouse.move(x, box["y"] + box["height"] / 2, steps=3)


def tip_at(page, selector, step):
    point_at(page, selector, step)
    page.tab.wait_for_selector(f"#tip:visible:has-text('step {step:,}:')")
    return page.text("#tip")


def figure(name):
    return f"#overview figure:has(b:text-is('{name}'))"


def layer(name):
    return f".layers tr:visible:has(.name:text-is('{name}'))"


def test_a_folder_of_format_1_has_alerts_then_norms_then_heat_maps(tmp_path, capsys):
    run = shutil.copytree(VERSION_1, tmp_path / "run")
    with opened(run) as page:
        assert capsys.readouterr().out == f"{run / 'report.html'}\n"
        headings = page.tab.locator("h2").all_inner_texts()
        assert headings == ["Alerts", "The whole model", "Norms by layer", "Updates"]
        nan, spike = page.rows("#alerts")
        words = "rank 0 produced a NaN, first in the gradient of hidden.weight."
        assert nan == ["8", "not finite", "0", words] and spike[:3] == ["7", "spike", ""]
        hidden, size = ([row[0], *row[2:]] for row in page.rows(".layers"))
        assert hidden[:2] == ["hidden.weight", "not finite"]
        assert size == ["größe.weight", "7.77", "3.82e3", "7", "492", "0.0%"]

        (curve,) = drawn(page, figure("grad"))
        assert curve["y"] == pytest.approx([3.75788506, 4866.89687, 10.410863], rel=1e-5)
        assert [marks["x"] for marks in drawn(page, figure("grad"), "alert")] == [[7, 8]]
        assert [marks["x"] for marks in drawn(page, figure("grad"), "bad")] == [[8]]
        assert words in tip_at(page, figure("grad"), 8)

        (heat,) = drawn(page, ".maps figure:has-text('größe')", "shares")
        # At the second step, 6 of its 16 updates are near -0.5 and 10 near 0.5.
        shares = {y: 10 ** row[1] for y, row in zip(heat["y"], heat["z"], strict=True)}
        shares = {y: share for y, share in shares.items() if share > 1e-3}
        assert shares == pytest.approx({-0.5: 6 / 16, 0.5: 10 / 16}, rel=0.08)
        assert page.tab.locator(".maps figure:has-text('größe') image").count() == 1


def test_a_long_run_keeps_its_spikes_and_can_be_zoomed_and_filtered(tmp_path, monkeypatch):
    monkeypatch.setattr("brigade._report.charts._LAYER_POINTS", 300)
    steps, names = range(1, 20_001), ["(all)", "blocks.0.bias", "blocks.1.weight", "head.weight"]
    odd = {(13_337, "head.weight"): 1000.5, (13_337, "(all)"): 1000.5, (777, "head.weight"): 0.25}
    rows = (record(s, name, odd.get((s, name), 1.5 + s % 2)) for s in steps for name in names)
    write(tmp_path, files.STATS, rows)
    write(tmp_path, files.SCALARS, ((s, name, s) for s in steps for name in ("lr", "loss")))
    write(tmp_path, files.ALERTS, [(13_337, "spike", "head.weight", "[1, 2]", "a bad batch.")])
    with opened(tmp_path) as page:
        assert "Steps 1 to 20,000, 80,000 records." in page.text()
        assert page.tab.locator("#overview b").all_inner_texts() == ["loss", "grad", "lr"]
        (whole,), (head,) = drawn(page, figure("grad")), drawn(page, layer("head.weight"))
        assert len(whole["x"]) < 1000 and (13_337, 1000.5) in zip(
            whole["x"], whole["y"], strict=True
        )
        assert len(head["x"]) <= 100
        assert {(13_337, 1000.5), (777, 0.25)} < set(zip(head["x"], head["y"], strict=True))

        point_at(page, figure("loss"), 5000)
        page.tab.mouse.down()
        point_at(page, figure("loss"), 10_000)
        page.tab.mouse.up()
        for chart in figure("grad"), layer("head.weight"):
            assert steps_in_view(page, chart) == pytest.approx([5000, 10_000], abs=200)
        chart_of(page, figure("grad")).dblclick()
        assert steps_in_view(page, figure("loss")) == pytest.approx([0, 20_000], abs=300)
        page.tab.click("#alerts .step")
        assert drawn(page, figure("loss"))[0]["y"] == list(range(13_237, 13_438))
        page.tab.click("#all")
        assert steps_in_view(page, figure("loss")) == pytest.approx([0, 20_000], abs=300)

        page.tab.check(f"{figure('loss')} .log")
        assert chart_of(page, figure("loss")).evaluate("c => c.layout.yaxis.type") == "log"
        page.tab.check("#oddest")
        assert page.rows(".layers")[0][0] == "head.weight"
        page.tab.uncheck("#oddest")
        for text, found in ("WEIGHT", names[2:]), ("blocks.*.bias head", names[1::2]), ("(", []):
            page.tab.fill("#filter", text)
            assert [row[0] for row in page.rows(".layers")] == found


def test_runs_are_overlaid_under_distinct_labels(tmp_path):
    folders = [tmp_path / "a/run", tmp_path / "a/run/previous-1", tmp_path / "b/run"]
    for level, folder in enumerate(folders, 1):
        write(folder, files.STATS, [record(step, "w", level) for step in (1, 2)])
        write(folder, files.SCALARS, [(step, "loss", level) for step in range(1, 3 + level)])
    write(folders[1], files.ALERTS, [(2, "straggler", "", "[3]", "step 2: rank 3 is slow.")])
    with opened(*folders) as page:
        labels = page.tab.locator("header b").all_inner_texts()
        assert labels == ["a/run", "a/run/previous-1", "b/run"]
        assert page.rows("#alerts") == [[labels[1], "2", "straggler", "3", "rank 3 is slow."]]
        losses = drawn(page, figure("loss"))
        assert [curve["y"] for curve in losses] == [[1] * 3, [2] * 4, [3] * 5]
        assert len({curve["line"]["color"] for curve in losses}) == 3
        assert "b/run, step 3: 3" in tip_at(page, figure("loss"), 3)

        page.tab.get_by_label(labels[1]).uncheck()
        assert [curve["y"] for curve in drawn(page, layer("w"))] == [[1, 1], [3, 3]]
        assert page.rows("#alerts") == []


def timings(ranks, delay):
    """A step takes 100 ms, and `delay(step, rank)` more before and in backward."""
    for step in range(10, 410, 10):
        own = np.array([delay(step, rank) for rank in range(ranks)]) + np.array([30, 60])
        slowest = own.sum(1).max()
        for rank, (before, backward) in enumerate(own):
            waiting = slowest - before - backward
            yield step, rank, f"host{rank // 2}", slowest + 10, before, backward, 10, waiting


def test_time_by_rank_tells_who_is_late_in_what_and_when(tmp_path):
    def delay(step, rank):
        return 100 * (rank == 1 and 100 < step <= 200), 25 * (rank == 250 and step > 300)

    write(tmp_path, files.STATS, [record(1, "w", 1)])
    write(tmp_path, files.TIMINGS, timings(300, delay))
    with opened(tmp_path) as page:
        assert "300 ranks." in page.text("header")
        assert page.text("#findings").splitlines() == [
            "Rank 1 on host0 is late before backward by 100.0 ms, 50% of the step, "
            "in steps 101 to 200.",
            "Rank 250 on host125 is late in backward by 25.0 ms, 20% of the step, "
            "in steps 301 to 400.",
        ]
        rows = {row[0]: row[1:] for row in page.rows(".times")}
        assert len(rows) == 32 and "The 32 of 300 ranks" in page.text()
        assert rows["1"] == ["host0", "131.2", "55.0", "60.0", "10.0", "6.2", "", "before backward"]
        assert [rank for rank, row in rows.items() if row[-1]] == ["1", "250"]
        (heat,) = drawn(page, "figure:has-text('Late in backward')", "late")
        late = {name: row for name, row in zip(heat["y"], heat["z"], strict=True) if any(row)}
        assert late == {"rank 250": [0] * 30 + [20] * 10}


def test_jitter_and_a_checkpoint_make_no_rank_late(tmp_path):
    def delay(step, rank):
        return random.uniform(0, 6) + 900 * (rank == 0 and step % 100 == 0), random.uniform(0, 6)

    random = np.random.default_rng(0)
    write(tmp_path, files.STATS, [])
    write(tmp_path, files.TIMINGS, timings(2, delay))
    with opened(tmp_path) as page:
        assert page.text("#findings") == ""
        assert [row[-1] for row in page.rows(".times")] == ["", ""]


def test_names_stay_text(tmp_path):
    name = """<!--<script></script><img src=x onerror="alert(1)"><b>$x^2$ %{y} {{ 1 }} &amp;"""
    run, other = tmp_path / name.replace("/", ""), tmp_path / "other"
    kinds = "grad", "<u>"
    write(run, files.STATS, [record(1, n, 2, k) for n in (name, "'=1+1", "(all)") for k in kinds])
    write(run, files.HISTOGRAMS, [(1, name, "<u>", *[1] * 31)])
    write(run, files.SCALARS, [(1, name, 2)])
    write(run, files.TIMINGS, [(1, 0, name, 4, 1, 1, 1, 1)])
    write(run, files.ALERTS, [(1, "<u>", name, name, name)])
    write(other, files.STATS, [])
    with opened(run, other) as page:
        assert "other No step has been recorded yet." in page.text("header")
        assert page.rows("#alerts") == [[run.name, "1", "<u>", name, name]]
        assert page.tab.locator("#overview b").all_inner_texts() == ["grad", "<u>", name]
        assert page.rows(".times")[0][1] == page.text(".maps .name") == name
        assert [row[0] for row in page.rows(".layers")] == [name, "=1+1"]
        assert f"{run.name}, step 1: {name}" in tip_at(page, figure("grad"), 1)
        assert page.tab.locator("img, u").count() == 0


def test_a_run_with_no_step_says_so(tmp_path):
    write(tmp_path, files.STATS, [])
    with opened(tmp_path) as page:
        assert page.text().split("\n")[-1] == "None."
        assert "No step has been recorded yet." in page.text()


def test_the_browser_notices_errors_and_requests(tmp_path):
    path = tmp_path / "page.html"
    path.write_text("<img src='missing.png'><script>unknown()</script>")
    with pytest.raises(AssertionError) as faults, browser.opened(path):
        pass
    assert "a request for" in str(faults.value) and "unknown is not defined" in str(faults.value)
