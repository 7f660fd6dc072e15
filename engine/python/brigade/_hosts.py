"""How the hosts of a job reach each other."""

import dataclasses
import fcntl
import ipaddress
import json
import socket
import struct

_SIOCGIFADDR = 0x8915
_SIOCGIFNETMASK = 0x891B


@dataclasses.dataclass(frozen=True)
class Route:
    """Where the other hosts find one host."""

    address: str
    # Given only where the address is not that of the host's name.
    interface: str | None = None


def describe_host() -> str:
    """What `find_routes` needs to know of this rank's host."""
    name = socket.gethostname()
    return json.dumps([name, _resolve(name), _interfaces()])


def find_routes(hosts: list[str]) -> list[Route]:
    """A route for each rank of a job on several hosts, given each one's `describe_host()`.

    Host names serve if each resolves to a real address. Debian and Ubuntu resolve their own to
    loopback, and then the first subnet that all hosts share serves.
    """
    names, resolved, interfaces = zip(*map(json.loads, hosts), strict=True)
    if all(resolved):
        return [Route(address) for address in resolved]

    for _, candidate in interfaces[0]:
        subnet = ipaddress.ip_interface(candidate).network
        routes = [route for host in interfaces if (route := _route_in(subnet, host))]
        # A bridge such as docker0 has the same address on every host, and leads to none.
        if len(routes) == len(names) and len({r.address for r in routes}) == len(set(names)):
            return routes
    return [Route(name) for name in names]


def _route_in(
    subnet: ipaddress.IPv4Network | ipaddress.IPv6Network, interfaces: list[tuple[str, str]]
) -> Route | None:
    for name, address in interfaces:
        if (ip := ipaddress.ip_interface(address).ip) in subnet:
            return Route(str(ip), name)
    return None


def _resolve(name: str) -> str | None:
    """The address that Gloo would take for this name, if another host could use it."""
    try:
        address = ipaddress.ip_address(socket.getaddrinfo(name, None)[0][4][0])
    except OSError:
        return None
    return None if address.is_loopback or address.is_link_local else str(address)


def _interfaces() -> list[tuple[str, str]]:
    """The name and "address/mask" of each IPv4 interface but loopback."""
    found = []
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        for _, name in socket.if_nameindex():
            request = struct.pack("40s", name.encode())
            try:
                address, mask = (
                    socket.inet_ntoa(fcntl.ioctl(handle, question, request)[20:24])
                    for question in (_SIOCGIFADDR, _SIOCGIFNETMASK)
                )
            except OSError:  # it has no address
                continue
            if not ipaddress.ip_address(address).is_loopback:
                found.append((name, f"{address}/{mask}"))
    return found
