"""Training on two hosts, which are network namespaces."""

import importlib.util
import json
import re
import sys
from pathlib import Path

import pytest
from support import ranks

SCRIPT = Path(__file__).with_name("across_hosts.py")


@pytest.mark.parametrize(("launcher", "network"), [("mpirun", "mpi"), ("torchrun", "gloo")])
@pytest.mark.parametrize(("first", "second", "ending"), [(2, 2, "cut"), (1, 2, "plain")])
def test_training_matches_one_process(launcher, network, first, second, ending, tmp_path):
    if launcher == "mpirun" and importlib.util.find_spec("brigade._mpi") is None:
        pytest.skip("brigade was built without MPI")
    env = {
        "HOST_RANKS": f"{first} {second}",
        "HOST_LAUNCHER": launcher,
        "BRIGADE_LOG": "info",
        "BRIGADE_TRACE_DIR": str(tmp_path),
    }
    size = first + second
    job = ranks.on_hosts(sys.executable, SCRIPT, tmp_path, ending, env=env, deadline=400)
    files = [tmp_path / f"{rank}.json" for rank in range(size)]
    assert all(map(Path.exists, files)) and (job.returncode == 0 or ending == "cut"), job.stderr
    assert f"shm within 2 hosts and {network} between them" in job.stderr

    seen = [json.loads(file.read_text()) for file in files]
    for run, least, most in (("auto", 0, 1e-3), ("bf16", 1e-4, 1e-2)):
        assert least <= seen[0][run]["error"] < most
        assert all(other[run] == seen[0][run] for other in seen)
    if ending == "cut":
        for rank, other_host in enumerate(["[23]", "[23]", "[01]", "[01]"]):
            # MPI knows who is missing. With Gloo it is the watchdog that finds out.
            named = f"ranks? {other_host}[^.]* did not arrive| s for ranks {other_host}-"
            assert re.search(named, seen[rank]["cut"]), seen
