"""Runs clang-tidy on every C++ file that build/ compiles, or on those whose paths hold a WORD.

    python scripts/tidy.py [WORD...]

Nearly all of clang-tidy's time goes into system headers. So files of one folder and one command
line are checked as one, unless their private names clash.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build"

Flags = tuple[str, ...]


def batches(words: list[str]) -> list[tuple[Flags, list[Path]]]:
    found: dict[tuple[Flags, tuple[str, ...]], list[Path]] = defaultdict(list)
    seen = set()
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        file = Path(entry["file"]).resolve()
        ours = file.is_relative_to(ROOT) and "_deps" not in file.parts
        wanted = not words or any(word in str(file) for word in words)
        # clang 14 cannot read the headers of current CUDA, so .cu files are left to nvcc.
        if not ours or not wanted or file.suffix == ".cu" or file in seen:
            continue
        seen.add(file)
        command = shlex.split(entry["command"])
        flags = tuple(command[1 : command.index("-o")])
        folder = file.relative_to(ROOT).parent.parts
        alone = file.is_relative_to(BUILD)  # it is a batch already
        part = file.parts if alone else folder[: 2 if folder[0] == "engine" else 1]
        found[flags, part].append(file)
    # Those with libtorch take longest, so they start first.
    return sorted(
        ((flags, files) for (flags, _), files in found.items()),
        key=lambda batch: (not batch[1][0].is_relative_to(BUILD), -len(batch[1])),
    )


def tidy(flags: Flags, files: list[Path]) -> str:
    """What is wrong with the files, or nothing."""
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as batch:
        batch.writelines(f'#include "{file}"\n' for file in files)
        batch.flush()
        source = files[0] if len(files) == 1 else batch.name
        options = ["--quiet", f"--config-file={ROOT / '.clang-tidy'}"]
        # Warnings are the compiler's job, and templates that nothing uses need not be read.
        extra = ["-w", "-fdelayed-template-parsing"]
        result = subprocess.run(
            ["clang-tidy", *options, source, "--", *flags, *extra],
            cwd=BUILD,
            capture_output=True,
            text=True,
        )
    if len(files) > 1 and "[clang-diagnostic-error]" in result.stdout:
        return tidy(flags, files[::2]) + tidy(flags, files[1::2])
    return result.stdout + result.stderr if result.returncode != 0 else ""


def main() -> int:
    work = batches(sys.argv[1:])
    if not work:
        sys.exit("tidy.py: build/ compiles no such file.")
    jobs = int(os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", 2))
    with ThreadPoolExecutor(jobs) as pool:
        findings = "".join(pool.map(lambda batch: tidy(*batch), work))
    print(findings, end="")
    return 1 if findings else 0


if __name__ == "__main__":
    sys.exit(main())
