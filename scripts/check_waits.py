"""Takes out each of the engine's stream waits in turn, and fails if the tests do not notice.

    scripts/torch-versions 2.13 -- python3 scripts/check_waits.py [WORD...]

It edits the sources, so that one build serves all cases, and therefore belongs in such a copy.
Nothing else should run meanwhile, because a test that runs out of time counts as having noticed.
With WORDs it tries only the waits whose places hold one, such as "leased.cpp".
"""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CALLS = r"[>.](?:block\(\w|record_stream\(|block_current_stream\(|fence\()|add_reader\(\w+->"
CALLS += r"|order_?->begin\(|follow_future\(\*"
# A statement on a line of its own, or the body of a function of one line.
WAIT = re.compile(rf"^( +(?:void .*? \{{ )?)(?=\w)(?=.*(?:{CALLS}))(.*;.*)$")
ONLY_ON_THE_HOST = "transport/hierarchical"

ENGINE = ["timeout", "600", "build/bin/cuda-tests", "--abort"]
TORCH = ["scripts/simulate-gpus", "8", "python", "-m", "pytest", "-xq", "--timeout=120"]


def make_waits_optional() -> list[str]:
    """Returns their places. A process leaves out the one that WAIT_TO_DROP names."""
    places = []
    for file in sorted((ROOT / "engine").rglob("*.cpp")):
        lines = file.read_text().splitlines()
        found = [at for at, line in enumerate(lines) if WAIT.match(line)]
        if not found or ONLY_ON_THE_HOST in str(file):
            continue
        for at in found:
            places.append(place := f"{file.relative_to(ROOT)}:{at + 1}")
            guard = f'if (!getenv("WAIT_TO_DROP") || strcmp(getenv("WAIT_TO_DROP"), "{place}"))'
            lines[at] = WAIT.sub(rf"\1{guard} \2", lines[at])
        file.write_text("\n".join(["#include <cstdlib>", "#include <cstring>", *lines, ""]))
    return places


def is_noticed(place: str) -> bool:
    parts = ["backend"] if "/backend/" in place else ["streams", "order", "state"]
    on_torch = [
        *TORCH,
        *(f"tests/cuda/test_gpu_{part}.py" for part in parts),
        "tests/cuda/test_gpu.py",
    ]
    env = {**os.environ, "WAIT_TO_DROP": place}
    for command in [on_torch] if place.startswith("engine/torch") else [ENGINE, on_torch]:
        run = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
        if run.returncode != 0:
            output = run.stdout + run.stderr
            cause = re.search(r"simulated GPUs: .*|^FAILED .*|^.*FAILED:", output, re.MULTILINE)
            print(f"{place}: {cause[0][:150] if cause else 'a test fails'}", flush=True)
            return True
    print(f"{place}: NO TEST FAILS", flush=True)
    return False


def main() -> int | str:
    if ROOT.parent.name != "build-torch":
        return __doc__
    places = make_waits_optional()
    subprocess.run(["scripts/setup"], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
    chosen = [place for place in places if any(word in place for word in sys.argv[1:] or [""])]
    with ThreadPoolExecutor(3) as pool:
        control, *results = pool.map(is_noticed, ["the control", *chosen])
    return "the tests fail with every wait in place." if control else int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
