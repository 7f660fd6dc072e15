"""scikit-build-core, but building against the torch that is already installed, if there is one.

An isolated build would otherwise download the newest torch, and fit only that.
"""

import os
import subprocess
import sys
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

_UV_HIDES_TORCH = """\
brigade: a package fits one version of torch, and uv's build cannot see yours. Build where it is:
  uv pip install torch scikit-build-core patchelf cmake ninja
  uv pip install --no-build-isolation --no-cache SOURCE
SOURCE is the folder or the URL that you gave."""


def _torch_if_missing() -> list[str]:
    # pip isolates a build through PYTHONPATH, which -E ignores.
    probe = "-c", "import importlib.util as u, sys; sys.exit(not u.find_spec('torch'))"
    if subprocess.run([sys.executable, "-E", *probe]).returncode == 0:
        return []
    if "UV" in os.environ:  # uv sets it, and builds with another Python than the user's
        sys.exit(_UV_HIDES_TORCH)
    return ["torch>=2.11"]


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_wheel(config_settings) + _torch_if_missing()


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_editable(config_settings) + _torch_if_missing()
