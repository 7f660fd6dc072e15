import atexit
import os
import shutil
import tempfile

import pytest
from support import simulation

# For every process that a test starts: one thread a rank, and traffic on loopback alone.
os.environ.update(
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME="lo",
    OMPI_ALLOW_RUN_AS_ROOT="1",
    OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1",
    OMPI_MCA_pml="ob1",
    OMPI_MCA_btl="self,vader",
    OMPI_MCA_oob_tcp_if_include="lo",
)
# Ranks that fail write dumps, which would otherwise go under the working directory.
os.environ["BRIGADE_TRACE_DIR"] = tempfile.mkdtemp(prefix="brigade-tests-")
atexit.register(shutil.rmtree, os.environ["BRIGADE_TRACE_DIR"], ignore_errors=True)
# The fork server of support.ranks does not inherit sys.path.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.path.dirname(__file__), os.environ.get("PYTHONPATH")])
)


def pytest_addoption(parser):
    parser.addoption("--part", default="0/1", help="K/N: every Nth test, from the one at index K")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    first, parts = map(int, config.getoption("--part").split("/"))
    items[:] = items[first::parts]


@pytest.fixture(autouse=True, scope="session")
def _own_reports(tmp_path_factory):
    """So that each of pytest's workers hears only of its own tests."""
    if simulation.ACTIVE:
        os.environ["SIMULATION_REPORTS"] = str(tmp_path_factory.mktemp("simulation") / "reports")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A report of the simulated GPUs fails the test, and explains its own failure best."""
    try:
        return (yield)
    finally:
        if reports := simulation.take_reports():
            pytest.fail(reports, pytrace=False)
