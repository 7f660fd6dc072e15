"""Refuses to load extension modules that were built for another torch, which could crash."""

import json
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
            f"  pip install torch=={TORCH}"
        )
    return VERSION


def _command_to_build() -> str:
    try:
        origin = json.loads(
            metadata.distribution("brigade-ddp").read_text("direct_url.json") or "{}"
        )
    except metadata.PackageNotFoundError:
        origin = {}
    if origin.get("dir_info", {}).get("editable"):
        return "scripts/setup"
    source = origin.get("url", ".whl")
    if vcs := origin.get("vcs_info"):
        source = f"{vcs['vcs']}+{source}@{vcs['commit_id']}"
    source = "<brigade's git URL or sdist>" if source.endswith(".whl") else shlex.quote(source)
    return f"pip install --force-reinstall --no-deps --no-cache-dir {source}"


def _refuse(reason: str) -> NoReturn:
    # The command imports the package before it can catch anything.
    if Path(sys.argv[0]).name == "brigade":
        raise SystemExit(reason)
    raise ImportError(reason) from None
