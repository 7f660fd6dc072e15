"""What tests know of the simulated GPUs that `scripts/simulate-gpus` may have put them on."""

import ctypes
import os
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/simulate-gpus"
ACTIVE = "SIMULATED_GPUS" in os.environ

only_simulated = pytest.mark.skipif(not ACTIVE, reason="needs scripts/simulate-gpus")
only_real = pytest.mark.skipif(ACTIVE, reason="needs a real GPU, for Triton's compiled kernels")


class Counts(ctypes.Structure):
    """As in tests/simulation/simulation.h."""

    _fields_ = [
        *((name, ctypes.c_int) for name in ("waits", "allocations", "events", "launches", "casts")),
        *((name, ctypes.c_int) for name in ("collectives", "communicators", "connections")),
        *((name, ctypes.c_int) for name in ("aborts", "threads", "blocking_streams")),
        *((name, ctypes.c_size_t) for name in ("bytes", "peak_bytes")),
    ]


def counts(gpu):
    """What this process has asked of that GPU so far."""
    ctypes.CDLL(None).simulation_counts(gpu, ctypes.byref(found := Counts()))
    return found


def take_reports():
    """What the simulation has reported since the last call, in any process that inherited ours."""
    file = Path(os.environ.get("SIMULATION_REPORTS", ""))
    if not ACTIVE or not file.exists():
        return ""
    text = file.read_text()
    file.unlink()
    return text
