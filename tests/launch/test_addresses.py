"""Which address each host is reached at."""

import pytest

from brigade import _hosts


def routes(monkeypatch, *hosts, **variables):
    """Each host is its name, what that resolves to, and its interfaces."""
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    described = []
    for name, resolved, interfaces in hosts:
        monkeypatch.setattr(_hosts.socket, "gethostname", lambda name=name: name)
        monkeypatch.setattr(_hosts, "_resolve", lambda _, resolved=resolved: resolved)
        monkeypatch.setattr(_hosts, "_interfaces", lambda interfaces=interfaces: interfaces)
        described.append(_hosts.describe_host())
    return [(route.address, route.interface) for route in _hosts.find_routes(described)]


def host(number, resolved=None, name=None):
    interfaces = {
        "docker0": f"172.17.0.{number}/16",
        "eth0": f"10.0.0.{number}/24",
        "ib0": f"10.1.0.{number}/24",
    }
    return name or f"n{number}", resolved, interfaces


ETHERNET = [("10.0.0.1", "eth0"), ("10.0.0.2", "eth0")]
INFINIBAND = [("10.1.0.1", "ib0"), ("10.1.0.2", "ib0")]


def test_one_host_needs_no_route(monkeypatch):
    assert routes(monkeypatch, host(1), host(1)) == []


def test_names_serve_if_they_lead_somewhere(monkeypatch):
    found = routes(monkeypatch, host(1, "10.1.0.1"), host(2, "10.1.0.2"))
    assert found == [("10.1.0.1", None), ("10.1.0.2", None)]


@pytest.mark.parametrize(
    "hosts",
    [
        (host(1), host(2)),
        (host(1, "10.1.0.1"), host(2)),
        (host(1, "172.17.0.1"), host(2, "172.17.0.2")),
        (host(1, name="ubuntu"), host(2, name="ubuntu")),
    ],
)
def test_otherwise_a_shared_subnet_that_is_no_local_bridge_serves(hosts, monkeypatch):
    assert routes(monkeypatch, *hosts) == ETHERNET


def test_hosts_in_different_subnets_use_their_own(monkeypatch):
    far = "n2", None, {"docker0": "172.17.0.1/16", "ens5": "10.7.0.9/32"}
    assert routes(monkeypatch, host(1), far) == [("10.0.0.1", "eth0"), ("10.7.0.9", "ens5")]


@pytest.mark.parametrize("setting", ["ib", "=ib0", "mlx,ib0", "^eth", "^=eth0,lo"])
def test_nccls_variable_chooses_the_network(setting, monkeypatch):
    hosts = host(1, "10.0.0.1"), host(2, "10.0.0.2")
    assert routes(monkeypatch, *hosts, NCCL_SOCKET_IFNAME=setting) == INFINIBAND


def test_gloos_variable_comes_before_nccls(monkeypatch):
    variables = {"GLOO_SOCKET_IFNAME": "ib0", "NCCL_SOCKET_IFNAME": "eth"}
    assert routes(monkeypatch, host(1), host(2), **variables) == INFINIBAND
