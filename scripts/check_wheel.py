"""For scripts/check-wheel: inspects the installed wheel, and lends it its declared dependencies.

The argument is the site-packages that holds the wheel alone. The dependencies are linked into it
from this Python's environment.
"""

import re
import runpy
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

SOURCES = Path(__file__).parents[1] / "engine/python/brigade"
# What any machine with torch has.
EVERYWHERE = r"(ld-linux.*|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|c10|torch_cpu|torch_python))\.so.*"
WITH_MPI = r"lib(mpi.*|iconv)\.so.*"


def output(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def binary_problems(path: Path) -> Iterator[str]:
    uses_mpi = path.name.startswith(("_mpi.", "brigade-bench"))
    allowed = f"{EVERYWHERE}|{WITH_MPI}" if uses_mpi else EVERYWHERE
    dynamic = output("readelf", "--dynamic", path)
    for library in re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic):
        if not re.fullmatch(allowed, library) and not path.with_name(library).exists():
            yield f"{path.name} needs {library}"
    for folders in re.findall(r"\(R(?:UN)?PATH\).*\[(.*)\]", dynamic):
        for folder in folders.split(":"):
            if folder != "$ORIGIN" and not any(Path(folder).glob("libmpi*")):
                yield f"{path.name} looks for libraries in {folder}"


def problems(wheel: metadata.Distribution, package: Path) -> Iterator[str]:
    built = runpy.run_path(str(package / "_built.py"))
    if built["VERSION"] != wheel.version:
        yield f"its version is {wheel.version}, but CMake's is {built['VERSION']}"
    if not wheel.read_text("licenses/NOTICE"):
        yield "it lacks NOTICE"
    for name in output("git", "-C", SOURCES, "ls-files").splitlines():
        if not (package / name).exists():
            yield f"it lacks {name}"
    for path in [*package.glob("*.so*"), package / "brigade-bench"]:
        yield from binary_problems(path)


def dependencies(wheel: metadata.Distribution) -> Iterator[metadata.Distribution]:
    """The direct and the indirect ones. One that is wanted with several extras comes for each."""
    seen: set[tuple[str, str]] = set()
    waiting = [(wheel, "")]
    while waiting:
        distribution, extra = waiting.pop()
        for requirement in map(Requirement, distribution.requires or []):
            if requirement.marker and not requirement.marker.evaluate({"extra": extra}):
                continue
            for wanted in {(requirement.name, one) for one in ("", *requirement.extras)} - seen:
                seen.add(wanted)
                found = metadata.distribution(requirement.name)
                waiting.append((found, wanted[1]))
                yield found


def lend(distribution: metadata.Distribution, site: Path) -> None:
    for name in {file.parts[0] for file in distribution.files or []} - {"..", "__pycache__"}:
        if not (site / name).is_symlink():
            (site / name).symlink_to(str(distribution.locate_file(name)))


def main() -> None:
    site = Path(sys.argv[1])
    (wheel,) = metadata.distributions(path=[str(site)])
    if found := list(problems(wheel, site / "brigade")):
        sys.exit("\n  ".join(["check-wheel: the wheel would not travel:", *found]))
    for distribution in dependencies(wheel):
        lend(distribution, site)


if __name__ == "__main__":
    main()
