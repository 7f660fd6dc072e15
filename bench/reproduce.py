"""Measures every table of docs/performance.md, and draws its plot. Run nothing else meanwhile.

Examples:
  scripts/benchmark --mpich /opt/mpich
  scripts/benchmark buckets steps

The tables go to standard output, and with the plot and the raw figures into --out.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parents[1]
SIZES = ["4KiB", "16KiB", "64KiB", "1MiB", "4MiB", "25MiB", "100MiB"]
MODELS = {"resnet50": "ResNet-50", "transformer": "transformer", "mlp": "MLP", "gpt2": "GPT-2"}

# Each MPI is run with each of its settings, and its best at each size counts.
OPEN_MPI_SETTINGS: list[dict[str, str]] = [{}]
OPEN_MPI_SETTINGS += [
    {"OMPI_MCA_coll_tuned_use_dynamic_rules": "1", "OMPI_MCA_coll_tuned_allreduce_algorithm": ring}
    for ring in ("4", "5")  # plain and segmented
]
MPICH_SETTINGS = [{}, {"MPIR_CVAR_ALLREDUCE_INTRA_ALGORITHM": "reduce_scatter_allgather"}]

Row = Sequence[object]
Medians = dict[str, float]


def table(heading: Row, rows: Iterable[Row]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (heading, *rows)]
    return "\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:]])


def micro(seconds: float) -> str:
    return f"{seconds * 1e6:,.{1 if seconds < 1e-4 else 0}f}"


def spread(quartiles: Sequence[float], digits: int = 0) -> str:
    return f"{quartiles[1]:,.{digits}f} ± {(quartiles[2] - quartiles[0]) / 2:.{digits}f}"


class Bench:
    def __init__(self, out: Path, mpich: Path | None) -> None:
        self.out = out
        self.mpich = mpich

    def run(
        self,
        *command: object,
        ranks: int = 2,
        mpich: bool = False,
        env: dict[str, str] | None = None,
    ) -> list[Any]:
        """Each line of JSON that a script of bench/ prints."""
        launcher = ["mpirun", "--oversubscribe", "--bind-to", "none"]
        if mpich:
            launcher = [f"{self.mpich}/bin/mpiexec"]
        words = [*launcher, "-np", str(ranks), sys.executable, *map(str, command)]
        print(*words, file=sys.stderr)
        job = subprocess.run(
            words,
            cwd=ROOT / "bench",
            env=os.environ | (env or {}),
            stdout=subprocess.PIPE,
            text=True,
        )
        if job.returncode != 0:
            raise SystemExit(f"{job.stdout}\nbenchmark: that command failed.")
        found = [json.loads(line) for line in job.stdout.splitlines() if line.startswith("{")]
        with (self.out / "raw.jsonl").open("a") as raw:
            print(json.dumps({"command": words, "env": env, "results": found}), file=raw)
        return found

    def sweep(self, sizes: list[str], *options: object, **how: Any) -> list[Medians]:
        lines = self.run("peers.py", "--sizes", *sizes, *options, **how)
        return [{name: times[1] for name, times in line["seconds"].items()} for line in lines]

    def step(self, model: str, *options: object, ranks: int = 2) -> dict[str, Any]:
        return self.run("step.py", "--json", "--model", model, *options, ranks=ranks)[0]

    def build_for_mpich(self) -> Path:
        build = ROOT / "build-mpich"
        options = ["-DBRIGADE_CUDA=OFF", "-DBRIGADE_TESTS=OFF", f"-DMPI_HOME={self.mpich}"]
        for command in (
            ["cmake", "-S", str(ROOT), "-B", str(build), "-G", "Ninja", *options],
            ["cmake", "--build", str(build), "--target", "brigade-peers"],
        ):
            subprocess.run(command, check=True, stdout=sys.stderr)
        return build

    def buckets(self) -> str:
        """A peer's figure is its time over brigade's, in the run that they shared."""
        tables = []
        for dtype in ("fp32", "bf16"):
            options = ["--dtype", dtype]
            first = self.sweep(SIZES, *options, "--peers", "gloo", "deepspeed")
            runs = {
                ("Open MPI, default", "MPI"): [first],
                ("Open MPI, tuned", "MPI"): [first]
                + [self.sweep(SIZES, *options, env=env) for env in OPEN_MPI_SETTINGS[1:]],
            }
            if self.mpich:
                options += ["--build", str(self.build_for_mpich())]
                runs["MPICH", "MPI"] = [
                    self.sweep(SIZES, *options, mpich=True, env=env) for env in MPICH_SETTINGS
                ]
            runs |= {("DeepSpeed", "deepspeed"): [first], ("Gloo", "gloo"): [first]}
            rows = []
            for i, (size, own) in enumerate(zip(SIZES, first, strict=True)):
                ratios = [
                    min(run[i][key] / run[i]["brigade"] for run in tried)
                    for (_, key), tried in runs.items()
                ]
                copies = f"{own['brigade'] / own['memcpy']:.2f}"
                rows.append([size, micro(own["brigade"]), copies, *(f"{r:.1f}" for r in ratios)])
            heading = [dtype, "brigade, µs", "× memcpy", *(name for name, _ in runs)]
            tables.append(table(heading, rows))
        return "\n\n".join(tables)

    def statistics(self) -> str:
        sizes = ["1MiB", "4MiB", "25MiB"]
        rows = []
        for dtype in ("fp32", "bf16"):
            times = self.sweep(sizes, "--statistics", "--dtype", dtype)
            rows.append([dtype, *(f"{t['statistics'] / t['brigade'] - 1:+.0%}" for t in times)])
        return table(["", *sizes], rows)

    def tensors(self) -> str:
        rows = []
        for count in (1000, 10_000, 100_000):
            seconds = self.sweep([f"{count * 256}B"], "--tensors", count)[0]["brigade"]
            rows.append([f"{count:,}", micro(seconds), f"{seconds / count * 1e6:.2f}"])
        return table(["tensors", "the bucket, µs", "each, µs"], rows)

    def backend(self) -> str:
        rows = []
        for line in self.run("backend.py"):
            row = [line["size"]]
            for ours, gloo in line["all_reduce"], line["all_reduce_async"]:
                row += [micro(ours), f"{gloo / ours:.1f}"]
            rows.append(row)
        return table(["tensor", "brigade, µs", "Gloo", "with `async_op`, µs", "Gloo"], rows)

    def steps(self) -> str:
        rows = []
        for batch, rounds in (("small", 60), ("large", 15)):
            results = {
                n: self.step(m, "--batch", batch, "--rounds", rounds) for m, n in MODELS.items()
            }
            overheads = {name: overheads_in(result) for name, result in results.items()}
            for name, (stock, backend, ours) in overheads.items():
                # A ratio to a figure that is lost in the noise would mean nothing.
                ratio = f"{stock[1] / ours[1]:.1f}" if ours[0] > 0 else "–"
                plain = spread(results[name]["none"]["step_ms"])
                rows.append([name, batch, plain, *map(spread, (stock, backend, ours)), ratio])
            if batch == "small":
                plot(overheads, self.out / "overhead.svg")
        heading = ["tuned stock", "stock on our backend", "brigade", "stock / brigade"]
        return table(["model", "batch", "no averaging, ms", *heading], rows)

    def alone(self) -> str:
        rows = []
        for model, name in MODELS.items():
            each = [
                self.step(model, "--alone", variant, "--rounds", 15)[variant]
                for variant in ("none", "gloo-5", "gloo-25", "backend", "brigade")
            ]
            each[1:3] = [min(each[1:3], key=lambda figures: figures["step_ms"][1])]
            rows.append(
                [name, *(f"{spread(f['step_ms'])} ms, {f['peak_mib']:,.0f} MiB" for f in each)]
            )
        return table(
            ["model", "no averaging", "tuned stock", "stock on our backend", "brigade"], rows
        )

    def whole_steps(self, model: str, *options: object, ranks: int = 2) -> dict[str, Any]:
        return self.run("optimizer.py", "--json", "--model", model, *options, ranks=ranks)[0]

    def optimizer(self) -> str:
        rows = []
        for model, name in MODELS.items():
            none, theirs, ours = self.whole_steps(model, "--rounds", 40).values()
            one = "--variants", "none", "brigade", "--no-clip", "--rounds", 9
            alone = self.whole_steps(model, *one, ranks=1)["brigade"]["update_ratio"]
            ratios = [spread(q, 2) for q in (theirs["step_ratio"], ours["step_ratio"], alone)]
            states = f"{theirs['state_mib']:,.0f}, {ours['state_mib']:,.0f}"
            rows.append([name, spread(none["step_ms"]), *ratios, states])
        heading = ["no averaging, ms", "torch's optimizer", "brigade.optim", "one rank's update"]
        return table(["model", *heading, "state, MiB"], rows)

    def sharded(self) -> str:
        tunings = [
            ("zero-25", "fsdp2-layers", "deepspeed-25"),
            ("zero-5", "fsdp2-whole", "deepspeed-200"),
        ]
        rows = []
        for (model, name), backend in itertools.product(MODELS.items(), ("gloo", "brigade")):
            options = "--backend", backend, "--rounds", 5, "--variants", "brigade"
            runs = [list(self.whole_steps(model, *options, *one).values())[1:] for one in tunings]
            best = (min(peer["step_ratio"][1] for peer in both) for both in zip(*runs, strict=True))
            rows.append([name, backend, *(f"{ratio:.2f}" for ratio in best)])
        heading = ["ZeroRedundancyOptimizer", "FSDP2", "DeepSpeed's ZeRO-1"]
        return table(["model", "their backend", *heading], rows)

    def muon(self) -> str:
        variants = "--variants", "brigade-muon", "torch-muon"
        ours, theirs = self.whole_steps("narrow", *variants, "--rounds", 9).values()
        row = [
            spread(theirs["update_ms"]),
            spread(ours["update_ms"]),
            spread(theirs["update_ratio"], 2),
        ]
        return table(["torch's Muon, ms", "brigade's", "torch / brigade"], [row])

    def crowded(self) -> str:
        rows = []
        for ranks in (3, 4, 8):
            sweeps = [
                self.sweep(["1MiB", "25MiB"], ranks=ranks, env=env) for env in OPEN_MPI_SETTINGS
            ]
            ratios = [
                min(t["MPI"] / t["brigade"] for t in size) for size in zip(*sweeps, strict=True)
            ]
            variants = "gloo-5", "gloo-25", "brigade"
            result = self.step("resnet50", "--variants", *variants, "--rounds", 9, ranks=ranks)
            *stock, ours = (result[variant]["step_ms"] for variant in variants)
            best = min(stock, key=lambda quartiles: quartiles[1])
            rows.append([ranks, *(f"{ratio:.1f}" for ratio in ratios), spread(best), spread(ours)])
        heading = ["Open MPI / brigade, 1 MiB", "25 MiB", "tuned stock's step, ms", "brigade's"]
        return table(["ranks", *heading], rows)


def overheads_in(result: dict[str, Any]) -> list[list[float]]:
    *stock, backend, ours = (
        result[variant]["overhead_ms"] for variant in ("gloo-5", "gloo-25", "backend", "brigade")
    )
    return [min(stock, key=lambda quartiles: quartiles[1]), backend, ours]


def plot(overheads: dict[str, list[list[float]]], path: Path) -> None:
    figure = Figure(figsize=(7.5, 3), layout="constrained")
    axes = figure.subplots()
    labels = "stock DDP on Gloo, tuned", "stock DDP on brigade's backend", "brigade"
    for place, (label, colour) in enumerate(
        zip(labels, ("#999", "#9cc3e6", "#1764ab"), strict=True)
    ):
        medians = [each[place][1] for each in overheads.values()]
        positions = [index + (place - 1) * 0.27 for index in range(len(overheads))]
        axes.bar_label(axes.bar(positions, medians, 0.25, label=label, color=colour), fmt="%.0f")
    axes.set_xticks(range(len(overheads)), list(overheads))
    axes.set_ylabel("ms that averaging adds to a step")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    sections = ["buckets", "statistics", "tensors", "backend", "steps", "alone", "crowded"]
    sections += ["optimizer", "sharded", "muon"]
    parser = argparse.ArgumentParser(
        "scripts/benchmark",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", metavar="TABLE", help=", ".join(sections))
    parser.add_argument("--mpich", type=Path, metavar="PREFIX", help="without it MPICH is left out")
    parser.add_argument("--out", type=Path, default="runs/performance", help="default: %(default)s")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(sections):
        parser.error(f"there is no table {unknown.pop()}. Choose from: {', '.join(sections)}")
    if arguments.mpich and not (arguments.mpich / "bin/mpiexec").exists():
        parser.error(f"there is no {arguments.mpich}/bin/mpiexec")
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make {arguments.out}: {error.strerror}")

    bench = Bench(arguments.out, arguments.mpich and arguments.mpich.resolve())
    for section in arguments.sections or sections:
        text = getattr(bench, section)()
        (arguments.out / f"{section}.md").write_text(text + "\n")
        print(f"## {section}\n\n{text}\n", flush=True)


if __name__ == "__main__":
    main()
