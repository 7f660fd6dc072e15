"""Gives each Python process under scripts/simulate-gpus the simulation's operators, as soon as it
has imported torch, and the twin of brigade's extension module: see ../twins.cpp."""

import ctypes
import importlib.machinery
import importlib.util
import os
import sys

BUILT = os.environ["SIMULATION_LIBRARIES"]


class Finder:
    def find_spec(self, name, path=None, target=None):
        if name == "brigade._C":
            return importlib.util.spec_from_file_location(name, f"{BUILT}/twins/_C.so")
        if name != "torch" or not (spec := importlib.machinery.PathFinder.find_spec(name)):
            return None
        load = spec.loader.exec_module

        def load_and_simulate(module):
            load(module)
            ctypes.CDLL(f"{BUILT}/libsimulated_operators.so")

        spec.loader.exec_module = load_and_simulate
        return spec


sys.meta_path.insert(0, Finder())

# The environment may have a sitecustomize of its own, as under `brigade run`.
sys.path.remove(os.path.dirname(__file__))
if importlib.machinery.PathFinder.find_spec(__name__):
    del sys.modules[__name__]
    importlib.import_module(__name__)
