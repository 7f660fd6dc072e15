"""What `brigade report` takes for a long run: time, memory, size, and time in a browser.

Example:
  python bench/report.py

It writes a folder with the `grad` of every tensor at every tenth step, a loss and a learning rate
at every step, and the times of 8 ranks. One record has a spike, which the page must still draw. The
page is usable once the charts on the first screen are drawn. It needs Debian's
chromium-headless-shell, or chromium.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from playwright.sync_api import Page, sync_playwright

from brigade._monitor import files

EVERY = 10
RANKS = 8
SPIKE = 1000.0

random = np.random.default_rng(0)


def name_of(tensor: int) -> str:
    return f"blocks.{tensor // 10}.linear{tensor % 10}.weight"


def records(steps: int, tensors: int, spike: tuple[int, int]) -> Iterator[str]:
    sizes = random.uniform(0.01, 1, tensors)
    names = [*map(name_of, range(tensors)), "(all)"]
    for step in range(EVERY, steps + 1, EVERY):
        norms = sizes * step**-0.2 * random.lognormal(0, 0.2, tensors)
        if step == spike[0]:
            norms[spike[1]] = SPIKE
        for name, norm in zip(names, [*norms.tolist(), np.linalg.norm(norms)], strict=True):
            figures = f"{-norm / 70:.9g},{norm / 60:.9g},{norm / 9e4:.9g},{norm:.9g}"
            yield f'{step},{name},grad,,{figures},0.000244140625,0,0,"[1024, 1024]",float32\n'


def scalars(steps: int) -> Iterator[str]:
    for step in range(1, steps + 1):
        yield f"{step},loss,{2 + 9 * step**-0.3 + random.normal(0, 0.05):.9g}\n"
        yield f"{step},lr,{3e-4 * min(step / 1000, 1.01 - step / steps):.9g}\n"


def timings(steps: int) -> Iterator[str]:
    for step in range(EVERY, steps + 1, EVERY):
        own = random.normal([30, 60], 1, (RANKS, 2))
        own[5, 0] += 40 * (0.4 < step / steps < 0.6)
        slowest = own.sum(1).max()
        for rank, (before, backward) in enumerate(own):
            times = slowest + 8, before, backward, 8, slowest - before - backward
            yield f"{step},{rank},host{rank // 4},{','.join(f'{ms:.6g}' for ms in times)}\n"


def write(path: Path, lines: Iterable[str]) -> None:
    with path.open("w") as file:
        file.write(",".join(files.COLUMNS[path.name]) + "\n")
        file.writelines(lines)


def build(folder: Path) -> tuple[float, float]:
    """The command's seconds and its peak of MiB, with Python's start and the import of torch."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "brigade", "report", str(folder)]
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
    if status != 0:
        sys.exit("brigade report failed.")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def explore(tab: Page, page: Path, spike: tuple[int, int]) -> tuple[float, float]:
    """The seconds until the page is usable, and those of a zoom."""
    start = time.perf_counter()
    tab.goto(page.as_uri())
    tab.wait_for_selector("body[aria-busy=false] .chart svg")
    usable = time.perf_counter()
    tab.fill("#first", str(spike[0] // 2))
    tab.press("#first", "Enter")
    tab.wait_for_selector("body[aria-busy=false]")
    zoomed = time.perf_counter()

    tab.click("#all")
    tab.fill("#filter", name_of(spike[1]))
    tab.wait_for_selector("body[aria-busy=false] .layer:not([hidden]) .chart svg")
    curve = tab.locator(".layer:visible .chart").evaluate("chart => chart.data[0]")
    if (spike[0], SPIKE) not in zip(curve["x"], curve["y"], strict=True):
        sys.exit(f"The spike at step {spike[0]} is not drawn.")
    return usable - start, zoomed - usable


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--tensors", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, help="a new folder, to keep the run and its page in")
    options = parser.parse_args()
    if options.steps < 10 * EVERY or min(options.tensors, options.rounds) < 1:
        parser.error(f"it takes at least {10 * EVERY} steps, one tensor and one round.")
    if options.out and options.out.exists():
        parser.error(f"{options.out} is there already.")
    if not (program := shutil.which("chromium-headless-shell") or shutil.which("chromium")):
        parser.error("it needs a browser: apt-get install chromium-headless-shell")

    spike = options.steps * 31 // 100 // EVERY * EVERY + EVERY, options.tensors // 3
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        folder = (options.out or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        write(folder / files.STATS, records(options.steps, options.tensors, spike))
        write(folder / files.SCALARS, scalars(options.steps))
        write(folder / files.TIMINGS, timings(options.steps))
        page, rounds = folder / "report.html", []
        for _ in range(options.rounds):
            built = build(folder)
            with playwright.chromium.launch(executable_path=program) as browser:
                shown = explore(browser.new_page(offline=True), page, spike)
            rounds.append((*built, page.stat().st_size / 1e6, *shown))

    titles = "built, s", "peak memory, MiB", "page, MB", "usable, s", "a zoom, s"
    for title, figures in zip(titles, zip(*rounds, strict=True), strict=True):
        spread = f"({min(figures):.2f} to {max(figures):.2f})"
        print(f"{title:<17} {statistics.median(figures):7.2f} {spread}")
    print("The spike is drawn.")


if __name__ == "__main__":
    main()
