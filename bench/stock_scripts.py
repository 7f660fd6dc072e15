"""Trains the scripts of tests/run/scripts with stock torchrun, and unedited with `brigade run`.

Example:
  python bench/stock_scripts.py like_nanogpt with_trainer

It prints a table of the median step in milliseconds, on two ranks of one thread each. It fails if a
run did not use brigade, or did not reach stock's weights.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

SCRIPTS = Path(__file__).resolve().parents[1] / "tests/run/scripts"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
MPIRUN = ["mpirun", "-np", "2", "--oversubscribe", "--bind-to", "none"]
RUN = ["-m", "brigade", "run"]
WAYS = {
    "stock": TORCHRUN,
    "`-n 2`": [sys.executable, *RUN, "-n", "2"],
    "mpirun": [*MPIRUN, sys.executable, *RUN],
    "torchrun": [*TORCHRUN, "-m", "--", "brigade", "run"],
    "`-n 2 --optim`": [sys.executable, *RUN, "-n", "2", "--optim"],
}


def train(way: str, script: str, options: list[str]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        job = subprocess.run(
            [*WAYS[way], str(SCRIPTS / f"{script}.py"), "--out", f"{folder}/result", *options],
            env={**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
            capture_output=True,
            text=True,
        )
        if job.returncode != 0:
            raise SystemExit(f"{job.stderr}\n{script} failed under {way}.")
        return torch.load(f"{folder}/result")


def verify(way: str, script: str, ours: Any, stock: Any) -> None:
    if "brigade" not in ours["wrapper"] or (ours["backend"], ours["ranks"]) != ("gloo", 2):
        raise SystemExit(f"{script} did not run on brigade under {way}.")
    # The mean of two ranks has stock's bits. A fused kernel rounds in another order than torch.
    tolerance = 1e-3 if "--optim" in way else 0
    torch.testing.assert_close(
        ours["weights"],
        stock["weights"],
        rtol=tolerance,
        atol=tolerance,
        msg=lambda text: f"{script} under {way}: {text}",
    )


def main() -> None:
    known = sorted(p.stem for p in SCRIPTS.glob("*.py") if p.stem.startswith(("like_", "with_")))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("scripts", nargs="*", metavar="SCRIPT", help=", ".join(known))
    parser.add_argument("--width", default="384", help="of the models (default: %(default)s)")
    parser.add_argument("--steps", default="30", help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=1, help="runs of each, in turn (default: 1)")
    arguments = parser.parse_args()
    if unknown := set(arguments.scripts) - set(known):
        parser.error(f"there is no script {unknown.pop()}. Choose from: {', '.join(known)}")

    print(f"| script | {' | '.join(WAYS)} |\n{'|---' * (len(WAYS) + 1)}|")
    options = ["--width", arguments.width, "--steps", arguments.steps]
    for script in arguments.scripts or known:
        steps: dict[str, list[float]] = {way: [] for way in WAYS}
        for _ in range(arguments.rounds):
            results = {way: train(way, script, options) for way in WAYS}
            for way, result in results.items():
                if way != "stock":
                    verify(way, script, result, results["stock"])
                steps[way].append(result["step"] * 1000)
        cells = (f"{statistics.median(times):.0f}" for times in steps.values())
        print(f"| {script} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
