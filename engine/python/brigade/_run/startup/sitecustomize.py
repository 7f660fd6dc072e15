"""Puts brigade in place in each Python process under `brigade run`, as soon as it imports torch.

Python runs this file as it starts, since PYTHONPATH or brigade-run.pth leads to its folder. So the
script is the true `__main__`, it can set variables before torch reads them, and its children get
brigade too.
"""

from __future__ import annotations  # a child may be an older Python

import _posixsubprocess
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
            _import("brigade._run.replace").replace(self._settings)

        spec.loader.exec_module = load_and_replace
        return spec


def _import(name: str) -> Any:
    """A file of the script's, such as statistics.py, may be named as a module that brigade uses."""
    before, library = set(sys.modules), os.path.dirname(os.__file__)
    sys.path.insert(0, library)
    try:
        return importlib.import_module(name)
    finally:
        sys.path.remove(library)
        for new in sys.stdlib_module_names & sys.modules.keys() - before:
            found = importlib.machinery.PathFinder.find_spec(new)
            if found and found.origin != getattr(sys.modules[new], "__file__", found.origin):
                del sys.modules[new]


def _with_ours(environment: Any, settings: str) -> Any:
    """A child's variables, in a mapping or as a list of b"NAME=value"."""
    if isinstance(environment, list):
        pairs = _with_ours(dict(entry.partition(b"=")[::2] for entry in environment), settings)
        return [os.fsencode(f"{name}={value}") for name, value in pairs.items()]
    variables = {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()}
    path = os.pathsep.join(filter(None, [_FOLDER, variables.get("PYTHONPATH")]))
    return {"_BRIGADE_RUN": settings, **variables, "PYTHONPATH": path}


def _pass_on(settings: str) -> None:
    """Takes our variables out of os.environ, and adds them to any that a child is given."""
    del os.environ["_BRIGADE_RUN"]
    path = os.environ.pop("PYTHONPATH", _FOLDER).split(os.pathsep)
    if theirs := [entry for entry in path if entry != _FOLDER]:
        os.environ["PYTHONPATH"] = os.pathsep.join(theirs)
    for name, value in _with_ours({"PYTHONPATH": os.pathsep.join(theirs)}, settings).items():
        os.putenv(name, value)

    def passing_on(start: Any, at: int) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            if "env" in kwargs:
                args += (kwargs.pop("env"),)
            if len(args) > at and args[at] is not None:
                args = (*args[:at], _with_ours(args[at], settings), *args[at + 1 :])
            return start(*args, **kwargs)

        return call

    for name in "execve", "posix_spawn", "posix_spawnp":
        setattr(os, name, passing_on(getattr(os, name), 2))
    _posixsubprocess.fork_exec = passing_on(_posixsubprocess.fork_exec, 5)
    if "subprocess" in sys.modules:  # it has taken its own name for that function
        vars(sys.modules["subprocess"])["_fork_exec"] = _posixsubprocess.fork_exec


def _start(settings: dict[str, Any]) -> None:
    sys.meta_path.insert(0, _AfterImport(settings))
    if settings.get("script", os.getpid()) == os.getpid():  # also after an exec, but in no child
        # Importing it from its package would import torch.
        path = os.path.join(_FOLDER, os.pardir, "outcome.py")
        spec: Any = importlib.util.spec_from_file_location("_brigade_outcome", path)
        spec.loader.exec_module(outcome := importlib.util.module_from_spec(spec))
        outcome.watch(settings)
    joins = settings.pop("joins", False)
    _pass_on(json.dumps(settings))
    if joins:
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
