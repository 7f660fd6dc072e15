"""Puts brigade in place in each Python process under `brigade run`, as soon as it imports torch.

Python runs this file as it starts, since its folder is on PYTHONPATH. So the script is the true
`__main__`, it can set variables before torch reads them, and its children get brigade too.
"""

from __future__ import annotations  # a child may be an older Python

import contextlib
import importlib
import importlib.machinery
import importlib.util
import json
import os
import sys
from typing import Any

_FOLDER = os.path.dirname(__file__)


class _AfterImport:
    """Finds what the other finders find. Acts when torch, or brigade around it, has been loaded."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings

    def find_spec(self, name: str, *where: Any) -> importlib.machinery.ModuleSpec | None:
        if name not in ("torch", "brigade"):
            return None
        specs = (finder.find_spec(name, *where) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return spec
        load = spec.loader.exec_module

        def load_and_replace(module: Any) -> None:
            with contextlib.suppress(ValueError):
                sys.meta_path.remove(self)
            load(module)
            importlib.import_module("brigade._run.replace").replace(self._settings)

        spec.loader.exec_module = load_and_replace
        return spec


def _start(settings: dict[str, Any]) -> None:
    sys.meta_path.insert(0, _AfterImport(settings))
    if os.environ.pop("_BRIGADE_RUN_SCRIPT", None) is None:  # this is a child of the script
        return
    # Importing it from its package would import torch.
    path = os.path.join(_FOLDER, os.pardir, "outcome.py")
    spec: Any = importlib.util.spec_from_file_location("_brigade_outcome", path)
    spec.loader.exec_module(outcome := importlib.util.module_from_spec(spec))
    outcome.watch(settings)
    if settings["joins"]:
        import brigade

        brigade._launch.prepare_script(brigade._C.default_timeout())


def _run_hidden_namesake() -> None:
    """The environment may have a sitecustomize of its own."""
    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
    if importlib.machinery.PathFinder.find_spec(__name__):
        del sys.modules[__name__]
        importlib.import_module(__name__)


try:
    _run_hidden_namesake()
finally:
    _settings = json.loads(os.environ.get("_BRIGADE_RUN", "{}"))
    try:
        if _settings.get("prefix") == sys.prefix:  # another Python need not have brigade
            _start(_settings)
    except Exception as error:  # Python would show it, and run the script without brigade
        print(f"brigade run: {error}", file=sys.stderr, flush=True)
        os._exit(1)
