"""Find the best bucket size for a model, and plot it.

Runs brigade-bench under mpirun, which replays the model's gradients through the engine.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from brigade._C import UsageError

EXAMPLE = """
brigade bench --model resnet50 --bucket-mb 1,5,25,100
brigade bench --model mine.csv -n 16 --mpirun "mpirun --hostfile hosts" --wire-dtype bf16
"""

# brigade-bench's own options, which it checks.
_PASSED_ON = {
    "--model": "resnet50 (the default), bert-base, gpt2, or a profile's CSV file",
    "--bucket-mb": "the sizes to try, in MiB unless a unit is given (default: 1,5,25,100)",
    "--backward-ms": "how long backward takes, in place of the profile's time",
    "--device": "cpu or cuda",
    "--dtype": "the gradients' type, in place of the profile's: fp32, fp64, fp16 or bf16",
    "--wire-dtype": "the type that they travel in: fp16 or bf16",
    "--transport": "auto, shm, mpi or hierarchical",
    "--rounds": "timed steps for each size",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", "--ranks", type=int, default=2, help="how many (default: 2)")
    for option, meaning in _PASSED_ON.items():
        parser.add_argument(option, help=meaning)
    parser.add_argument("--idle", action="store_true", help="sleep through backward, not spin")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--no-progress", action="store_true", help="draw no progress bar")
    parser.add_argument("--plot", type=Path, default="bucket-sizes.png", help="a PNG, SVG or PDF")
    parser.add_argument("--mpirun", default="mpirun", help="the launcher, with its options")
    parser.set_defaults(model="resnet50")


def run(arguments: argparse.Namespace) -> int:
    if arguments.ranks < 1:
        raise UsageError(f"--ranks must be positive, but it is {arguments.ranks}.")
    if arguments.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"--plot must end in .png, .svg or .pdf, but it is {arguments.plot}.")
    if not os.access(arguments.plot.parent, os.W_OK):
        raise UsageError(f"cannot write the plot into {arguments.plot.parent}.")

    command = [*_launcher(arguments.mpirun), "-np", str(arguments.ranks), _program(), "--json"]
    for option in _PASSED_ON:
        if (value := getattr(arguments, option[2:].replace("-", "_"))) is not None:
            command += [option, value]
    command += ["--idle"] * arguments.idle
    command += ["--no-progress"] * (arguments.no_progress or not sys.stderr.isatty())
    job = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if job.returncode != 0:
        print(job.stdout, end="", file=sys.stderr)
        return job.returncode

    # A launcher may print lines of its own around it.
    try:
        report, _ = json.JSONDecoder().raw_decode(job.stdout, job.stdout.index("{\n"))
    except ValueError:
        raise UsageError(
            f"{arguments.mpirun!r} did not pass on brigade-bench's report as it was. It printed: "
            f"{job.stdout[:200]!r}"
        ) from None
    print(json.dumps(report, indent=1) if arguments.json else report["table"].rstrip(), flush=True)
    _plot(report, arguments.plot)
    print(f"The plot is in {arguments.plot}.", file=sys.stderr)
    return 0


def _launcher(text: str) -> list[str]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise UsageError(f"--mpirun is not a command line: {error}.") from None
    if not words or shutil.which(words[0]) is None:
        raise UsageError(f"there is no {text!r}. Install MPI, or name its launcher with --mpirun.")
    # Open MPI refuses more ranks than cores, and binds a rank's threads to one core.
    os.environ.setdefault("OMPI_MCA_rmaps_base_oversubscribe", "1")
    os.environ.setdefault("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe")
    os.environ.setdefault("OMPI_MCA_hwloc_base_binding_policy", "none")
    os.environ.setdefault("PRTE_MCA_hwloc_default_binding_policy", "none")
    return words


def _program() -> str:
    """The brigade-bench of this package's checkout, or else one beside Python or on PATH."""
    checkout = Path(__file__).parent / "../../../../build/bin"
    folders = [str(checkout.resolve()), str(Path(sys.executable).parent), *os.get_exec_path()]
    if (found := shutil.which("brigade-bench", path=os.pathsep.join(folders))) is None:
        raise UsageError("there is no brigade-bench. Install MPI, and then build brigade again.")
    return found


def _plot(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, and every command loads this module

    *sizes, auto = report["sizes"]
    sizes.sort(key=lambda size: size["bucket_mb"])
    megabytes = [size["bucket_mb"] for size in sizes]
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(f"{report['model']} on {report['ranks']} ranks", parse_math=False)
    step, bus = figure.subplots(1, 2)
    for axes, key, title in ((step, "step_ms", "step, ms"), (bus, "bus_gb_per_s", "bus GB/s")):
        low, median, high = ([size[key][q] for size in sizes] for q in ("low", "median", "high"))
        axes.plot(megabytes, median, "o-", label="median and quartiles")
        axes.fill_between(megabytes, low, high, alpha=0.2)
        axes.axhline(auto[key]["median"], color="tab:green", label='"auto"')
        axes.set(xscale="log", xlabel="bucket size, MiB", ylabel=title)
        axes.set_xticks(megabytes, [f"{size:g}" for size in megabytes])
        axes.minorticks_off()
    step.plot(megabytes, [size["predicted_ms"] for size in sizes], "x--", label="cost model")
    step.axhline(report["backward_ms"], color="grey", linestyle=":", label="backward alone")
    step.legend()
    bus.set_ylim(bottom=0)
    figure.savefig(path)
