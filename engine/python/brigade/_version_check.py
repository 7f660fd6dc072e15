"""Refuses extension modules that were built for another torch, or on a newer system.

A module for another torch could crash. For a newer system's module, the loader names no cure.
"""

import importlib
import json
import re
import shlex
import sys
from importlib import metadata
from pathlib import Path
from typing import NoReturn

import torch


def require() -> str:
    """Returns brigade's version."""
    try:
        from brigade._built import TORCH, VERSION
    except ImportError:
        _refuse("this is brigade's source, which has not been built. Run scripts/setup.")
    present = torch.__version__.partition("+")[0]  # CPU and CUDA builds have one interface
    if present != TORCH:
        _refuse(
            f"brigade was built for torch {TORCH}, but torch {present} is installed. Build it "
            f"again:\n  {_command_to_build()}\nor go back to that torch:\n"
            f"  {_pip()} install torch=={TORCH}"
        )
    try:
        importlib.import_module("brigade._C")
    except ImportError as error:
        if not re.search(r"version `(GLIBC|GLIBCXX|CXXABI|GCC)_", str(error)):
            raise
        _refuse(
            f"brigade was built with a newer C or C++ library than this Python has: {error}. Build "
            f"the wheel on the oldest system that will run it, or here:\n  {_command_to_build()}"
        )
    return VERSION


def _installed(name: str) -> str:
    """What the installer wrote into that file of the package's metadata."""
    try:
        return (metadata.distribution("brigade-ddp").read_text(name) or "").strip()
    except metadata.PackageNotFoundError:
        return ""


def _pip() -> str:
    return "uv pip" if _installed("INSTALLER") == "uv" else "pip"


def _command_to_build() -> str:
    origin = json.loads(_installed("direct_url.json") or "{}")
    if origin.get("dir_info", {}).get("editable"):
        return "scripts/setup"
    source = origin.get("url", ".whl")
    if vcs := origin.get("vcs_info"):
        source = f"{vcs['vcs']}+{source}@{vcs['commit_id']}"
    source = "<brigade's git URL or sdist>" if source.endswith(".whl") else shlex.quote(source)
    if _pip() == "pip":
        return f"pip install --force-reinstall --no-deps --no-cache-dir {source}"
    return f"uv pip install --reinstall --no-deps --no-cache --no-build-isolation {source}"


def _refuse(reason: str) -> NoReturn:
    # The command imports the package before it can catch anything.
    if Path(sys.argv[0]).name == "brigade":
        raise SystemExit(reason)
    raise ImportError(reason) from None
